"""Checking a machine, and a training step on it: gathers facts in child processes, and has them judged."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tfmp.config import Config
from tfmp.diagnostics.benchmarks.fitting import check_fit
from tfmp.diagnostics.benchmarks.measuring import Measurement, Request, measure_fitting, measure_in_child
from tfmp.diagnostics.benchmarks.own_model import OwnModelRuns
from tfmp.diagnostics.benchmarks.workload import Workload, workload_without_downloads
from tfmp.diagnostics.benchmarks.workload_ranges import ranges_of_workload
from tfmp.diagnostics.checks.check_environment import check_environment
from tfmp.diagnostics.checks.check_layers import check_layers
from tfmp.diagnostics.checks.check_libraries import check_cudnn, check_driver
from tfmp.diagnostics.checks.check_probes import check_placement, check_tf32
from tfmp.diagnostics.checks.check_ranges import RANGE_CHECK, check_ranges
from tfmp.diagnostics.checks.check_step import (
    check_dtypes,
    check_eligible,
    check_memory,
    check_observed,
    check_step_placement,
)
from tfmp.diagnostics.checks.kernel_comparison import verified_kernels
from tfmp.diagnostics.checks.probes import PROBES_MEMORY, Probes, run_probes
from tfmp.diagnostics.checks.verdict import Check, CheckReport
from tfmp.engines import Runtime, choosing
from tfmp.engines.remedies import OLDEST_IN_NEW_BUILDS
from tfmp.errors import CrashError, DivergedError, HardwareError, OutOfMemoryError
from tfmp.frameworks import release
from tfmp.hardware import driver, nvml
from tfmp.hardware.cudnn import installed_cudnn
from tfmp.hardware.nvml import GpuQuery
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import log
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.keras_model.user_code import UserCode
from tfmp.training.kernel_choice import choose_kernels

BOTH_16_BIT = ("fp16", "bf16")


def check_config(config: Config, mixed_precision: bool, has_config: bool) -> CheckReport:
    """With no config of the user's, only the machine is checked."""

    def check_step(runtime: Runtime, processes: SideBySide) -> CheckReport:
        workload, text = workload_without_downloads(config, runtime)
        kernels = choose_kernels(config, runtime, processes.gpu_query)
        fit = check_fit(replace(workload, kernels=kernels), processes.largest_pool)
        if fit.status == "fail":
            return CheckReport([fit])
        log.info(f"Compiling the {runtime.precision} training step, to run it on {text}")
        ranges = in_background(lambda: _range_checks(workload, processes))
        return CheckReport([fit, *step_checks(workload, processes)]) + ranges.result()

    def choose(config: Config, gpu_query: GpuQuery) -> Runtime:
        return choosing.choose_runtime(config, mixed_precision, gpu_query)[0]

    return _after_the_machine(config, choose, check_step if has_config else None)


def check_model(function: UserCode, config: Config, mixed_precision: bool) -> CheckReport:
    def check_step(runtime: Runtime, processes: SideBySide) -> CheckReport:
        log.info(f"Compiling the {runtime.precision} training step of {function}")
        with OwnModelRuns(function, runtime, processes) as runs:
            for precision in _compared_precisions(runtime):
                if precision == runtime.precision:
                    measured = runs.run(precision, _request(runtime))
                elif precision == "fp32":
                    runs.run(precision, None)
                else:
                    runs.try_ranges(precision)
        assert measured is not None and measured.inspection is not None
        device = f"{runtime.device.upper()}:0"
        return (
            CheckReport(
                list(check_measured_step(measured, runtime, None, processes.memory_limit(measured.memory_limit)))
            )
            + check_layers(measured.inspection, runtime.precision, measured.uses_tf32, measured.capability, device)
            + check_ranges(runs.ranges, runtime.precision)
        )

    def choose(config: Config, gpu_query: GpuQuery) -> Runtime:
        return choosing.choose_own_model_runtime(config, mixed_precision, gpu_query)

    return _after_the_machine(config, choose, check_step)


