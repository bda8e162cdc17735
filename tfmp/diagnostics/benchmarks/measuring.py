"""Times a training step, tfmp's or anyone's, and looks inside it. Meant for a child process."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tfmp.data.stream import BatchShape
from tfmp.diagnostics.benchmarks.memory import predicted_peak, state_bytes
from tfmp.diagnostics.benchmarks.subject import Step, Subject
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.diagnostics.checks.profile import Profile, profile
from tfmp.engines import open_engine
from tfmp.engines.base import Engine
from tfmp.engines.facts import FrameworkFacts, Inspection
from tfmp.engines.opening import load_framework
from tfmp.engines.remedies import explaining_no_gpu
from tfmp.errors import OutOfMemoryError
from tfmp.hardware.monitor import GpuMonitor, GpuReading
from tfmp.hardware.nvml import query_gpus
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import format_gib
from tfmp.processes.gpu_lock import MemoryShare
from tfmp.processes.side_by_side import SideBySide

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
    tokens_a_step: float  # or a Keras model's examples
    flops_a_step: float
    loss: float  # the mean of the last window
    peak_memory: int | None = None
    memory_limit: int | None = None
    gpus: list[GpuReading] = field(default_factory=list)
    was_alone: bool = True  # known to have had its GPUs to itself
    all_reduce_seconds: float | None = None
    inspection: Inspection | None = None
    profile: Profile | None = None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_a_step / self.median_seconds

    @property
    def capability(self) -> tuple[int, int] | None:
        return self.framework.gpus[0].capability if self.framework.gpus else None

    @property
    def uses_tf32(self) -> bool:
        return self.tf32 and self.capability is not None and "tf32" in accelerated_precisions(self.capability)


def sizes_that_may_fit(largest: Workload, processes: SideBySide, margin: float = 1.0) -> list[Workload]:
    """The same update in ever smaller micro-batches, from the first that is predicted to fit, or else the last."""
    sizes = largest.sizes()
    if processes.largest_pool is None:
        return sizes
    room = margin * processes.largest_pool
    return [size for size in sizes if predicted_peak(size) <= room] or sizes[-1:]


def measure_fitting(workload: Workload, request: Request, processes: SideBySide) -> Measurement:
    """In a child process, with smaller micro-batches of the same update if it does not fit."""
    if (state := state_bytes(workload)) > (processes.largest_pool or state):  # loading it could exhaust the host too
        raise OutOfMemoryError(
            f"In {workload.runtime.precision}, the weights and the optimizer alone take {format_gib(state)}, and the "
            f"GPU has {format_gib(processes.largest_pool or 0)}. `tfmp check` says what would fit."
        )
    *larger, smallest = sizes_that_may_fit(workload, processes)
    for size in larger:
        with suppress(OutOfMemoryError):
            return measure_in_child(size, request, processes)
    return measure_in_child(smallest, request, processes)


def measure_in_child(workload: Workload, request: Request, processes: SideBySide) -> Measurement:
    activity = f"{workload.runtime.precision} to be timed at {workload.shape.batch_tokens:,} tokens"
    return processes.run(activity, predicted_peak(workload), measure, workload, request)


def measure(subject: Subject, request: Request, memory_share: MemoryShare) -> Measurement:
    with engine_for(subject, memory_share) as engine:
        with memory_share.compiling():
            step = subject.start(engine)
        return time_step(engine, step, request, memory_share)


@contextmanager
def engine_for(subject: Subject, memory_share: MemoryShare) -> Iterator[Engine]:
    if isinstance(subject, Workload):  # any other has a user's code
        load_framework(subject.runtime.backend)
    with memory_share.compiling(), explaining_no_gpu(subject.runtime):
        engine = open_engine(memory_share.limit(subject.runtime))
    with engine.explaining_memory_errors(subject.memory_remedy):
        yield engine


def time_step(engine: Engine, step: Step, request: Request, memory_share: MemoryShare) -> Measurement:
    with memory_share.compiling():
        trial = _Trial(engine, step, request)
    watched = engine.runtime.replicas if engine.runtime.device == "gpu" else 0
    with memory_share.timing() as siblings, closing(GpuMonitor(query_gpus(), watched)) as monitor:
        result = trial.time(monitor)
    strangers = [gpu.other_processes is None or gpu.other_processes > siblings for gpu in result.gpus]
    limit = None if memory_share.memory_limit else result.memory_limit  # a share of the GPU says nothing of the whole
    return replace(result, was_alone=memory_share.found_free and not any(strangers), memory_limit=limit)


class _Trial:
    """Making one compiles the step, and runs it once."""

    def __init__(self, engine: Engine, step: Step, request: Request) -> None:
        self._engine, self._step, self._request = engine, step, request
        first, began = step.take(1), time.perf_counter()
        self._inspection = step.inspect(first[0]) if request.look_inside else None
        self._run(first, step.queue)
        self._first_seconds = time.perf_counter() - began
        self._is_traced = request.look_inside and engine.runtime.device == "gpu"
        self._hlo = step.optimized_hlo(first[0]) if self._is_traced else ""

    def _run(self, batches: list[Any], queue: Callable[[Any], Any]) -> tuple[float, list[Any]]:
        """The seconds a step, and each one's metrics."""
        began = time.perf_counter()
        metrics = [queue(batch) for batch in batches]
        self._engine.wait_for(metrics[-1])
        return (time.perf_counter() - began) / len(batches), self._engine.fetch(metrics)

    def time(self, monitor: GpuMonitor) -> Measurement:
        engine, step, request = self._engine, self._step, self._request
        # The first steps after compiling are slow. Sizing windows by them would make the windows too short to
        # hide the latency of a launch, and so overstate a quick step's time.
        rough_seconds = min(self._run(step.take(1), step.queue)[0] for _ in range(request.warm_up_steps))
        steps = max(request.steps, min(_MOST_STEPS, round(request.window_seconds / rough_seconds)))
        windows = [step.take(steps) for _ in range(request.windows)]
        monitor.restart()
        timed = [self._run(window, step.queue) for window in windows]
        readings, peak_memory = monitor.read() or [], engine.peak_memory()
        work = step.work_in([batch for window in windows for batch in window])
        return Measurement(
            precision=engine.runtime.precision,
            policy=work.policy,
            tf32=engine.tf32_is_on(),
            kernels=work.kernels,
            shape=work.shape,
            framework=engine.describe(),
            compile_seconds=max(0.0, self._first_seconds - rough_seconds),
            step_seconds=[seconds for seconds, _ in timed],
            window_steps=steps,
            tokens_a_step=work.items,
            flops_a_step=work.flops,
            loss=statistics.fmean(float(metrics[0]) for metrics in timed[-1][1]),
            peak_memory=peak_memory,
            memory_limit=engine.memory_limit(),
            gpus=readings,
            all_reduce_seconds=step.time_all_reduce(),
            inspection=self._inspection,
            profile=self._trace() if self._is_traced else None,
        )

    def _trace(self) -> Profile:
        warm_up, *traced = self._step.take(1 + _TRACED_STEPS)
        self._run([warm_up], self._step.queue_for_trace)
        return profile(self._engine, lambda: self._run(traced, self._step.queue_for_trace), self._hlo)
