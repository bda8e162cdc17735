"""tfmp's own training step, on its own stream of batches, as something to be timed."""

import statistics
from typing import TYPE_CHECKING

from tfmp.data.stream import Cursor, RowStream
from tfmp.diagnostics.benchmarks.subject import Work
from tfmp.engines.base import Engine, Tensor
from tfmp.engines.facts import Inspection
from tfmp.training.step.program import StagedBatch, TrainingStep

if TYPE_CHECKING:
    from tfmp.diagnostics.benchmarks.workload import Workload


class TranslationStep:
    def __init__(self, engine: Engine, workload: "Workload") -> None:
        self._shape = workload.shape
        self._step = TrainingStep(engine, workload.config, workload.vocabulary, workload.kernels)
        self._trainer = self._step.trainer
        self._trial_sum = self._step.trial_sum()
        self.time_all_reduce()  # raises where the step itself would hang, or be wrong
        stream = RowStream(workload.dataset(), workload.config.seed, Cursor())
        self._batches = self._step.staged_batches(stream, workload.shape, range(1, 2**31))

    def take(self, count: int) -> list[StagedBatch]:
        return [next(self._batches) for _ in range(count)]

    def queue(self, batch: StagedBatch) -> Tensor:
        return self._trainer.step(batch.on_device)

    queue_for_trace = queue

    def inspect(self, batch: StagedBatch) -> Inspection:
        return self._trainer.inspect(batch.on_device)

    def optimized_hlo(self, batch: StagedBatch) -> str:
        return self._trainer.optimized_hlo(batch.on_device)

    def time_all_reduce(self) -> float | None:
        return self._trial_sum.verify() if self._trial_sum else None

    def work_in(self, batches: list[StagedBatch]) -> Work:
        source = statistics.fmean(staged.batch.source_tokens for staged in batches)
        target = statistics.fmean(staged.batch.target_tokens for staged in batches)
        step = self._step
        policy = step.program.model.dtype_policy.name
        return Work(policy, str(step.kernel_choice), self._shape, source + target, step.flops(source, target))
