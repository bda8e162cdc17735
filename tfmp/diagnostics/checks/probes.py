"""Small matmuls that show where they run, how fast, and how they round. Meant for a child process."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from tfmp.diagnostics.checks.profile import Profile, profile
from tfmp.engines import Runtime, open_engine
from tfmp.engines.base import Engine
from tfmp.engines.facts import FrameworkFacts
from tfmp.engines.opening import load_framework
from tfmp.errors import HardwareError
from tfmp.hardware.monitor import GpuMonitor
from tfmp.hardware.nvml import query_gpus
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.processes.gpu_lock import MemoryShare

_SIZES = {"gpu": 4096, "cpu": 128}
_CHECKED = 8  # rows of each result that are compared with float64
_WINDOWS, _TIMED_SECONDS = 3, 0.03
# In one call, so that the GPU takes longer over it than the host does to launch it.
_ROUNDS = {"fp16": 6, "bf16": 6, "fp32": 2}
PROBES_MEMORY = 5 * 2**29


@dataclass(frozen=True)
class OpProbe:
    op: str
    precision: str
    device: str
    placed_on: list[str] = field(default_factory=list)
    error: float | None = None  # relative to float64: the worst of the output and both gradients
    flops_per_s: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Probes:
    framework: FrameworkFacts | None = None
    failure: str | None = None  # why the framework could not open the device
    ops: list[OpProbe] = field(default_factory=list)
    tf32_off: OpProbe | None = None
    tf32_on: OpProbe | None = None
    profile: Profile | None = None
    tensor_activity: float | None = None


def run_probes(
    runtime: Runtime, precisions: Sequence[str], trace: bool, alone: bool, memory_share: MemoryShare
) -> Probes:
    """Unless `alone`, they are timed while others compile, and so may seem slow."""
    load_framework(runtime.backend)
    with memory_share.compiling():
        try:
            engine = open_engine(replace(runtime, shares_gpu=True))
        except HardwareError as error:
            return Probes(failure=str(error))
        facts = engine.describe()
        capabilities = [gpu.capability for gpu in facts.gpus if gpu.capability]
        has = set(accelerated_precisions(min(capabilities))) if capabilities else {"bf16"}
        values = np.random.default_rng(0).standard_normal((3, _SIZES[runtime.device] ** 2), np.float32)
        narrow = [
            _Probe(engine, values, op, precision, replica, runtime.tf32)
            for replica in range(runtime.replicas)
            for precision in precisions
            if precision in has | {"fp16"}
            for op in ("batch matmul", "einsum", "matmul")
        ]
        flipped = [_Probe(engine, values, "matmul", "fp32", 0, is_on) for is_on in (False, True) if "tf32" in has]
    with memory_share.timing() if alone else memory_share.compiling():
        ops = [probe.timed() for probe in narrow]
        traced, activity = (
            narrow[-1].observe() if trace and capabilities and ops and not ops[-1].failure else (None, None)
        )
        off, on = [probe.timed() for probe in flipped] or (None, None)
    return Probes(facts, None, ops, off, on, traced, activity)


class _Probe:
    """One operation, forward and backward. Making one compiles it, and finds where it runs and how it rounds."""

    def __init__(self, engine: Engine, values: np.ndarray, op: str, precision: str, replica: int, tf32: bool) -> None:
        self._engine, self._tf32 = engine, tf32
        size = _SIZES[engine.runtime.device]
        self._shape = (size, size) if op == "matmul" else (4, size // 2, size // 2)
        self._rounds = _ROUNDS[precision] if engine.runtime.device == "gpu" else 1
        self._found = OpProbe(op, precision, f"{engine.runtime.device.upper()}:{replica}")
        with self._noting_failure():
            self._compile(values, op, precision, replica)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        self._engine.set_tf32(self._tf32)
        try:
            yield
        except Exception as error:  # whatever the framework raises here is the finding
            self._found = replace(self._found, failure=" ".join(str(error).split())[:300])

    def _compile(self, values: np.ndarray, op: str, precision: str, replica: int) -> None:
        import ml_dtypes
        from keras import ops

        engine, shape = self._engine, self._shape
        dtype = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}[precision]
        upstream, left, right = arrays = list(values.astype(dtype).reshape(3, *shape))
        both_ways = engine.with_gradients(
            (lambda a, b: ops.einsum("bik,bkj->bij", a, b)) if op == "einsum" else ops.matmul
        )
        # Each round has arguments of its own, though they are the same buffers, so that XLA cannot merge the rounds.
        self._compiled = engine.compile(lambda *rounds: [both_ways(*operands) for operands in rounds], replica)
        self._arguments = [engine.put(arrays, replica)] * self._rounds
        placed_on = sorted(
            {placement.device for placement in engine.inspect(self._compiled, self._arguments).placements}
        )
        output, (d_left, d_right) = engine.fetch(self._compiled(*self._arguments)[-1])

        def first(x: np.ndarray) -> np.ndarray:
            return x.reshape(-1, *shape[-2:])[0]

        errors = []
        for result, a, b in (
            (output, first(left), first(right)),
            (d_left, first(upstream), first(right).T),
            (d_right, first(left).T, first(upstream)),
        ):
            exact = a[:_CHECKED].astype(np.float64) @ b.astype(np.float64)
            errors.append(np.linalg.norm(first(result)[:_CHECKED].astype(np.float64) - exact) / np.linalg.norm(exact))
        self._found = replace(self._found, placed_on=placed_on, error=float(np.max(errors)))

    def timed(self) -> OpProbe:
        if not self._found.failure:
            with self._noting_failure():
                calls = max(3, min(200, round(_TIMED_SECONDS / self._repeat(2))))
                flops = self._rounds * 3 * 2 * math.prod(self._shape) * self._shape[-1]
                seconds = statistics.median(self._repeat(calls) for _ in range(_WINDOWS))
                self._found = replace(self._found, flops_per_s=flops / seconds)
        return self._found

    def _repeat(self, count: int) -> float:
        """The seconds for one call."""
        began = time.perf_counter()
        for _ in range(count - 1):
            self._compiled(*self._arguments)
        self._engine.wait_for(self._compiled(*self._arguments))
        return (time.perf_counter() - began) / count

    def observe(self) -> tuple[Profile, float | None]:
        """A trace, and NVML's tensor activity while it runs untraced."""
        with closing(GpuMonitor(query_gpus(), self._engine.runtime.replicas)) as monitor:
            self._repeat(max(1, round(0.5 / self._repeat(2))))
            readings = monitor.read()
        traced = profile(
            self._engine, lambda: self._repeat(10), self._engine.optimized_hlo(self._compiled, self._arguments)
        )
        return traced, readings[-1].tensor_activity if readings else None
