"""Asks CUDA's driver directly, before any framework is loaded."""

import ctypes
from contextlib import suppress

_LIBRARY = "libcuda.so.1"


def cuda_driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows, for where NVML cannot say."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def start_first_gpu() -> None:
    """What a framework would wait half a second for. A failure is left for it to meet and explain."""
    with suppress(OSError):
        driver = ctypes.CDLL(_LIBRARY)
        if not driver.cuInit(0):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
