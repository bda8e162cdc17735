"""Times each precision and GPU count in its own process, on the same batches."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfmp.diagnostics.benchmarks.autotune import Tuning
from tfmp.diagnostics.benchmarks.measuring import Measurement, Request, measure_fitting
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.diagnostics.checks.check_step import eligible_share
from tfmp.diagnostics.checks.kernel_classes import tensor_core_share, time_shares
from tfmp.diagnostics.checks.kernel_comparison import verified_kernels
from tfmp.errors import InputError
from tfmp.hardware.peaks import total_peak_flops
from tfmp.logs import log
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide

_FEWEST_STEPS, _WINDOW_SECONDS = 10, 2.0
_TUNING_ORDER = ("bf16", "fp16", "fp8", "tf32", "fp32")


@dataclass(frozen=True)
class Result:
    precision: str
    num_gpus: int
    tf32: bool
    policy: str
    kernels: str
    batch_tokens: int
    global_batch_tokens: int
    window_steps: int
    steps_per_s: float
    tokens_per_s: float
    spread: float  # of the windows: slowest less fastest, over the median
    speedup_vs_fp32: float | None  # against fp32 on as many GPUs
    mfu: float | None
    tensor_activity: float | None
    peak_memory: int | None
    compile_seconds: float
    loss: float | None
    loss_vs_fp32: float | None
    scaling_efficiency: float | None
    all_reduce_share: float | None
    card_was_free: bool
    gpu_busy: float | None = None
    # Of a user's own model, for which the counts of tokens above are of examples.
    examples_per_s: float | None = None
    eligible_share: float | None = None  # of the FLOPs, by their dtype and sizes
    tensor_core_share: float | None = None  # of the time in matmuls and convolutions, as the profiler saw it
    unknown_share: float | None = None  # of the GPU's time


def arms_of(
    workload: Workload, precisions: Sequence[str], processes: SideBySide, are_asked_for: bool
) -> list[Workload]:
    """The workload in each precision, with its kernels. fp8 that cannot run is left out, unless it was asked for."""
    arms = [workload.with_precision(precision) for precision in precisions]
    choices = [
        in_background(functools.partial(verified_kernels, arm.config, arm.runtime, arm.vocabulary, processes))
        for arm in arms
    ]
    ready = []
    for arm, choice in zip(arms, choices, strict=True):
        try:
            ready.append(replace(arm, kernels=choice.result()))
        except InputError as error:
            if are_asked_for or arm.runtime.precision != "fp8":
                raise
            log.info(f"Leaving out fp8: {error}")
    return ready


def tuned_alike(arms: Sequence[Workload], processes: SideBySide) -> list[Workload]:
    """With `batch_tokens: auto`, all take the batch of the precision that --mixed_precision would pick."""
    by_precision = {arm.runtime.precision: arm for arm in arms}
    leader = next(by_precision[name] for name in _TUNING_ORDER if name in by_precision)
    shape = Tuning(leader, processes).result().shape
    return [replace(arm, shape=shape) for arm in arms]


def run_benchmark(
    arms: Sequence[Workload], scaling: bool, steps: int | None, repeats: int, processes: SideBySide
) -> list[Result]:
    """With `scaling`, each GPU keeps its batch, so the global batch grows with their number."""
    most = arms[0].runtime.replicas
    counts = sorted({2**power for power in range(most.bit_length())} | {most}) if scaling else [most]
    sized = [
        replace(arm, runtime=replace(arm.runtime, replicas=count), shape=replace(arm.shape, replicas=count))
        for count in counts
        for arm in arms
    ]

    def measured(arm: Workload, request: Request) -> Measurement:
        measurement = measure_fitting(arm, request, processes)
        log.info(f"Timed {arm.runtime.precision} on {arm.runtime.replicas} {arm.runtime.device.upper()}(s)")
        return measurement

    # Every arm gets the same batches, so without a number of steps the first arm finds one.
    first = [] if steps else [measured(sized.pop(0), first_request(repeats))]
    request = Request(steps or first[0].window_steps, repeats)
    others = [in_background(functools.partial(measured, arm, request)) for arm in sized]
    return compare([*first, *(other.result() for other in others)])


def first_request(repeats: int, look_inside: bool = False) -> Request:
    """For the arm that finds the number of steps in a window."""
    return Request(_FEWEST_STEPS, repeats, _WINDOW_SECONDS, look_inside)


def compare(measurements: Sequence[Measurement], counts_examples: bool = False) -> list[Result]:
    by_arm = {(each.precision, each.shape.replicas): each for each in measurements}
    return [
        _result(each, by_arm.get(("fp32", count)), by_arm.get((precision, 1)), counts_examples)
        for (precision, count), each in by_arm.items()
    ]


def _result(
    measured: Measurement, fp32: Measurement | None, single: Measurement | None, counts_examples: bool
) -> Result:
    inspection, capability = measured.inspection, measured.capability
    shares = (
        time_shares(measured.profile, capability)
        if measured.profile and measured.profile.kernels and capability
        else None
    )
    seconds, count = measured.median_seconds, measured.shape.replicas
    peak = total_peak_flops([gpu.name for gpu in measured.framework.gpus], measured.precision)
    loss = measured.loss if math.isfinite(measured.loss) else None
    return Result(
        precision=measured.precision,
        num_gpus=count,
        tf32=measured.tf32,
        policy=measured.policy,
        kernels=measured.kernels,
        batch_tokens=measured.shape.batch_tokens,
        global_batch_tokens=measured.shape.total_tokens,
        window_steps=measured.window_steps,
        steps_per_s=1 / seconds,
        tokens_per_s=measured.tokens_per_s,
        spread=(max(measured.step_seconds) - min(measured.step_seconds)) / seconds,
        speedup_vs_fp32=measured.tokens_per_s / fp32.tokens_per_s if fp32 else None,
        mfu=measured.flops_a_step / seconds / peak if peak else None,
        tensor_activity=measured.gpus[0].tensor_activity if measured.gpus else None,
        peak_memory=measured.peak_memory,
        compile_seconds=measured.compile_seconds,
        loss=loss,
        loss_vs_fp32=loss - fp32.loss if fp32 and loss is not None and math.isfinite(fp32.loss) else None,
        scaling_efficiency=measured.tokens_per_s / (count * single.tokens_per_s) if single else None,
        all_reduce_share=measured.all_reduce_seconds / seconds if measured.all_reduce_seconds else None,
        card_was_free=measured.was_alone,
        gpu_busy=measured.gpus[0].utilization if measured.gpus else None,
        examples_per_s=measured.tokens_per_s if counts_examples else None,
        eligible_share=eligible_share(inspection, measured.uses_tf32, capability) if inspection else None,
        tensor_core_share=tensor_core_share(shares) if shares else None,
        unknown_share=shares["unknown"] if shares else None,
    )
