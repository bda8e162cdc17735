"""A user's Keras model, measured in one precision after another, each in a process of its own."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tfmp.diagnostics.benchmarks.measuring import Measurement, Request, engine_for, time_step
from tfmp.diagnostics.benchmarks.precisions import Result
from tfmp.engines import Runtime
from tfmp.engines.base import Engine
from tfmp.engines.facts import ValueRanges
from tfmp.errors import InputError
from tfmp.processes.gpu_lock import MemoryShare
from tfmp.processes.side_by_side import WHOLE_GPU, SideBySide
from tfmp.tasks.keras_model.user_code import UserCode

if TYPE_CHECKING:
    from tfmp.diagnostics.benchmarks.keras_step import KerasStep


@dataclass(frozen=True)
class OwnModel:
    function: UserCode
    runtime: Runtime
    start_file: Path
    memory_remedy: str = "Have the function return a smaller batch."

    def start(self, engine: Engine) -> "KerasStep":
        from tfmp.diagnostics.benchmarks.keras_step import KerasStep

        return KerasStep(engine, self.function, self.start_file)


class OwnModelRuns:
    """Keeps each precision's value ranges. Run fp32 first, so that all start from its weights and batch."""

    def __init__(self, function: UserCode, runtime: Runtime, processes: SideBySide) -> None:
        self.ranges: dict[str, ValueRanges] = {}
        self._function, self._processes = function, processes
        # As in the user's own program: the model says whether XLA compiles it, and TensorFlow places what it can.
        self._runtime = replace(runtime, xla=runtime.backend == "jax", xla_for_training=False, soft_placement=True)
        self._folder = tempfile.TemporaryDirectory(prefix="tfmp-start-")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def run(self, precision: str, request: Request | None) -> Measurement | None:
        """With no request, only the ranges are measured."""
        runtime = self._runtime if precision == self._runtime.precision else self._runtime.with_precision(precision)
        subject = OwnModel(self._function, runtime, Path(self._folder.name, "start"))
        measured, self.ranges[precision] = self._processes.run(
            f"the model in {precision}", WHOLE_GPU, _measure, subject, request
        )
        return measured

    def try_ranges(self, precision: str) -> None:
        """In a precision that nobody asked for, so a model that cannot run in it is no error."""
        try:
            self.run(precision, None)
        except InputError as error:
            self.ranges[precision] = ValueRanges(math.nan, 1.0, [], problem=str(error))

    def with_starting_losses(self, results: list[Result]) -> list[Result]:
        """Training on one batch drives each precision's loss its own way, so the first losses are what to compare."""
        first = {name: each.loss for name, each in self.ranges.items() if not each.problem}

        def restated(result: Result) -> Result:
            if result.loss is None or result.precision not in first:
                return replace(result, loss_vs_fp32=None)
            loss, gap = first[result.precision], first[result.precision] - first.get("fp32", math.nan)
            return replace(
                result, loss=loss if math.isfinite(loss) else None, loss_vs_fp32=gap if math.isfinite(gap) else None
            )

        return list(map(restated, results))


def _measure(
    subject: OwnModel, request: Request | None, memory_share: MemoryShare
) -> tuple[Measurement | None, ValueRanges]:
    with engine_for(subject, memory_share) as engine:
        step = subject.start(engine)
        return time_step(engine, step, request, memory_share) if request else None, step.value_ranges()
