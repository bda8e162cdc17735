"""Sends each event to the log, `metrics.jsonl` and TensorBoard. The trackers follow `metrics.jsonl`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from tfmp.checkpoints.manifest import Progress
from tfmp.checkpoints.metrics_file import append_event, forget_after
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.files import reporting_write_errors
from tfmp.hardware.monitor import GpuReading, describe_readings
from tfmp.logs import format_duration, log
from tfmp.training.metrics.advice import symptoms
from tfmp.training.metrics.events import TrainEvent
from tfmp.training.metrics.scalars import scalars_of
from tfmp.training.metrics.tensorboard_events import EventFile
from tfmp.training.trackers import Trackers

_SHOW_INPUT_WAIT = 0.01


class Reporter:
    def __init__(
        self, run: RunDirectory, progress: Progress, device: str, sums_in_16_bits: bool, report_to: Sequence[str]
    ) -> None:
        self._run = run
        self._device, self._sums_in_16_bits = device, sums_in_16_bits
        self._warned: set[str] = set()
        forget_after(run.metrics_file, progress.step, progress.is_evaluation_due)
        with reporting_write_errors(run.path):
            self._events = EventFile(run.path, progress.step + 1)
        self._trackers = Trackers(run, report_to)

    def record(self, kind: str, step: int, fields: Mapping[str, Any]) -> None:
        append_event(self._run.metrics_file, {"event": kind, "step": step, "time": round(time.time(), 3), **fields})
        if scalars := scalars_of(kind, fields):
            with reporting_write_errors(self._run.path):
                self._events.write_scalars(step, scalars)

    def close(self) -> None:
        """Call it from `finally` or `closing`, where the trackers can see the exception that ends the run."""
        self._trackers.close()

    def train(self, step: int, fields: TrainEvent) -> None:
        self.record("train", step, fields)
        log.info(train_line(step, fields))
        for name, message in symptoms({"step": step, **fields}, self._device, self._sums_in_16_bits):
            if name not in self._warned:
                self._warned.add(name)
                log.warning(message)


class SilentReporter:
    """For every worker but the chief."""

    def record(self, kind: str, step: int, fields: Mapping[str, Any]) -> None:
        pass

    def train(self, step: int, fields: TrainEvent) -> None:
        pass

    def close(self) -> None:
        pass


def describe_speedup(ratio: float) -> str:
    return f"{ratio:.2f}x fp32" + (" (slower)" if ratio < 1 else "")


def train_line(step: int, event: TrainEvent) -> str:
    parts = [f"step {step}"]
    if event["steps_per_s"] is not None:
        parts += [
            f"{event['steps_per_s']:.2f} steps/s",
            f"{event['tokens_per_s']:,.0f} tokens/s ({event['source_tokens_per_s']:,.0f} source, "
            f"{event['target_tokens_per_s']:,.0f} target)",
        ]
    if event["speedup_vs_fp32"] is not None:
        parts.append(describe_speedup(event["speedup_vs_fp32"]))
    if event["mfu"] is not None:
        parts.append(f"MFU {event['mfu']:.1%}")
    parts.append(f"lr {event['learning_rate']:.2e}")
    parts.append("loss not finite" if event["loss"] is None else f"loss {event['loss']:.4f}")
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
