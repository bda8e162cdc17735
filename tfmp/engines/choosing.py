"""Decides device and precision from what was asked and what the machine has, before any framework loads."""

import os

from tfmp.config import Config
from tfmp.engines.opening import choose_backend
from tfmp.engines.runtime import Runtime
from tfmp.errors import HardwareError, InputError
from tfmp.hardware.nvml import GpuQuery, cuda_capabilities
from tfmp.hardware.peaks import accelerated_precisions, first_capability
from tfmp.logs import log
from tfmp.precisions import PRECISIONS

Capability = tuple[int, int]


def visible_capabilities(gpu_query: GpuQuery) -> list[Capability]:
    known = [gpu.capability for gpu in gpu_query.gpus if gpu.capability]
    return cuda_capabilities() if gpu_query.problem or len(known) < len(gpu_query.gpus) else known


def choose_runtime(config: Config, mixed: bool, gpu_query: GpuQuery, workers: int = 1) -> tuple[Runtime, str]:
    """The runtime, and why it has its precision if `mixed` chose that."""
    backend = choose_backend(config.backend)
    capabilities = [] if config.device == "cpu" else visible_capabilities(gpu_query)
    replicas = (len(capabilities) or 1) if config.num_gpus == "all" else config.num_gpus
    oldest = min(capabilities[:replicas], default=None)
    precision, reason = str(config.precision), ""
    if mixed and not PRECISIONS[precision].is_mixed:
        precision, reason = _mixed_precision_for(oldest)
    elif precision == "fp32" and config.tf32:
        precision = "tf32"
    if precision == "fp8" and config.device == "cpu":
        raise InputError("fp8 needs Triton kernels, which a CPU cannot run. Use a GPU, or --precision bf16.")

    if config.device != "cpu" and oldest is None:
        _refuse_cpu_unless_plain(config, precision, mixed, gpu_query)
    if oldest is not None:
        _refuse_what_gpus_lack(precision, oldest, len(capabilities), replicas)
    if workers > 1 and replicas > 1 and oldest is None and backend == "tensorflow":
        raise InputError("With --distributed, TensorFlow takes one CPU device a worker. Remove --num_gpus.")
    runtime = Runtime(
        backend=backend,
        device="cpu" if oldest is None else "gpu",
        replicas=replicas,
        precision=precision,
        tf32=precision != "fp32" and config.tf32 is not False,
        xla=backend == "jax" or (oldest is not None if config.xla is None else config.xla),
        xla_for_training=config.xla is None,  # on a CPU, XLA makes training faster and searching slower
    )
    return runtime, reason


def choose_inference_runtime(config: Config, mixed: bool, gpu_query: GpuQuery) -> Runtime:
    if config.precision == "fp8":
        log.warning("fp8 is for training only, so this runs in bf16, as evaluation in an fp8 run does.")
        config = config.model_copy(update={"precision": "bf16"})
    return choose_runtime(config, mixed, gpu_query)[0]


def choose_own_model_runtime(config: Config, mixed: bool, gpu_query: GpuQuery) -> Runtime:
    if config.precision == "fp8":
        raise InputError("fp8 needs tfmp's own kernels, so it cannot run your model. Choose fp16 or bf16.")
    is_several = config.num_gpus != "all" and config.num_gpus > 1
    if is_several or (runtime := choose_runtime(config, mixed, gpu_query)[0]).replicas > 1:
        raise InputError("Your own model is measured on one GPU. Leave out --num_gpus.")
    return runtime


def explain_no_gpu(gpu_query: GpuQuery) -> str:
    if gpu_query.installed and not gpu_query.problem:
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        return f"CUDA_VISIBLE_DEVICES={setting!r} hides all {gpu_query.installed} of this machine's GPUs"
    return gpu_query.problem or "NVML lists no GPU"


def _mixed_precision_for(capability: Capability | None) -> tuple[str, str]:
    if capability is None:
        return "bf16", "a CPU emulates either, and bf16 needs no loss scaling"
    version = f"compute capability {capability[0]}.{capability[1]}"
    if "bf16" in accelerated_precisions(capability):
        return "bf16", f"{version} accelerates it and it needs no loss scaling"
    return "fp16", f"{version} does not accelerate bf16"


def _refuse_cpu_unless_plain(config: Config, precision: str, mixed: bool, gpu_query: GpuQuery) -> None:
    wishes = {
        "--mixed_precision": mixed,
        f"Precision {precision}": precision != "fp32",
        "--device gpu": config.device == "gpu",
        f"--num_gpus {config.num_gpus}": config.num_gpus != 1,
    }
    for wish in (name for name, is_asked in wishes.items() if is_asked):
        raise HardwareError(
            f"{wish} needs a GPU, and there is none to use: {explain_no_gpu(gpu_query)}. "
            "Check that nvidia-smi lists one, or pass --device cpu to emulate it on the CPU, slowly."
        )


def _refuse_what_gpus_lack(precision: str, oldest: Capability, visible: int, wanted: int) -> None:
    if wanted > visible:
        raise HardwareError(
            f"--num_gpus is {wanted}, and {visible} GPU(s) are visible. Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    if precision not in ("fp32", "fp16", *accelerated_precisions(oldest)):
        raise HardwareError(
            f"{precision} needs compute capability {first_capability(precision)}, and this GPU has "
            f"{oldest[0]}.{oldest[1]}. Use --mixed_precision with no other precision set, which picks for the GPU."
        )
