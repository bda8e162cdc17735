"""The part of the `build` verdict that needs no framework, since with these faults a framework may crash."""

from collections.abc import Sequence

from tfmp.diagnostics.checks.verdict import Check
from tfmp.engines.remedies import CUDNN_FOR_OLD_GPUS, OLDEST_IN_NEW_BUILDS, working_install
from tfmp.engines.runtime import ENGINE_NAMES
from tfmp.frameworks import pip_command
from tfmp.hardware.cudnn import Cudnn

Version = tuple[int, int]

_FIRST_CUDNN_WITHOUT_OLD_GPUS = (9, 11)
_FIRST_DRIVERS = {(12, 0): 525, (12, 5): 555}  # for each release of CUDA


def check_driver(backend: str, capabilities: Sequence[Version], driver_cuda: Version | None) -> Check | None:
    """None if nothing is known to be wrong."""
    # From Hopper on, TensorFlow's elementwise kernels are PTX 8.5 alone, which the driver has to assemble.
    needs_ptx = backend == "tensorflow" and any(capability >= (9, 0) for capability in capabilities)
    needed = (12, 5) if needs_ptx else (12, 0)
    if driver_cuda is None or driver_cuda >= needed:
        return None
    detail = (
        f"the driver runs CUDA up to {_dotted(driver_cuda)}, and {ENGINE_NAMES[backend]} needs {_dotted(needed)} "
        f"on compute capability {_dotted(max(capabilities))}"
    )
    other_way = ", or use --backend jax, which this one can run" if driver_cuda >= min(_FIRST_DRIVERS) else ""
    return Check("build", "fail", detail, f"Upgrade the NVIDIA driver to {_FIRST_DRIVERS[needed]} or newer{other_way}.")


def check_cudnn(backend: str, capability: Version, cudnn: Cudnn) -> Check | None:
    """None if that cuDNN has code for that GPU."""
    if capability >= OLDEST_IN_NEW_BUILDS or cudnn.release < _FIRST_CUDNN_WITHOUT_OLD_GPUS:
        return None
    detail = f"cuDNN {_dotted(cudnn.release)} ({cudnn.file}) has no code for compute capability {_dotted(capability)}"
    if cudnn.is_pips_for_cuda_12:
        return Check("build", "fail", detail, f"Run `{pip_command(CUDNN_FOR_OLD_GPUS)}`.")
    remedy = f"Take that cuDNN out of LD_LIBRARY_PATH if it is there, and {working_install(backend, [capability])}."
    return Check("build", "fail", detail, remedy)


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
