"""Sends each event to the log, `metrics.jsonl` and TensorBoard. The trackers follow `metrics.jsonl`."""

import time
from collections.abc import Mapping
from typing import Any

from tfmp.checkpoints.manifest import Progress
from tfmp.checkpoints.metrics_file import append_event, forget_after
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import TrainConfig
from tfmp.files import reporting_write_errors
from tfmp.hardware.monitor import GpuReading, describe_readings
from tfmp.logs import format_duration, log
from tfmp.training.metrics.advice import symptoms
from tfmp.training.metrics.scalars import scalars_of
from tfmp.training.metrics.tensorboard_events import EventFile
from tfmp.training.task import Remedies
from tfmp.training.trackers import Trackers

_SHOW_INPUT_WAIT = 0.01
_SHOWN_METRICS = 8  # metrics.jsonl has all


class Reporter:
    def __init__(
        self, run: RunDirectory, progress: Progress, device: str, train: TrainConfig, remedies: Remedies
    ) -> None:
        self._run, self._device, self._remedies = run, device, remedies
        self._sums_in_16_bits = train.reduce_in_16_bits
        self._warned: set[str] = set()
        forget_after(run.metrics_file, progress.step, progress.is_evaluation_due)
        with reporting_write_errors(run.path):
            self._events = EventFile(run.path, progress.step + 1)
        self._trackers = Trackers(run, train.report_to)

    def record(self, kind: str, step: int, fields: Mapping[str, Any]) -> None:
        append_event(self._run.metrics_file, {"event": kind, "step": step, "time": round(time.time(), 3), **fields})
        if scalars := scalars_of(kind, fields):
            with reporting_write_errors(self._run.path):
                self._events.write_scalars(step, scalars)

    def close(self) -> None:
        """Call it from `finally` or `closing`, where the trackers can see the exception that ends the run."""
        self._trackers.close()

    def train(self, step: int, fields: Mapping[str, Any]) -> None:
        self.record("train", step, fields)
        log.info(train_line(step, fields))
        for name, message in symptoms({"step": step, **fields}, self._device, self._remedies, self._sums_in_16_bits):
            if name not in self._warned:
                self._warned.add(name)
                log.warning(message)


class SilentReporter:
    """For every worker but the chief."""

    def record(self, kind: str, step: int, fields: Mapping[str, Any]) -> None:
        pass

    def train(self, step: int, fields: Mapping[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


def describe_speedup(ratio: float) -> str:
    return f"{ratio:.2f}x fp32" + (" (slower)" if ratio < 1 else "")


def _describe_rate(event: Mapping[str, Any]) -> str:
    if "examples_per_s" in event:
        return f"{event['examples_per_s']:,.0f} examples/s"
    source, target = event["source_tokens_per_s"], event["target_tokens_per_s"]
    return f"{event['tokens_per_s']:,.0f} tokens/s ({source:,.0f} source, {target:,.0f} target)"


def train_line(step: int, event: Mapping[str, Any]) -> str:
    parts = [f"step {step}"]
    if event["steps_per_s"] is not None:
        parts += [f"{event['steps_per_s']:.2f} steps/s", _describe_rate(event)]
    if event["speedup_vs_fp32"] is not None:
        parts.append(describe_speedup(event["speedup_vs_fp32"]))
    if event["mfu"] is not None:
        parts.append(f"MFU {event['mfu']:.1%}")
    parts.append(f"lr {event['learning_rate']:.2e}")
    parts.append("loss not finite" if event["loss"] is None else f"loss {event['loss']:.4f}")
    parts += [f"{name} {value:.4g}" for name, value in list(event.get("metrics", {}).items())[:_SHOWN_METRICS]]
    if event["loss_scale"] is not None:
        parts.append(f"scale {event['loss_scale']:.8g}")
    if event["skipped_steps"]:
        parts.append(f"{event['skipped_steps']} skipped")
    if (event["input_wait"] or 0) >= _SHOW_INPUT_WAIT:
        parts.append(f"input wait {event['input_wait']:.0%}")
    if event["communication_wait"] is not None:
        parts.append(f"communication wait {event['communication_wait']:.0%}")
    if event["gpus"]:
        parts.append(describe_readings([GpuReading(**gpu) for gpu in event["gpus"]]))
    if event["seconds_left"] is not None:
        parts.append(f"{format_duration(event['seconds_left'])} left")
    return " | ".join(parts)
