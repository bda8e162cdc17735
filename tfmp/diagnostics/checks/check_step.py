"""Verdicts on a real step: where its matmuls run, which could use tensor cores, and which did."""

from collections import Counter
from collections.abc import Iterator

from tfmp.config import Config
from tfmp.diagnostics.checks.kernel_classes import classify, tensor_core_share, time_shares
from tfmp.diagnostics.checks.profile import Profile
from tfmp.diagnostics.checks.verdict import Check
from tfmp.engines.facts import Inspection, Matmul
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import format_gib
from tfmp.precisions import PRECISIONS, precision_of

MEMORY_MARGIN = 0.9  # the share of memory that a step may use, leaving room to evaluate and save

_NEARLY_ALL = 0.9
_NEARLY_NONE = 0.01
_MOSTLY_IDLE = 0.5
_TOP_KERNELS = 5


def check_step_placement(inspection: Inspection, devices: list[str]) -> Check:
    name = "step placement"
    if strays := [placement for placement in inspection.placements if placement.device not in devices]:
        detail = "; ".join(
            f"{stray.dtype} {stray.op}{_of_layer(inspection, stray.layer)} runs on {stray.device}" for stray in strays
        )
        remedy = (
            "Remove the device scope around it (tf.device, or JAX's compute_on or device_put to the CPU). "
            "If there is none, the framework lacks a GPU kernel for that dtype: upgrade it."
        )
        return Check(name, "fail", f"{detail}, not on {' or '.join(devices)}", remedy)
    if not inspection.placements:
        return Check(
            name,
            "fail",
            "no floating-point matmul or convolution was found",
            "Pass the function that does the model's work.",
        )
    if unused := sorted(set(devices) - {placement.device for placement in inspection.placements}):
        return Check(name, "fail", f"no matmul runs on {', '.join(unused)}", "Lower --num_gpus, or use --backend jax.")
    if inspection.host_callbacks:
        detail = f"{inspection.host_callbacks} call(s) into Python run on the CPU, and cannot be looked into"
        return Check(name, "warn", detail, "Write that part in keras.ops, so that it runs on the device.")
    return Check(name, "pass", f"every floating-point matmul runs on {' and '.join(devices)}")


def _of_layer(inspection: Inspection, layer: int | None) -> str:
    return "" if layer is None else f" of {inspection.name_of(layer)}"


def check_dtypes(inspection: Inspection, expected: str | None, tf32: bool) -> Check:
    name = "matmul dtypes"
    flops: Counter[str] = Counter()
    for matmul in inspection.matmuls:
        flops[precision_of(matmul.dtype, tf32)] += matmul.flops
    shares = ", ".join(f"{share / flops.total():.1%} {precision}" for precision, share in (+flops).most_common())
    lines = [f"{shares} of {flops.total() / 1e9:,.2f} GFLOP" if shares else "no matmul could be counted"]
    lines += [f"unknown: {each.op}{_of_layer(inspection, each.layer)}, as {each.reason}" for each in inspection.unknown]
    detail = "\n".join(lines)
    wide = flops["fp32"] + flops["tf32"] + flops["float64"]
    is_mixed = PRECISIONS[expected].is_mixed if expected else wide < flops.total()
    if is_mixed and wide > (1 - _NEARLY_ALL) * flops.total():
        remedy = "One fp32 operand makes a whole matmul fp32. Cast both to the layer's compute_dtype."
        return Check(name, "warn", detail, remedy)
    if not is_mixed and wide < flops.total():
        return Check(name, "warn", detail, f"So this is not {expected}. Remove the 16-bit dtypes that the model sets.")
    if inspection.unknown:
        remedy = "The shares leave that work out. Give it static shapes and lengths, or see the observed kernels."
        return Check(name, "warn", detail, remedy)
    return Check(name, "pass" if shares else "skipped", detail)


def alignment_for(matmul: Matmul, tf32: bool, capability: tuple[int, int] | None) -> int | None:
    """None where tensor cores do not take its precision. With no capability, for a GPU that accelerates all."""
    precision = precision_of(matmul.dtype, tf32)
    is_accelerated = precision in (accelerated_precisions(capability) if capability else PRECISIONS)
    return PRECISIONS[precision].alignment if is_accelerated else None


def eligible_share(inspection: Inspection, tf32: bool, capability: tuple[int, int] | None) -> float | None:
    eligible = sum(
        matmul.flops
        for matmul in inspection.matmuls
        if (unit := alignment_for(matmul, tf32, capability))
        and not (matmul.is_depthwise or matmul.misaligned_sizes(unit))
    )
    total = sum(matmul.flops for matmul in inspection.matmuls)
    return eligible / total if total else None


