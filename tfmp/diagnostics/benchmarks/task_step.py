"""The step that `train` runs, for any task, as something to be timed."""

import itertools
import statistics

from tfmp.data.stream import Cursor
from tfmp.diagnostics.benchmarks.subject import Work
from tfmp.engines.base import Engine, Tensor
from tfmp.engines.facts import Inspection
from tfmp.training.parallel import TrialSum
from tfmp.training.step import StagedBatch, TrainingStep
from tfmp.training.task import Task


class TaskStep:
    def __init__(self, engine: Engine, task: Task, repeats_first_batch: bool = False) -> None:
        """Timing holds all its batches on the device at once, so large ones, or those of several shapes, repeat."""
        self._step = step = TrainingStep(engine, task)
        self._trainer, self._trial_sum = step.trainer, TrialSum.of(step)
        self.time_all_reduce()  # raises where the step itself would hang, or be wrong
        self._batches = step.staged_batches(Cursor(), range(1, 2 if repeats_first_batch else 2**31))
        if repeats_first_batch:
            self._batches = itertools.cycle(self._batches)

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
        task = self._step.task
        items = statistics.fmean([*staged.batch.counts.values()][-1] for staged in batches)
        flops = statistics.fmean(staged.batch.flops for staged in batches)
        return Work(task.policy.name, str(task.kernel_choice), task.shape, items, flops)