def _after_the_machine(
    config: Config,
    choose: Callable[[Config, GpuQuery], Runtime],
    check_step: Callable[[Runtime, SideBySide], CheckReport] | None,
) -> CheckReport:
    gpu_query = nvml.query_gpus()
    try:
        runtime = choose(config.model_copy(update={"device": "gpu"}) if config.device == "auto" else config, gpu_query)
    except HardwareError as error:
        detail, _, remedy = str(error).removeprefix("--device gpu").strip().rpartition(". ")
        return CheckReport([Check("gpu", "fail", detail, remedy)])
    with SideBySide(runtime, gpu_query) as processes:
        report = CheckReport(machine_checks(runtime, processes, check_step is not None))
        if check_step is None or {"gpu", "build"} & {check.name for check in report.checks if check.status == "fail"}:
            return report
        return report + check_step(runtime, processes)


def _compared_precisions(runtime: Runtime) -> list[str]:
    return list(dict.fromkeys(["fp32", "fp16", {"fp8": "bf16"}.get(runtime.precision, runtime.precision)]))


def _request(runtime: Runtime) -> Request:
    return Request(steps=2, windows=1, window_seconds=1.0 if runtime.device == "gpu" else 0, look_inside=True)


def _range_checks(workload: Workload, processes: SideBySide) -> CheckReport:
    precisions = [name for name in _compared_precisions(workload.runtime) if name != "tf32"]
    try:
        return check_ranges(ranges_of_workload(workload, precisions, processes), workload.runtime.precision)
    except OutOfMemoryError:
        return CheckReport([Check(RANGE_CHECK, "skipped", "the model does not fit in fp32, to be compared with")])


def require_fp16_range(workload: Workload, processes: SideBySide) -> None:
    """For weights that were trained in a wider format, as T5's were, and may not fit this one at any loss scale."""
    log.info("Checking that the base model's values fit fp16 (--nocheck skips this)")
    try:
        ranges = ranges_of_workload(workload, ["fp32", "fp16"], processes)
    except OutOfMemoryError:
        log.warning("The model does not fit in fp32, so whether its values fit fp16 was not checked.")
        return
    verdict = next((check for check in check_ranges(ranges, "fp16").checks if check.name == RANGE_CHECK), None)
    if verdict and verdict.status == "fail":
        origin = workload.config.train.init_from or workload.config.model_dir
        raise DivergedError(
            f"{origin} cannot be trained in fp16: {verdict.detail}. "
            "Use --precision bf16, or fp32 on a GPU without it. --nocheck tries fp16 all the same."
        )
    if verdict and verdict.status == "warn":
        log.warning(f"{RANGE_CHECK}: {verdict.detail.splitlines()[0]}. {verdict.remedy}")


def quick_checks(runtime: Runtime, processes: SideBySide) -> list[Check]:
    """What `train` runs first: only what its precision relies on."""
    precisions = [{"fp8": "bf16"}.get(runtime.precision, runtime.precision)]
    precisions = [precision for precision in precisions if precision in BOTH_16_BIT]
    for alone in (False, True):  # to have the GPU alone, it would wait for the baseline to compile
        probes = _probe("the GPU check", runtime, processes, precisions, False, alone)
        checks = list(check_machine(runtime, processes.gpu_query, probes, precisions, runtime.precision == "tf32"))
        if not any(check.status == "warn" and check.name.startswith("placement") for check in checks):
            break
    return checks


def machine_checks(runtime: Runtime, processes: SideBySide, has_config: bool) -> list[Check]:
    """With no config there is no run to say what matters, so all that the GPU has must work."""
    if faults := library_faults(runtime, processes.gpu_query):
        return faults
    probes = _probe("the check", runtime, processes, BOTH_16_BIT, not has_config)
    needs_tf32 = runtime.precision == "tf32" or (not has_config and probes.tf32_on is not None)
    checks = list(check_machine(runtime, processes.gpu_query, probes, list(BOTH_16_BIT), needs_tf32))
    if probes.framework and not has_config:
        capability = probes.framework.gpus[-1].capability if probes.framework.gpus else None
        has_tensor_cores = bool(capability and accelerated_precisions(capability))
        checks.append(check_observed(probes.profile, capability, has_tensor_cores, probes.tensor_activity))
    return checks


