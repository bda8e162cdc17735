"""The step time of true fp32 on the same model and batches, which every speed-up is set against."""

import json
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tfmp.config import Config
from tfmp.data.stream import BatchShape, Cursor
from tfmp.diagnostics.benchmarks.fingerprint import step_fingerprint
from tfmp.diagnostics.benchmarks.measuring import Measurement, Request, measure, measure_fitting
from tfmp.diagnostics.benchmarks.memory import state_bytes
from tfmp.diagnostics.benchmarks.subject import Step
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.engines.base import Engine
from tfmp.engines.runtime import Runtime
from tfmp.errors import HardwareError, OutOfMemoryError
from tfmp.files import cache_root, write_atomically
from tfmp.logs import format_gib, log
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import WHOLE_GPU, SideBySide
from tfmp.tasks.keras_model.plan import KerasCode
from tfmp.training.kernel_choice import KernelChoice

_REQUEST = Request(steps=1, windows=3, window_seconds=1.0, warm_up_steps=2)
# With `batch_tokens: auto`, fp32 is timed before the batch is chosen. A micro-batch of this size fills a GPU.
_ENOUGH_TOKENS = 16_384
_TIMING = "Timing true fp32 in a process of its own (--nobaseline skips this)"


class Baseline:
    """Starts timing it, unless it is cached."""

    def __init__(self, workload: Workload, processes: SideBySide) -> None:
        self._workload = plain = workload.with_precision("fp32")
        self._memo = cache_root() / "baselines" / f"{step_fingerprint(plain, processes.gpu_query)}.json"
        self._timing: Future[dict[str, Any]] = Future()
        with suppress(OSError, ValueError, TypeError):
            self._timing.set_result(json.loads(self._memo.read_text()) | {"cached": True})
            return
        log.info(_TIMING)
        self._timing = in_background(lambda: _measure(plain, processes))

    def result(self, shape: BatchShape) -> dict[str, Any] | None:
        """The fields of the `baseline` event for a run in that shape, or None where fp32 cannot run at all."""
        try:
            baseline = self._timing.result()
        except OutOfMemoryError:
            state = format_gib(state_bytes(self._workload))
            log.warning(
                "fp32 does not fit even one row at a time, so there is no speed-up to report. Its weights and "
                f"optimizer alone take {state}."
            )
            return None
        if baseline["card_was_free"] and not baseline["cached"]:
            write_atomically(self._memo, json.dumps(baseline))
        baseline = baseline | {
            "step_seconds": baseline["step_seconds"] * shape.total_rows / self._workload.shape.total_rows
        }
        log.info(f"Baseline:  {_describe(baseline, shape)}")
        return baseline


def _measure(workload: Workload, processes: SideBySide) -> dict[str, Any]:
    sized = workload
    if workload.config.train.batch_tokens == "auto":
        sizes = workload.auto_sizes()
        sized = next((size for size in reversed(sizes) if size.shape.batch_tokens >= _ENOUGH_TOKENS), sizes[0])
    measured = measure_fitting(sized, _REQUEST, processes)
    return _fields(measured, workload.shape.total_rows / measured.shape.total_rows) | {
        "tokens_per_s": measured.tokens_per_s,
        "batch_tokens": measured.shape.batch_tokens,
    }


def _fields(measured: Measurement, scale: float = 1.0) -> dict[str, Any]:
    if measured.tf32 or measured.policy != "float32":
        raise HardwareError("The framework would not turn TF32 off for the baseline. Run `tfmp check`.")
    return {
        "precision": measured.precision,
        "tf32": measured.tf32,
        "step_seconds": measured.median_seconds * scale,
        "peak_memory": measured.peak_memory,
        "card_was_free": measured.was_alone,
        "cached": False,
    }


@dataclass(frozen=True)
class _KerasSubject:
    code: KerasCode
    config: Config
    runtime: Runtime
    memory_remedy: str = ""

    def start(self, engine: Engine) -> Step:
        from tfmp.diagnostics.benchmarks.task_step import TaskStep
        from tfmp.tasks.keras_model.task import KerasTask

        task = KerasTask(engine, self.config, self.code, KernelChoice(), Cursor())
        return TaskStep(engine, task, repeats_first_batch=True)


def keras_baseline(code: KerasCode, config: Config, runtime: Runtime, processes: SideBySide) -> dict[str, Any] | None:
    """Never cached, since only running a user's functions shows what they build."""
    log.info(_TIMING)
    config = config.model_copy(update={"train": config.train.model_copy(update={"reduce_in_16_bits": False})})
    subject = _KerasSubject(replace(code, callbacks=None), config, runtime.with_precision("fp32"))
    try:
        measured = processes.run("fp32 to be timed", WHOLE_GPU, measure, subject, _REQUEST)
    except OutOfMemoryError:
        log.warning("fp32 does not fit at this batch size, so there is no speed-up to report.")
        return None
    baseline = _fields(measured) | {"examples_per_s": measured.tokens_per_s}
    log.info(f"Baseline:  {_describe(baseline, measured.shape)}")
    return baseline


def _describe(baseline: dict[str, Any], shape: BatchShape) -> str:
    text = f"true fp32 takes {baseline['step_seconds'] * 1000:,.1f} ms a step"
    if baseline.get("batch_tokens", shape.batch_tokens) != shape.batch_tokens:
        text += f", in micro-batches of {baseline['batch_tokens']:,}"
    if not baseline["card_was_free"]:
        return f"{text}; the GPU may have been shared, so speed-ups may be overstated and this is not cached"
    return text + (" (cached)" if baseline["cached"] else "")
