"""Verdicts on a real step: where its matmuls run, which could use tensor cores, and which did."""

from collections import Counter
from collections.abc import Iterator

from tfmp.checks.kernel_classes import classify, time_shares
from tfmp.checks.profile import Profile
from tfmp.checks.verdict import Check
from tfmp.config import Config
from tfmp.engines.facts import Inspection, Matmul
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import format_gib

MEMORY_MARGIN = 0.9  # the share of memory that a step may use, leaving room to evaluate and save

_PRECISIONS = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
}
_ALIGNMENT = {"fp16": 8, "bf16": 8, "tf32": 4, "fp8": 16}
_NEARLY_ALL = 0.9
_NEARLY_NONE = 0.01
_MOSTLY_IDLE = 0.5
_TOP_KERNELS = 5


def judge_step_placement(inspection: Inspection, devices: list[str]) -> Check:
    name = "step placement"
    if strays := [placement for placement in inspection.placements if placement.device not in devices]:
        detail = "; ".join(f"{stray.dtype} {stray.op} runs on {stray.device}" for stray in strays)
        remedy = (
            "Remove the device scope around it (tf.device, or JAX's compute_on or device_put to the CPU). "
            "If there is none, the framework lacks a GPU kernel for that dtype: upgrade it."
        )
        return Check(name, "fail", f"{detail}, not on {' or '.join(devices)}", remedy)
    if not inspection.placements:
        return Check(
            name,
            "fail",
            "no floating-point matmul was found",
            "Pass the function that does the model's work.",
        )
    if unused := sorted(set(devices) - {placement.device for placement in inspection.placements}):
        return Check(name, "fail", f"no matmul runs on {', '.join(unused)}", "Lower --num_gpus, or use --backend jax.")
    if inspection.host_callbacks:
        detail = f"{inspection.host_callbacks} call(s) into Python run on the CPU, and cannot be looked into"
        return Check(name, "warn", detail, "Write that part in keras.ops, so that it runs on the device.")
    return Check(name, "pass", f"every floating-point matmul runs on {' and '.join(devices)}")


def _precision_of(matmul: Matmul, tf32: bool) -> str:
    precision = _PRECISIONS.get(matmul.dtype, matmul.dtype)
    return "tf32" if precision == "fp32" and tf32 else precision


def judge_dtypes(inspection: Inspection, expected: str | None, tf32: bool) -> Check:
    flops: Counter[str] = Counter()
    for matmul in inspection.matmuls:
        flops[_precision_of(matmul, tf32)] += matmul.flops
    if not flops.total():
        return Check("matmul dtypes", "skipped", "no matmul has a static shape")
    shares = ", ".join(f"{share / flops.total():.1%} {precision}" for precision, share in flops.most_common())
    detail = f"{shares} of {flops.total() / 1e9:,.2f} GFLOP"
    wide = flops["fp32"] + flops["tf32"]
    is_mixed = expected in ("fp16", "bf16", "fp8") or (expected is None and wide < flops.total())
    if is_mixed and wide > (1 - _NEARLY_ALL) * flops.total():
        remedy = "One fp32 operand makes a whole matmul fp32. Cast both to the layer's compute_dtype."
        return Check("matmul dtypes", "warn", detail, remedy)
    return Check("matmul dtypes", "pass", detail)


def judge_eligible(
    inspection: Inspection, tf32: bool, capability: tuple[int, int] | None, config: Config | None
) -> Check:
    """With no capability, judges for a card that accelerates everything."""
    name = "tensor cores eligible"
    accelerated = accelerated_precisions(capability) if capability else list(_ALIGNMENT)
    candidates = [(m, _ALIGNMENT[p]) for m in inspection.matmuls if (p := _precision_of(m, tf32)) in accelerated]
    if not candidates:
        return Check(name, "skipped", "no matmul is in a precision that tensor cores take on this card")
    aligned = sum(m.flops for m, unit in candidates if not (m.m % unit or m.n % unit or m.k % unit))
    detail = f"{aligned / sum(m.flops for m in inspection.matmuls):.1%} of matmul FLOPs have the dtype and alignment"
    odd = sorted({size for m, unit in candidates for size in (m.m, m.n, m.k) if size % unit})
    if not odd:
        return Check(name, "pass", detail)
    unit = min(unit for _, unit in candidates)
    changes = list(_alignment_changes(config, unit)) if config else []
    remedy = f"Set {'; '.join(changes)}." if changes else f"Make those sizes multiples of {unit}."
    return Check(name, "warn", f"{detail}; not multiples of {unit}: {', '.join(map(str, odd))}", remedy)


def _alignment_changes(config: Config, unit: int) -> Iterator[str]:
    model = config.model
    sizes = (
        (
            "model.hidden_size",
            model.hidden_size,
            unit * model.heads,
            f" ({unit} for each of {model.heads} heads)",
        ),
        ("model.ffn_size", model.ffn_size, unit, ""),
        ("data.max_length", config.data.max_length, unit, ""),
    )
    for key, size, multiple, why in sizes:
        if size % multiple:
            yield f"`{key}` ({size}) to a multiple of {multiple}{why}, such as {-(-size // multiple) * multiple}"


def judge_observed(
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
    used = shares["tensor cores"] / matmul_time if matmul_time else 0.0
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
        remedy = "This is not true fp32, or the card is shared. Run `unset NVIDIA_TF32_OVERRIDE`."
        return Check(name, "fail" if used > _NEARLY_NONE else "warn", detail, remedy)
    if expects_use and (used < _NEARLY_ALL or shares["unknown"] > matmul_time):
        remedy = (
            "See the rows on variables and eligibility. Nsight Compute settles unknown kernels (docs/gpu-questions.md)."
        )
        return Check(name, "warn", detail, remedy)
    if shares["idle"] > _MOSTLY_IDLE:
        return Check(name, "warn", detail, "The GPU mostly waits for the host to launch kernels. Raise the batch size.")
    return Check(name, "pass", detail)


def judge_memory(peak: int | None, limit: int | None, batch_tokens: int) -> Check:
    if peak is None:
        return Check("memory", "skipped", "not measured on a CPU")
    detail = f"peak {format_gib(peak)}" + (f" of {format_gib(limit)}" if limit else "") + f" at {batch_tokens:,} tokens"
    if limit and peak > MEMORY_MARGIN * limit:
        return Check("memory", "warn", detail, "Little is left. Lower `train.batch_tokens`, or set it to auto.")
    return Check("memory", "pass", detail)
