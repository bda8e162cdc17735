"""What to do when a framework cannot use a GPU that is there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tfmp.engines.runtime import Runtime
from tfmp.errors import HardwareError
from tfmp.frameworks import gpu_install
from tfmp.hardware.nvml import query_gpus

# CUDA 13, cuDNN 9.11 and NGC's images from 25.01 have no code for older GPUs than this, such as the V100.
OLDEST_IN_NEW_BUILDS = (7, 5)
CUDNN_FOR_OLD_GPUS = "nvidia-cudnn-cu12<9.11"

Capabilities = Iterable[tuple[int, int] | None]


def working_install(backend: str, capabilities: Capabilities) -> str:
    """An install that has code for those GPUs."""
    if any(capability and capability < OLDEST_IN_NEW_BUILDS for capability in capabilities):
        return f"run {gpu_install(backend, CUDNN_FOR_OLD_GPUS)}, as newer cuDNNs leave this GPU out"
    return f"run {gpu_install(backend)}, or use tfmp's NGC container"


def cuda_remedy(backend: str, capabilities: Capabilities | None = None) -> str:
    """For this machine's GPUs, unless others are given."""
    if capabilities is None:
        capabilities = [gpu.capability for gpu in query_gpus().gpus]
    return (
        "The CUDA libraries are missing, or do not match the driver. Remove other CUDA folders from "
        f"LD_LIBRARY_PATH; then {working_install(backend, capabilities)}."
    )


@contextmanager
def explaining_no_gpu(runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except HardwareError as error:
        if runtime.device == "cpu":
            raise
        raise HardwareError(f"{error} {cuda_remedy(runtime.backend)}") from error
