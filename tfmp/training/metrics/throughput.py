"""Sums up the steps between two log lines, with compiling, saving and evaluating off the clock."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tfmp.training.task import Batch


class Clock:
    def __init__(self) -> None:
        self.seconds_apart: dict[str, float] = {}
        self._lap_began = self._stopped_at = time.perf_counter()

    def seconds_so_far(self) -> float:
        """Of the activity that the clock is stopped for."""
        return time.perf_counter() - self._stopped_at

    def lap(self) -> float:
        """Seconds on the clock since the last lap."""
        began, self._lap_began = self._lap_began, time.perf_counter()
        return self._lap_began - began

    @contextmanager
    def stopped_for(self, activity: str) -> Iterator[None]:
        """The device must be idle when this begins, or its work would go untimed."""
        self._stopped_at = time.perf_counter()
        try:
            yield
        finally:
            seconds = self.seconds_so_far()
            self._lap_began += seconds
            self.seconds_apart[activity] = self.seconds_apart.get(activity, 0.0) + seconds


@dataclass(frozen=True)
class Baselines:
    """What a window's speed is set against."""

    peak_flops: float | None
    fp32_step_seconds: float | None
    all_reduce_seconds: float | None = None  # on its own; None for a single replica


@dataclass
class Window:
    # Of the steps on the clock, which leaves out one that compiled.
    timed_steps: int = 0
    whole_updates: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    flops: float = 0.0
    starved_seconds: float = 0.0
    sum_waits: list[float] = field(default_factory=list)  # in seconds, where the device times them
    # Of every step.
    steps: int = 0
    skipped_steps: int = 0
    paddings: list[float] = field(default_factory=list)
    loss_weight: int = 0
    loss_sum: float = 0.0
    grad_norm_sum: float = 0.0

    def add_timing(self, batch: Batch, starved_seconds: float) -> None:
        self.timed_steps += 1
        self.whole_updates += batch.size
        self.counts.update(batch.counts)
        self.flops += batch.flops
        self.starved_seconds += starved_seconds

    def add_outcome(self, batch: Batch, loss: float, grad_norm: float, is_finite: bool) -> None:
        self.steps += 1
        self.counts.update(dict.fromkeys(batch.counts, 0))
        self.paddings += [] if batch.padding is None else [batch.padding]
        if is_finite:
            self.loss_weight += batch.loss_weight
            self.loss_sum += loss * batch.loss_weight
            self.grad_norm_sum += grad_norm
        else:
            self.skipped_steps += 1

    def summary(self, seconds: float, against: Baselines) -> dict[str, Any]:
        """Fields of a `train` event. None is "not measured"."""

        def rate(amount: float | None) -> float | None:
            return amount / seconds if self.timed_steps and amount is not None else None

        # A sum that the device does not time is one that nothing overlaps, so the step waits for all of it.
        waited = sum(self.sum_waits) if self.sum_waits else (against.all_reduce_seconds or 0) * self.timed_steps
        applied = self.steps - self.skipped_steps
        return {
            "loss": self.loss_sum / self.loss_weight if self.loss_weight else None,
            "grad_norm": self.grad_norm_sum / applied if applied else None,
            "steps_per_s": rate(self.timed_steps),
            **{f"{name}_per_s": rate(count) for name, count in self.counts.items()},
            "speedup_vs_fp32": rate(against.fp32_step_seconds and against.fp32_step_seconds * self.whole_updates),
            "mfu": rate(self.flops / against.peak_flops if against.peak_flops and self.flops else None),
            **({"padding": statistics.fmean(self.paddings)} if self.paddings else {}),
            "input_wait": rate(self.starved_seconds),
            "communication_wait": rate(min(waited, seconds) if against.all_reduce_seconds else None),
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
        }
