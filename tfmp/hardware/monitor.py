"""Samples NVML in the background. A reading that the GPU cannot give is None, and never an error."""

import statistics
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pynvml

from tfmp.hardware.nvml import GpuInfo, GpuQuery, process_count, query, throttle_reasons
from tfmp.logs import log

_SAMPLE_SECONDS = 0.25
_LAGGING_SAMPLES = 4  # NVML averages over up to a second, so these still show what came before the window


@dataclass(frozen=True)
class GpuReading:
    """One GPU over one window. Shares run from 0 to 1."""

    index: int
    name: str
    utilization: float | None = None
    utilization_min: float | None = None
    tensor_activity: float | None = None
    memory_used: int | None = None
    power_watts: float | None = None
    throttling: list[str] | None = None
    other_processes: int | None = None


class GpuMonitor:
    """Watches the first `count` visible GPUs, from a process that has opened them."""

    def __init__(self, gpu_query: GpuQuery, count: int) -> None:
        self._gpus = [_WatchedGpu(gpu) for gpu in gpu_query.gpus[:count]]
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._has_warned = False
        self._thread = threading.Thread(target=self._sample_until_closed, name="tfmp-nvml", daemon=True)
        if self._gpus:
            self._thread.start()
        elif count:
            log.warning(f"{gpu_query.problem or 'NVML sees no GPU'}, so GPU readings will be null.")

    def restart(self) -> None:
        """Begins a window, forgetting whatever came before it."""
        with self._lock:
            for gpu in self._gpus:
                gpu.restart()

    def read(self) -> list[GpuReading] | None:
        """The window since the last restart."""
        with self._lock:
            readings = [gpu.read() for gpu in self._gpus]
        missing = sorted({name for gpu in self._gpus for name in gpu.unsupported})
        if missing and not self._has_warned:
            self._has_warned = True
            log.warning(f"NVML does not report {', '.join(missing)} here, so that will be null.")
        return readings or None

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _sample_until_closed(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            with self._lock:
                for gpu in self._gpus:
                    gpu.sample()


class _WatchedGpu:
    def __init__(self, gpu: GpuInfo) -> None:
        self.unsupported: set[str] = set()
        self._gpu = gpu
        self._handle = query(pynvml.nvmlDeviceGetHandleByIndex, gpu.index)
        self._tensor_counter = _TensorCounter(self._handle)
        self._samples: dict[str, list[Any]] = {}
        self.restart()

    def restart(self) -> None:
        self._samples = {name: [] for name in ("utilization", "memory", "power", "throttling", "processes")}
        self._tensor_counter.restart()

    def sample(self) -> None:
        handle = self._handle
        values = {
            "utilization": getattr(query(pynvml.nvmlDeviceGetUtilizationRates, handle), "gpu", None),
            "memory": getattr(query(pynvml.nvmlDeviceGetMemoryInfo, handle), "used", None),
            "power": query(pynvml.nvmlDeviceGetPowerUsage, handle),
            "throttling": throttle_reasons(handle),
            "processes": process_count(handle),
        }
        for name, value in values.items():
            if value is None:
                self.unsupported.add(name)
            else:
                self._samples[name].append(value)

    def read(self) -> GpuReading:
        if not any(self._samples.values()):
            self.sample()
        busy, memory, milliwatts, throttling, processes = self._samples.values()
        settled = busy[_LAGGING_SAMPLES:]
        return GpuReading(
            index=self._gpu.index,
            name=self._gpu.name,
            utilization=_mean(settled or busy[-1:], 100),
            utilization_min=min(settled) / 100 if settled else None,
            tensor_activity=self._tensor_counter.read(),
            memory_used=max(memory, default=None),
            power_watts=_mean(milliwatts, 1000),
            throttling=sorted(set().union(*throttling)) if throttling else None,
            other_processes=max(0, max(processes) - 1) if processes else None,
        )


class _TensorCounter:
    """The share of cycles in which tensor cores worked, on GPUs with NVML's GPM (Hopper and newer)."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        support = query(pynvml.nvmlGpmQueryDeviceSupport, handle)
        is_supported = support is not None and support.isSupportedDevice
        self._ends = [query(pynvml.nvmlGpmSampleAlloc) for _ in range(2)] if is_supported else []
        self._has_begun = False

    def restart(self) -> None:
        self._has_begun = self._take_sample(0)

    def read(self) -> float | None:
        if not (self._has_begun and self._take_sample(1)):
            return None
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        request.sample1, request.sample2 = self._ends
        request.metrics[0].metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        if query(pynvml.nvmlGpmMetricsGet, request) is None or request.metrics[0].nvmlReturn:
            return None
        percent = request.metrics[0].value
        return percent / 100 if 0 <= percent <= 100 else None

    def _take_sample(self, end: int) -> bool:
        if not self._ends or self._ends[end] is None:
            return False
        return query(pynvml.nvmlGpmSampleGet, self._handle, self._ends[end]) is not None


def _mean(values: Sequence[float], unit: float) -> float | None:
    return statistics.fmean(values) / unit if values else None


def tokens_per_joule(tokens_per_s: float | None, readings: Sequence[GpuReading] | None) -> float | None:
    watts = [reading.power_watts for reading in readings or () if reading.power_watts]
    return tokens_per_s / sum(watts) if tokens_per_s and watts and len(watts) == len(readings or ()) else None


def describe_readings(readings: Sequence[GpuReading]) -> str:
    """One short phrase for a log line: the mean over GPUs, and the lowest moment of any."""
    parts = []
    busy = [r.utilization for r in readings if r.utilization is not None]
    if busy:
        lows = [r.utilization_min for r in readings if r.utilization_min is not None]
        parts.append(f"{statistics.fmean(busy):.0%}" + (f" (min {min(lows):.0%})" if lows else ""))
    if tensor := [r.tensor_activity for r in readings if r.tensor_activity is not None]:
        parts.append(f"tensor {statistics.fmean(tensor):.0%}")
    if watts := [r.power_watts for r in readings if r.power_watts]:
        parts.append(f"{sum(watts):.0f} W")
    return "GPU " + (", ".join(parts) or "unavailable")
