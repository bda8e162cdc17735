"""The GPUs that NVML sees, in the order that CUDA gives them to this process."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pynvml

# NVML's reasons for a lowered clock, by bit. Idleness and chosen application clocks are no fault.
_THROTTLE_BITS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}


@dataclass(frozen=True)
class GpuInfo:
    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str
    capability: tuple[int, int] | None = None
    memory: int | None = None
    memory_used: int | None = None
    processes: int | None = None
    throttling: list[str] | None = None
    cores: int | None = None


@dataclass(frozen=True)
class GpuQuery:
    gpus: list[GpuInfo] = field(default_factory=list)  # those this process may use
    installed: int = 0
    driver: str | None = None
    driver_cuda: str | None = None
    problem: str | None = None  # why NVML cannot say which GPUs those are


def query(function: Callable[..., Any], *arguments: Any) -> Any:
    """None where this GPU or driver does not answer."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def throttle_reasons(handle: Any) -> list[str] | None:
    bits = query(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return None if bits is None else sorted({name for bit, name in _THROTTLE_BITS.items() if bits & bit})


def process_count(handle: Any) -> int | None:
    """A count, since NVML's process ids mean nothing inside a container."""
    running = query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return None if running is None else len(running)


def query_gpus() -> GpuQuery:
    """Opens no CUDA context."""
    try:
        pynvml.nvmlInit()
        handles = [query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        return GpuQuery(problem=f"NVML is unavailable ({error})")
    # NVML counts a GPU that this process may not open, as in a job's cgroup. CUDA does not.
    installed = [_read_gpu(index, handle) for index, handle in enumerate(handles) if handle is not None]
    if handles and not installed:
        return GpuQuery(problem=f"NVML may not read any of this machine's {len(handles)} GPU(s)")
    cuda = query(pynvml.nvmlSystemGetCudaDriverVersion)
    gpus, problem = visible_gpus(installed, os.environ)
    driver_cuda = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
    return GpuQuery(gpus, len(installed), query(pynvml.nvmlSystemGetDriverVersion), driver_cuda, problem)


def visible_gpus(installed: Sequence[GpuInfo], environment: Mapping[str, str]) -> tuple[list[GpuInfo], str | None]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: the list ends at its first invalid entry."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    entries = list(map(str, range(len(installed)))) if setting is None else setting.split(",")
    same_numbering = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.name for c in installed}) < 2
    chosen: list[GpuInfo] = []
    for entry in map(str.strip, entries):
        if entry.startswith("MIG-"):
            return [], "NVML's readings are unavailable for a MIG instance"
        if entry.isdecimal() and not same_numbering:
            return [], "CUDA may number these unlike GPUs another way; set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        if entry.isdecimal():
            matches = list(installed[int(entry) : int(entry) + 1])
        else:
            matches = [gpu for gpu in installed if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return [], None  # CUDA refuses a list that repeats a GPU
        chosen.append(matches[0])
    return chosen, None


def cuda_capabilities() -> list[tuple[int, int]]:
    """The visible GPUs according to CUDA's driver, for where NVML cannot say. Opens no context."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    capabilities = []
    for device in range(count.value):
        major, minor = ctypes.c_int(), ctypes.c_int()
        cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        capabilities.append((major.value, minor.value))
    return capabilities


def _read_gpu(index: int, handle: Any) -> GpuInfo:
    memory = query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return GpuInfo(
        index=index,
        uuid=query(pynvml.nvmlDeviceGetUUID, handle) or "",
        name=query(pynvml.nvmlDeviceGetName, handle) or "unknown GPU",
        capability=query(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        memory=memory.total if memory else None,
        memory_used=memory.used if memory else None,
        processes=process_count(handle),
        throttling=throttle_reasons(handle),
        cores=query(pynvml.nvmlDeviceGetNumGpuCores, handle),
    )