def library_faults(runtime: Runtime, gpu_query: GpuQuery) -> list[Check]:
    """A driver or a cuDNN that cannot work with these GPUs. It is quick, and loads no framework."""
    capabilities = choosing.visible_capabilities(gpu_query)[: runtime.replicas] if runtime.device == "gpu" else []
    if not capabilities:
        return []
    # A container's compatibility package gives CUDA a newer driver than the one that NVML may report.
    reported = [release(gpu_query.driver_cuda) if gpu_query.driver_cuda else None, driver.cuda_driver_version()]
    verdicts = [check_driver(runtime.backend, capabilities, max(filter(None, reported), default=None))]
    if min(capabilities) < OLDEST_IN_NEW_BUILDS and (cudnn := installed_cudnn(runtime.backend)):
        verdicts.append(check_cudnn(runtime.backend, min(capabilities), cudnn))
    return [verdict for verdict in verdicts if verdict]


def _probe(
    name: str, runtime: Runtime, processes: SideBySide, precisions: Sequence[str], trace: bool, alone: bool = True
) -> Probes:
    try:
        return processes.run(name, PROBES_MEMORY, run_probes, runtime, precisions, trace, alone)
    except (CrashError, RuntimeError) as error:  # as a framework may, on a GPU that it has no code for
        if runtime.device == "cpu":
            raise
        lines = str(error).strip().splitlines()
        return Probes(failure=" ".join([lines[0], *lines[1:][-1:]])[:600])


def check_machine(
    runtime: Runtime, gpu_query: GpuQuery, probes: Probes, precisions: list[str], needs_tf32: bool
) -> Iterator[Check]:
    yield from check_environment(runtime, gpu_query, probes, os.environ, needs_tf32)
    if probes.framework:
        yield from check_placement(runtime, probes, precisions)
        yield check_tf32(runtime, probes, needs_tf32)


def step_checks(workload: Workload, processes: SideBySide) -> list[Check]:
    kernels = verified_kernels(workload.config, workload.runtime, workload.vocabulary, processes)
    workload = replace(workload, kernels=kernels)
    request = _request(workload.runtime)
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
    return [
        _check_kernels(workload, processes),
        *check_measured_step(measured, workload.runtime, workload.config, limit),
    ]


def _check_kernels(workload: Workload, processes: SideBySide) -> Check:
    if workload.kernels == choose_kernels(workload.config, workload.runtime, processes.gpu_query):
        return Check("kernels", "pass", str(workload.kernels))
    remedy = "Training is right, but slower. Upgrade the framework and the driver; if that fails, try another GPU."
    return Check("kernels", "warn", str(workload.kernels), remedy)


def check_measured_step(
    measured: Measurement, runtime: Runtime, config: Config | None, memory_limit: int | None
) -> Iterator[Check]:
    """There is no config for a user's own model."""
    assert measured.inspection is not None
    capability, tf32 = measured.capability, measured.uses_tf32
    accelerated = accelerated_precisions(capability) if capability else []
    yield check_step_placement(measured.inspection, [f"{runtime.device.upper()}:{n}" for n in range(runtime.replicas)])
    yield check_dtypes(measured.inspection, measured.precision, tf32)
    yield check_eligible(measured.inspection, tf32, capability, config)
    activity = measured.gpus[0].tensor_activity if measured.gpus else None
    yield check_observed(measured.profile, capability, measured.precision in accelerated, activity)
    yield check_memory(measured.peak_memory, memory_limit, measured.shape.batch_tokens if config else None)
