"""Sums up the steps between two log lines, with compiling, saving and evaluating off the clock."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tfmp.data.stream import Batch
from tfmp.training.metrics.events import Throughput


@contextmanager
def sparing_garbage_collection() -> Iterator[None]:
    """Python stops for a quarter of a second to look through a framework's objects. In the block it skips those."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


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

    slots_a_side: int
    flops: Callable[[float, float], float]
    peak_flops: float | None
    fp32_step_seconds: float | None
    all_reduce_seconds: float | None = None  # on its own; None for a single replica


@dataclass
class Window:
    # Of the steps on the clock, which leaves out one that compiled.
    timed_steps: int = 0
    source_tokens: int = 0
    target_tokens: int = 0
    starved_seconds: float = 0.0
    sum_waits: list[float] = field(default_factory=list)  # in seconds, where the device times them
    # Of every step.
    steps: int = 0
    skipped_steps: int = 0
    real_tokens: int = 0
    loss_tokens: int = 0
    loss_sum: float = 0.0
    grad_norm_sum: float = 0.0

    def add_timing(self, batch: Batch, starved_seconds: float) -> None:
        self.timed_steps += 1
        self.source_tokens += batch.source_tokens
        self.target_tokens += batch.target_tokens
        self.starved_seconds += starved_seconds

    def add_outcome(self, batch: Batch, loss: float, grad_norm: float, is_finite: bool) -> None:
        self.steps += 1
        self.real_tokens += batch.source_tokens + batch.target_tokens
        if is_finite:
            self.loss_tokens += batch.target_tokens
            self.loss_sum += loss * batch.target_tokens
            self.grad_norm_sum += grad_norm
        else:
            self.skipped_steps += 1

    def summary(self, seconds: float, against: Baselines) -> Throughput:
        def rate(amount: float | None) -> float | None:
            return amount / seconds if self.timed_steps and amount is not None else None

        # A sum that the device does not time is one that nothing overlaps, so the step waits for all of it.
        waited = sum(self.sum_waits) if self.sum_waits else (against.all_reduce_seconds or 0) * self.timed_steps
        applied = self.steps - self.skipped_steps
        flops = against.flops(self.source_tokens, self.target_tokens)
        return {
            "loss": self.loss_sum / self.loss_tokens if self.loss_tokens else None,
            "grad_norm": self.grad_norm_sum / applied if applied else None,
            "steps_per_s": rate(self.timed_steps),
            "source_tokens_per_s": rate(self.source_tokens),
            "target_tokens_per_s": rate(self.target_tokens),
            "tokens_per_s": rate(self.source_tokens + self.target_tokens),
            "speedup_vs_fp32": rate(against.fp32_step_seconds and against.fp32_step_seconds * self.timed_steps),
            "mfu": rate(against.peak_flops and flops / against.peak_flops),
            "padding": 1 - self.real_tokens / (2 * against.slots_a_side * self.steps),
            "input_wait": rate(self.starved_seconds),
            "communication_wait": rate(min(waited, seconds) if against.all_reduce_seconds else None),
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
        }
