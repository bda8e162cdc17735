"""Throughput and GPU use for `model.fit`."""

from dataclasses import asdict
from typing import Any

import keras

from tfmp.errors import InputError
from tfmp.hardware.monitor import GpuMonitor, describe_readings
from tfmp.hardware.nvml import query_gpus
from tfmp.logs import log
from tfmp.training.metrics.throughput import Clock


class ThroughputLogger(keras.callbacks.Callback):
    """Logs steps/s, items/s and NVML's readings every `log_every` steps, and keeps them in `records`.

    `items_per_step` is the global batch, in examples or tokens. The first step of each epoch, which may
    compile, and validation are off the clock. `num_gpus` is how many of the visible GPUs to watch.
    """

    def __init__(self, items_per_step: int | None = None, *, log_every: int = 100, num_gpus: int = 1) -> None:
        super().__init__()
        if log_every < 1:
            raise InputError(f"log_every is {log_every}. Make it at least 1.")
        self.records: list[dict[str, Any]] = []
        self._items_per_step, self._log_every, self._num_gpus = items_per_step, log_every, num_gpus
        self._clock = Clock()
        self._monitor: GpuMonitor | None = None
        self._epoch, self._batch, self._seconds = 0, 0, 0.0
        self._window_began: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._monitor = GpuMonitor(query_gpus(), self._num_gpus)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._window_began = epoch, None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Keras has turned `logs` into numbers by now, so the device has finished this step.
        self._batch, self._seconds = batch, self._seconds + self._clock.lap()
        if self._window_began is None:
            self._begin_window()
        elif batch - self._window_began >= self._log_every:
            self._log_window()

    def on_test_begin(self, logs: Any = None) -> None:
        self._log_window()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._log_window()

    def on_train_end(self, logs: Any = None) -> None:
        if self._monitor:
            self._monitor.close()

    def _begin_window(self) -> None:
        self._window_began, self._seconds = self._batch, 0.0
        if self._monitor:
            self._monitor.restart()

    def _log_window(self) -> None:
        if self._window_began is None or self._batch == self._window_began:
            return
        rate = (self._batch - self._window_began) / self._seconds
        readings = self._monitor.read() if self._monitor else None
        items = rate * self._items_per_step if self._items_per_step else None
        gpus = [asdict(reading) for reading in readings] if readings else None
        place = {"epoch": self._epoch + 1, "step": self._batch + 1}
        self.records.append(place | {"steps_per_s": rate, "items_per_s": items, "gpus": gpus})
        parts = [
            f"epoch {place['epoch']} step {place['step']}",
            f"{rate:.2f} steps/s",
            items and f"{items:,.0f} items/s",
            readings and describe_readings(readings),
        ]
        log.info(" | ".join(str(part) for part in parts if part))
        self._begin_window()