def check_eligible(
    inspection: Inspection, tf32: bool, capability: tuple[int, int] | None, config: Config | None
) -> Check:
    name = "tensor cores eligible"
    candidates = [(matmul, unit) for matmul in inspection.matmuls if (unit := alignment_for(matmul, tf32, capability))]
    if not candidates:
        return Check(name, "skipped", "no matmul is in a precision that tensor cores take on this GPU")
    detail = f"{eligible_share(inspection, tf32, capability) or 0:.1%} of matmul FLOPs have the dtype and alignment"
    odd = sorted({size for matmul, unit in candidates for size in matmul.misaligned_sizes(unit)})
    if not odd and inspection.unknown:
        remedy = "See the row on matmul dtypes for what could not be counted."
        return Check(name, "warn", f"{detail}, of those that could be counted", remedy)
    if not odd:
        return Check(name, "pass", detail)
    unit = max(unit for matmul, unit in candidates if matmul.misaligned_sizes(unit))
    changes = list(_alignment_changes(config, unit)) if config else []
    remedy = f"Set {'; '.join(changes)}." if changes else f"Make those sizes multiples of {unit}."
    return Check(name, "warn", f"{detail}; not multiples of {unit}: {', '.join(map(str, odd))}", remedy)


def _alignment_changes(config: Config, unit: int) -> Iterator[str]:
    model = config.model
    sizes = (
        ("model.hidden_size", model.hidden_size, unit, "")
        if model.head_size
        else ("model.hidden_size", model.hidden_size, unit * model.heads, f" ({unit} for each of {model.heads} heads)"),
        ("model.head_size", model.head_size or unit, unit, ""),
        ("model.ffn_size", model.feed_forward.size if model.feed_forward else unit, unit, ""),
        ("data.max_length", config.data.max_length, unit, ""),
    )
    for key, size, multiple, why in sizes:
        if size % multiple:
            yield f"`{key}` ({size}) to a multiple of {multiple}{why}, such as {-(-size // multiple) * multiple}"


def check_observed(
    profile: Profile | None, capability: tuple[int, int] | None, expects_use: bool, activity: float | None
) -> Check:
    name = "tensor cores observed"
    if profile is None or capability is None:
        return Check(name, "skipped", "nothing ran on a GPU")
    counter = "" if activity is None else f"; NVML tensor activity {activity:.1%}"
    if not profile.kernels:
        remedy = "Let the framework find CUPTI (libcupti.so), and close any other profiler."
        return Check(name, "warn", f"the profiler saw no GPU kernel{counter}", remedy)
    shares = time_shares(profile, capability)
    matmul_time = shares["tensor cores"] + shares["other matmuls"]
    used = tensor_core_share(shares)
    total = sum(kernel.seconds for kernel in profile.kernels) + profile.idle_seconds
    detail = "\n".join(
        [
            f"{used:.1%} of matmul time{counter}",
            "GPU time: " + ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items()),
            *(
                f"{kernel.seconds / total:6.1%} {classify(kernel, capability)}: {kernel.name[:80]}"
                for kernel in profile.kernels[:_TOP_KERNELS]
            ),
        ]
    )
    if not expects_use and (used > _NEARLY_NONE or (activity or 0) > _NEARLY_NONE):
        remedy = "This is not true fp32, or the GPU is shared. Run `unset NVIDIA_TF32_OVERRIDE`."
        return Check(name, "fail" if used > _NEARLY_NONE else "warn", detail, remedy)
    if expects_use and (used < _NEARLY_ALL or shares["unknown"] > matmul_time):
        remedy = (
            "See the rows on variables and eligibility. Nsight Compute settles unknown kernels (docs/gpu-questions.md)."
        )
        return Check(name, "warn", detail, remedy)
    if shares["idle"] > _MOSTLY_IDLE:
        return Check(name, "warn", detail, "The GPU mostly waits for the host to launch kernels. Raise the batch size.")
    return Check(name, "pass", detail)


def check_memory(peak: int | None, limit: int | None, batch_tokens: int | None) -> Check:
    if peak is None:
        return Check("memory", "skipped", "not measured on a CPU")
    detail = f"peak {format_gib(peak)}" + (f" of {format_gib(limit)}" if limit else "")
    detail += f" at {batch_tokens:,} tokens" if batch_tokens else ""
    if limit and peak > MEMORY_MARGIN * limit:
        remedy = "Lower `train.batch_tokens`, or set it to auto" if batch_tokens else "Take a smaller batch"
        return Check("memory", "warn", detail, f"Little is left. {remedy}.")
    return Check("memory", "pass", detail)
