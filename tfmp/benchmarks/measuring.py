"""Times the real training step, and looks inside it. Meant for a child process."""

import statistics
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tfmp.benchmarks.memory import predicted_peak
from tfmp.benchmarks.workload import Workload
from tfmp.checks.profile import Profile, profile
from tfmp.data.stream import BatchShape, Cursor, RowStream
from tfmp.engines import open_engine
from tfmp.engines.base import Engine
from tfmp.engines.facts import FrameworkFacts, Inspection
from tfmp.engines.remedies import explaining_no_gpu
from tfmp.errors import OutOfMemoryError
from tfmp.hardware.cards import survey_cards
from tfmp.hardware.monitor import GpuMonitor, GpuReading
from tfmp.processes.side_by_side import SideBySide
from tfmp.processes.turns import Seat

_TRACED_STEPS = 3
_MOST_STEPS = 200


@dataclass(frozen=True)
class Request:
    steps: int = 3  # in each window
    windows: int = 3
    window_seconds: float = 0.0  # take more steps if the window would be shorter
    look_inside: bool = False
    warm_up_steps: int = 4


@dataclass(frozen=True)
class Measurement:
    precision: str
    policy: str  # the model's own, as is `tf32` the framework's
    tf32: bool
    kernels: str
    shape: BatchShape
    framework: FrameworkFacts
    compile_seconds: float
    step_seconds: list[float]  # one for each window
    window_steps: int
    tokens_a_step: float
    flops_a_step: float
    loss: float  # the mean of the last window
    peak_memory: int | None = None
    memory_limit: int | None = None
    gpus: list[GpuReading] = field(default_factory=list)
    was_alone: bool = True  # known to have had its cards to itself
    all_reduce_seconds: float | None = None
    inspection: Inspection | None = None
    profile: Profile | None = None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_a_step / self.median_seconds


def sizes_that_may_fit(largest: Workload, processes: SideBySide, margin: float = 1.0) -> list[Workload]:
    """The same update in ever smaller micro-batches, from the first that is predicted to fit, or else the last."""
    sizes = largest.sizes()
    if processes.largest_pool is None:
        return sizes
    room = margin * processes.largest_pool
    return [size for size in sizes if predicted_peak(size) <= room] or sizes[-1:]


def measure_fitting(workload: Workload, request: Request, processes: SideBySide) -> Measurement:
    """In a child process, with smaller micro-batches of the same update if it does not fit."""
    *larger, smallest = sizes_that_may_fit(workload, processes)
    for size in larger:
        with suppress(OutOfMemoryError):
            return measure_in_child(size, request, processes)
    return measure_in_child(smallest, request, processes)


def measure_in_child(workload: Workload, request: Request, processes: SideBySide) -> Measurement:
    activity = f"{workload.runtime.precision} to be timed at {workload.shape.batch_tokens:,} tokens"
    return processes.run(activity, predicted_peak(workload), measure, workload, request)


def measure(workload: Workload, request: Request, seat: Seat) -> Measurement:
    runtime = workload.runtime
    with seat.compiling(), explaining_no_gpu(runtime):
        engine = open_engine(seat.limit(runtime))
    from tfmp.training.step.program import memory_remedy  # imports Keras, so after the engine

    with engine.explaining_memory_errors(memory_remedy(workload.shape)):
        with seat.compiling():
            trial = _Trial(engine, workload, request)
        watched = runtime.replicas if runtime.device == "gpu" else 0
        with seat.timing() as siblings, closing(GpuMonitor(survey_cards(), watched)) as monitor:
            result = trial.time(monitor)
    strangers = [gpu.other_processes is None or gpu.other_processes > siblings for gpu in result.gpus]
    limit = None if seat.memory_limit else result.memory_limit  # a share of the card says nothing of the whole
    return replace(result, was_alone=seat.found_free and not any(strangers), memory_limit=limit)


class _Trial:
    """Making one compiles the step, and runs it once."""

    def __init__(self, engine: Engine, workload: Workload, request: Request) -> None:
        from tfmp.training.step.program import TrainingStep

        self._engine, self._workload, self._request = engine, workload, request
        self._step = TrainingStep(engine, workload.config, workload.vocabulary, workload.kernels)
        trainer, stream = self._step.trainer, RowStream(workload.dataset(), workload.config.seed, Cursor())
        self._batches = self._step.staged_batches(stream, workload.shape, range(1, 2**31))
        first, began = self._take(1), time.perf_counter()
        self._inspection = trainer.inspect(first[0].on_device) if request.look_inside else None
        self._run(first)
        self._first_seconds = time.perf_counter() - began
        self._is_traced = request.look_inside and engine.runtime.device == "gpu"
        self._hlo = trainer.optimized_hlo(first[0].on_device) if self._is_traced else ""

    def _take(self, count: int) -> list[Any]:
        return [next(self._batches) for _ in range(count)]

    def _run(self, staged: list[Any]) -> tuple[float, list[Any]]:
        """The seconds a step, and each one's metrics."""
        began = time.perf_counter()
        metrics = [self._step.trainer.step(batch.on_device) for batch in staged]
        self._engine.wait_for(metrics[-1])
        return (time.perf_counter() - began) / len(staged), self._engine.fetch(metrics)

    def time(self, monitor: GpuMonitor) -> Measurement:
        engine, step, request = self._engine, self._step, self._request
        # The first steps after compiling are slow. Sizing windows by them would make the windows too short to
        # hide the latency of a launch, and so overstate a quick step's time.
        rough_seconds = min(self._run(self._take(1))[0] for _ in range(request.warm_up_steps))
        steps = max(request.steps, min(_MOST_STEPS, round(request.window_seconds / rough_seconds)))
        windows = [self._take(steps) for _ in range(request.windows)]
        monitor.restart()
        timed = [self._run(window) for window in windows]
        readings, peak_memory = monitor.read() or [], engine.peak_memory()
        all_reduce_seconds = self._time_all_reduce() if engine.runtime.replicas > 1 else None
        traced = self._take(_TRACED_STEPS) if self._is_traced else []
        source, target = (
            statistics.fmean(getattr(staged.batch, side) for window in windows for staged in window)
            for side in ("source_tokens", "target_tokens")
        )
        return Measurement(
            precision=engine.runtime.precision,
            policy=step.program.model.dtype_policy.name,
            tf32=engine.tf32_is_on(),
            kernels=str(step.kernel_choice),
            shape=self._workload.shape,
            framework=engine.describe(),
            compile_seconds=max(0.0, self._first_seconds - rough_seconds),
            step_seconds=[seconds for seconds, _ in timed],
            window_steps=steps,
            tokens_a_step=source + target,
            flops_a_step=step.flops(source, target),
            loss=statistics.fmean(float(metrics[0]) for metrics in timed[-1][1]),
            peak_memory=peak_memory,
            memory_limit=engine.memory_limit(),
            gpus=readings,
            all_reduce_seconds=all_reduce_seconds,
            inspection=self._inspection,
            profile=profile(engine, lambda: self._run(traced), self._hlo) if traced else None,
        )

    def _time_all_reduce(self) -> float:
        self._engine.fetch(self._step.trainer.all_reduce_gradients())
        began = time.perf_counter()
        for _ in range(_TRACED_STEPS):
            self._engine.fetch(self._step.trainer.all_reduce_gradients())
        return (time.perf_counter() - began) / _TRACED_STEPS
