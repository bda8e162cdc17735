"""Gathers facts in child processes, and has them judged."""

import os
from collections.abc import Iterator
from dataclasses import replace

from tfmp.benchmarks.measuring import Measurement, Request, measure_fitting, measure_in_child
from tfmp.benchmarks.workload import Workload
from tfmp.checks.judge_environment import judge_environment
from tfmp.checks.judge_probes import judge_placement, judge_tf32
from tfmp.checks.judge_step import (
    judge_dtypes,
    judge_eligible,
    judge_memory,
    judge_observed,
    judge_step_placement,
)
from tfmp.checks.kernel_comparison import verified_kernels
from tfmp.checks.probes import PROBES_MEMORY, Probes, run_probes
from tfmp.checks.verdict import Check
from tfmp.engines import Runtime
from tfmp.errors import OutOfMemoryError
from tfmp.hardware.cards import Survey
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.processes.side_by_side import SideBySide
from tfmp.training.step.kernel_choice import choose_kernels

BOTH_16_BIT = ("fp16", "bf16")


def quick_checks(runtime: Runtime, processes: SideBySide) -> list[Check]:
    """What `train` runs first: only what its precision relies on."""
    precisions = [{"fp8": "bf16"}.get(runtime.precision, runtime.precision)]
    precisions = [precision for precision in precisions if precision in BOTH_16_BIT]
    probes = processes.run("the GPU check", PROBES_MEMORY, run_probes, runtime, precisions, False)
    return list(judge_machine(runtime, processes.survey, probes, precisions, runtime.precision == "tf32"))


def machine_checks(runtime: Runtime, processes: SideBySide, has_config: bool) -> list[Check]:
    """With no config there is no run to say what matters, so all that the card has must work."""
    probes = processes.run("the check", PROBES_MEMORY, run_probes, runtime, BOTH_16_BIT, not has_config)
    needs_tf32 = runtime.precision == "tf32" or (not has_config and probes.tf32_on is not None)
    checks = list(judge_machine(runtime, processes.survey, probes, list(BOTH_16_BIT), needs_tf32))
    if probes.framework and not has_config:
        capability = probes.framework.gpus[-1].capability if probes.framework.gpus else None
        has_tensor_cores = bool(capability and accelerated_precisions(capability))
        checks.append(judge_observed(probes.profile, capability, has_tensor_cores, probes.tensor_activity))
    return checks


def judge_machine(
    runtime: Runtime, survey: Survey, probes: Probes, precisions: list[str], needs_tf32: bool
) -> Iterator[Check]:
    yield from judge_environment(runtime, survey, probes, os.environ, needs_tf32)
    if probes.framework:
        yield from judge_placement(runtime, probes, precisions)
        yield judge_tf32(runtime, probes, needs_tf32)


def step_checks(workload: Workload, processes: SideBySide) -> list[Check]:
    workload = replace(workload, kernels=verified_kernels(workload.config, workload.runtime, processes))
    request = Request(
        steps=2, windows=1, window_seconds=1.0 if workload.runtime.device == "gpu" else 0, look_inside=True
    )
    try:
        if workload.config.train.batch_tokens == "auto":
            measured = measure_fitting(workload, request, processes)
        else:
            measured = measure_in_child(workload, request, processes)
    except OutOfMemoryError as error:
        return [
            Check(
                "memory",
                "fail",
                f"the step does not fit at {workload.shape.batch_tokens:,} tokens",
                str(error),
            )
        ]
    limit = processes.memory_limit(measured.memory_limit)
    return [_judge_kernels(workload, processes), *judge_measured_step(measured, workload, limit)]


def _judge_kernels(workload: Workload, processes: SideBySide) -> Check:
    if workload.kernels == choose_kernels(workload.config, workload.runtime, processes.survey):
        return Check("kernels", "pass", str(workload.kernels))
    remedy = "Training is right, but slower. Upgrade the framework and the driver; if that fails, try another card."
    return Check("kernels", "warn", str(workload.kernels), remedy)


def judge_measured_step(measured: Measurement, workload: Workload, memory_limit: int | None) -> Iterator[Check]:
    assert measured.inspection is not None
    runtime, gpus = workload.runtime, measured.framework.gpus
    capability = gpus[0].capability if gpus else None
    accelerated = accelerated_precisions(capability) if capability else []
    tf32 = measured.tf32 and "tf32" in accelerated
    yield judge_step_placement(measured.inspection, [f"{runtime.device.upper()}:{n}" for n in range(runtime.replicas)])
    yield judge_dtypes(measured.inspection, measured.precision, tf32)
    yield judge_eligible(measured.inspection, tf32, capability, workload.config)
    activity = measured.gpus[0].tensor_activity if measured.gpus else None
    yield judge_observed(measured.profile, capability, measured.precision in accelerated, activity)
    yield judge_memory(measured.peak_memory, memory_limit, measured.shape.batch_tokens)
