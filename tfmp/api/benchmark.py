"""Timing each precision: of a config's model, or of a user's own."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfmp.config import Config
from tfmp.diagnostics.benchmarks.measuring import Measurement, Request
from tfmp.diagnostics.benchmarks.own_model import OwnModelRuns
from tfmp.diagnostics.benchmarks.precisions import arms_of, compare, first_request, run_benchmark, tuned_alike
from tfmp.diagnostics.benchmarks.recommending import recommend, recommend_for_own_model
from tfmp.diagnostics.benchmarks.table import Benchmark
from tfmp.diagnostics.benchmarks.workload import workload_without_downloads
from tfmp.diagnostics.checks.check_layers import check_layers
from tfmp.diagnostics.checks.check_ranges import check_ranges, first_overflow
from tfmp.diagnostics.checks.check_step import check_dtypes
from tfmp.diagnostics.checks.verdict import CheckReport
from tfmp.engines import Runtime
from tfmp.engines.choosing import choose_own_model_runtime, choose_runtime, visible_capabilities
from tfmp.errors import InputError
from tfmp.hardware.nvml import GpuQuery, query_gpus
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import log
from tfmp.precisions import PRECISIONS
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.keras_model.user_code import UserCode


@dataclass(frozen=True)
class BenchmarkOptions:
    precisions: tuple[str, ...] = ()  # none for all that the device has
    steps: int | None = None
    repeats: int = 3
    scaling: bool = False

    @classmethod
    def checked(
        cls, precisions: Sequence[str] | None, steps: int | None, repeats: int, scaling: bool = False
    ) -> "BenchmarkOptions":
        entries = [precisions] if isinstance(precisions, str) else precisions or ()
        names = tuple(dict.fromkeys(name.strip() for entry in entries for name in str(entry).split(",")))
        if unknown := [name for name in names if name not in PRECISIONS]:
            raise InputError(f"--precisions has {unknown[0]!r}. Choose among {', '.join(PRECISIONS)}.")
        if min(1 if steps is None else steps, repeats) < 1:
            raise InputError(f"`steps` is {steps} and `repeats` is {repeats}. Make both at least 1.")
        return cls(names, steps, repeats, scaling)


def benchmark_config(config: Config, options: BenchmarkOptions) -> Benchmark:
    gpu_query = query_gpus()
    if options.scaling and ("num_gpus" not in config.model_fields_set or config.num_gpus == "all"):
        config = config.model_copy(update={"num_gpus": len(_capabilities(config, gpu_query)) or 1})
    if options.scaling and config.num_gpus == 1:
        raise InputError("--scaling needs several GPUs. With none, try --device cpu --num_gpus 2.")
    precisions = options.precisions or _offered(config, gpu_query)
    for precision in precisions:  # refuses what the device lacks, before anything is timed
        runtime, _ = choose_runtime(_in(precision, config), False, gpu_query)
    workload, text = workload_without_downloads(config, runtime)
    with SideBySide(runtime, gpu_query) as processes:
        arms = tuned_alike(arms_of(workload, precisions, processes, bool(options.precisions)), processes)
        results = run_benchmark(arms, options.scaling, options.steps, options.repeats, processes)
    advice = recommend(results, config.optimizer.learning_rate)
    device = _device_name(runtime, gpu_query)
    return Benchmark(runtime.backend, device, text, options.repeats, results, advice, shows_scaling=options.scaling)


def benchmark_model(function: UserCode, config: Config, options: BenchmarkOptions) -> Benchmark:
    if options.scaling:
        raise InputError("--scaling is for tfmp's own models. Leave it out with --model.")
    gpu_query = query_gpus()
    asked = options.precisions or [name for name in _offered(config, gpu_query) if name != "fp8"]
    precisions = sorted(asked, key=lambda name: name != "fp32")
    for precision in precisions:
        runtime = choose_own_model_runtime(_in(precision, config), False, gpu_query)
    measurements: list[Measurement] = []
    with SideBySide(runtime, gpu_query) as processes, OwnModelRuns(function, runtime, processes) as runs:
        if "fp32" not in precisions:
            runs.run("fp32", None)
        for precision in precisions:
            steps = measurements[0].window_steps if measurements else options.steps
            request = (
                Request(steps, options.repeats, look_inside=True) if steps else first_request(options.repeats, True)
            )
            try:
                measured = runs.run(precision, request)
            except InputError as error:
                if options.precisions or not measurements:
                    raise
                log.warning(f"Leaving out {precision}: {error}")
                continue
            assert measured is not None
            measurements.append(measured)
            log.info(f"Timed {precision}")
    results = runs.with_starting_losses(compare(measurements, counts_examples=True))
    checks = _check_own_model(measurements) + check_ranges(runs.ranges, None)
    overflow = first_overflow(runs.ranges) if "fp16" in precisions else None
    advice = recommend_for_own_model(results, overflow, checks)
    data = f"the batch of {measurements[0].shape.rows:,} that {function} gives"
    return Benchmark(runtime.backend, _device_name(runtime, gpu_query), data, options.repeats, results, advice, checks)


def _check_own_model(measurements: list[Measurement]) -> CheckReport:
    """Its layers in the last precision timed, mixed if any is; and its fp32, should that not be true fp32."""
    report = CheckReport([])
    shown = max(reversed(measurements), key=lambda measured: PRECISIONS[measured.precision].is_mixed)
    for measured in measurements:
        assert measured.inspection is not None
        dtypes = check_dtypes(measured.inspection, measured.precision, measured.uses_tf32)
        if measured is shown:
            device = "GPU:0" if measured.capability else "CPU:0"
            layers = check_layers(
                measured.inspection, measured.precision, measured.uses_tf32, measured.capability, device
            )
            report += CheckReport([dtypes]) + layers
        elif measured.precision == "fp32" and dtypes.status == "warn" and not measured.inspection.unknown:
            report += CheckReport([dtypes])
    return report


def _capabilities(config: Config, gpu_query: GpuQuery) -> list[tuple[int, int]]:
    return [] if config.device == "cpu" else visible_capabilities(gpu_query)


def _offered(config: Config, gpu_query: GpuQuery) -> list[str]:
    capabilities = _capabilities(config, gpu_query)
    offered = {"fp32", "fp16", *(accelerated_precisions(min(capabilities)) if capabilities else ["bf16"])}
    return [name for name in PRECISIONS if name in offered]


def _in(precision: str, config: Config) -> Config:
    return config.model_copy(update={"precision": precision, "tf32": None})


def _device_name(runtime: Runtime, gpu_query: GpuQuery) -> str:
    return gpu_query.gpus[0].name if runtime.device == "gpu" and gpu_query.gpus else runtime.device.upper()
