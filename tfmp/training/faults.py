"""Ends a run that has hung or diverged, and says why."""

import math
import operator
import time
from contextlib import AbstractContextManager, suppress

import numpy as np
from keras import tree

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.writer import CheckpointWriter
from tfmp.engines.facts import ValueRanges
from tfmp.engines.interconnect import SET_UP_SECONDS, interconnect_remedy
from tfmp.engines.runtime import Runtime
from tfmp.errors import DivergedError, HardwareError, TfmpError
from tfmp.logs import waiting_for
from tfmp.training.step import TrainingStep
from tfmp.training.task import Batch
from tfmp.watchdog import TimeLimit, time_limit

# In a row. fp16's are enough for a dynamic scale to fall from its largest value to its smallest.
MOST_SKIPS = {"fp16": 32, "fp8": 2}
_MOST_AHEAD = 64  # the host gets no further ahead of the device than the batches that are staged


class HangGuard:
    """Tells a hung step from a long queue of healthy ones."""

    def __init__(self, timeout: float, runtime: Runtime, run: RunDirectory, writer: CheckpointWriter) -> None:
        self.step_seconds: float | None = None
        self._timeout, self._runtime, self._run, self._writer = timeout, runtime, run, writer
        self._queued, self._first_queued_at = 0, 0.0

    def note_queued(self) -> None:
        """Of every step but those that compile."""
        if not self._queued:
            self._first_queued_at = time.monotonic()
        self._queued += 1

    def note_settled(self) -> None:
        if self._queued:
            self.step_seconds, self._queued = (time.monotonic() - self._first_queued_at) / self._queued, 0

    def watching(self) -> AbstractContextManager[TimeLimit]:
        """For a wait on the queued steps. The last gets the timeout, and the others their usual time."""
        if not self._queued:
            return time_limit(self._timeout + SET_UP_SECONDS, self._explain)
        return time_limit(self._timeout + min(self._queued - 1, _MOST_AHEAD) * (self.step_seconds or 0), self._explain)

    def _explain(self) -> HardwareError:
        with suppress(TfmpError):
            self._writer.wait()  # it needs no device, so a checkpoint that is being written can be finished
        saved, runtime = self._run.steps(), self._runtime
        kept = f"The same command goes on from step {saved[-1]:,}" if saved else "No checkpoint had been saved"
        what = f"the {runtime.device.upper()}" if runtime.all_replicas == 1 else "a replica or the sum over them"
        remedies = ["Look for Xid errors in `dmesg`."] if runtime.device == "gpu" else []
        remedies += [interconnect_remedy(runtime)] if runtime.all_replicas > 1 else []
        return HardwareError(
            f"A step did not end within {self._timeout:g} s, so {what} has hung. {kept}. "
            + " ".join([*remedies, "If steps really take that long, raise `train.step_timeout`."])
        )


def divergence(
    training_step: TrainingStep, step: int, batch: Batch, loss_scale: float, saved: list[int]
) -> DivergedError:
    kept = f"The checkpoint of step {saved[-1]:,} is kept" if saved else "No checkpoint had been saved"
    what, remedy = f"the gradient of step {step:,} is not finite", "Lower"
    if training_step.engine.runtime.precision == "fp16":
        what = f"{MOST_SKIPS['fp16']} steps in a row overflowed, to step {step:,} at scale {loss_scale:g}"
        remedy = "Use --precision bf16 if the GPU has it; or lower"
    try:
        with waiting_for("the step to be run again, layer by layer"):
            origin = _origin(training_step, batch, loss_scale)
    except Exception as error:  # such as lack of memory, which must not hide the divergence
        origin = f"Where that began could not be found ({type(error).__name__}: {str(error).strip()[:200]})"
    advice = training_step.task.remedies().diverged
    return DivergedError(f"Training diverged: {what}. {origin}. {kept}. {remedy} {advice}.")


def _origin(training_step: TrainingStep, batch: Batch, loss_scale: float) -> str:
    """A step that is not finite changes no weight, so its batch can be run again. This machine's part is."""
    engine, task = training_step.engine, training_step.task
    with engine.explaining_memory_errors(""):
        weights = training_step.weights()
        for stack in batch.stacks:
            for place in np.ndindex(tree.flatten(stack)[0].shape[:2]):
                micro_batch = tree.map_structure(operator.itemgetter(place), stack)
                ranges = task.value_ranges(engine, weights, micro_batch, batch.scalars, loss_scale)
                if found := first_non_finite(ranges):
                    return f"The first non-finite value arose in {found}"
    largest = max(ranges.layers, key=lambda layer: layer.largest_activation)
    return (
        "Run again on the newest weights with the reference kernels, every layer is finite, and the largest "
        f"activation is {largest.largest_activation:,.4g}, in {largest.name}"
    )


def first_non_finite(ranges: ValueRanges) -> str | None:
    """In the order of computing: forward through the layers, the loss, and back again."""
    places = [(f"the output of {layer.name}", layer.largest_activation) for layer in ranges.layers]
    places.append(("the loss", ranges.loss))
    for layer in reversed(ranges.layers):
        places.append((f"the gradient that reaches {layer.name}", layer.largest_gradient))
        if layer.weight_gradient is not None:
            places.append((f"the gradient of the weights of {layer.name}", float(np.abs(layer.weight_gradient).max())))
    return next((place for place, value in places if not math.isfinite(value)), None)
