"""Says what kind of work a GPU kernel does. What cannot be told is "unknown", never a guess."""

import re

from tfmp.diagnostics.checks.profile import Kernel, Profile
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.precisions import precision_of

CLASSES = ("tensor cores", "other matmuls", "memory-bound", "communication", "idle", "unknown")

# In order. Names mislead: `sm80_xmma_gemm_f32f32_..._ffma` has "xmma" in it and uses no tensor core.
_KNOWN_NAMES = (
    ("communication", r"nccl|MemcpyP2P|MemcpyPtoP"),
    # These two are tfmp's fused kernels.
    ("tensor cores", r"^((long_)?attention_(forward|backward)|relu_matmul|merge_adapter|adapter_products)$"),
    (
        "memory-bound",
        r"^((add_norm|relu|rotary|smooth)_(forward|backward)|loss_and_gradient|quantize_both_ways|transpose_fp8)$",
    ),
    ("tensor cores", r"MmaTensorOp|_hmma_"),  # in cuDNN's convolutions
    ("memory-bound", r"nhwcToNchw|nchwToNhwc|AddPadding|init_device_workspace|scalePackedTensor|^void tensorflow::"),
    ("memory-bound", r"_elementWise_|elemWiseRNNcell|RNN(In|Out)putRearrangement"),
    # cuDNN's direct convolutions, and the transforms of those by FFT and Winograd.
    (
        "other matmuls",
        r"(wgrad_alg\d|dgrad|convolve_common)_engine|wgrad2d_|fft[123]d_|flip_filter|region_transform|winograd_nonfused",
    ),
    ("memory-bound", r"^[Mm]em(cpy|set)|splitKreduce|epilogue::|Eigen|cub::|topk|_GPU_DT_|functor::"),
    ("other matmuls", r"ffma|simt|[sdh]gemm(_|Ex|NN|NT|TN)|gemv|gemmSN|gemmk1|dot_kernel"),
    (
        "tensor cores",
        r"[sh](884|1688|16816|16832)|tensorop|wmma|gmma|tensor\d+x\d+x\d+|tf32|warpgroupsize|^nvjet_",
    ),
)


def classify(kernel: Kernel, capability: tuple[int, int]) -> str:
    if kernel.hlo_dot == "none":
        return "communication" if re.match(r"all_(reduce|gather)", kernel.name) else "memory-bound"
    if kernel.hlo_dot:
        precision = precision_of(kernel.hlo_dot)
        return "tensor cores" if precision in accelerated_precisions(capability) else "other matmuls"
    return next((kind for kind, pattern in _KNOWN_NAMES if re.search(pattern, kernel.name)), "unknown")


def time_shares(profile: Profile, capability: tuple[int, int]) -> dict[str, float]:
    seconds = dict.fromkeys(CLASSES, 0.0) | {"idle": profile.idle_seconds}
    for kernel in profile.kernels:
        seconds[classify(kernel, capability)] += kernel.seconds
    return {kind: value / sum(seconds.values()) for kind, value in seconds.items()}


def tensor_core_share(shares: dict[str, float]) -> float:
    """Of the time in matmuls and convolutions."""
    matmul_time = shares["tensor cores"] + shares["other matmuls"]
    return shares["tensor cores"] / matmul_time if matmul_time else 0.0
