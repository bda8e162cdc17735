"""All that comes before a run's first step. The parts compile side by side, and each is timed alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from tfmp.api import check as checking
from tfmp.config import Config
from tfmp.data.stream import BatchShape
from tfmp.diagnostics.benchmarks.autotune import Tuning
from tfmp.diagnostics.benchmarks.baseline import Baseline
from tfmp.diagnostics.benchmarks.memory import predicted_peak, state_bytes
from tfmp.diagnostics.benchmarks.workload import Workload, expected_vocabulary
from tfmp.diagnostics.checks.kernel_comparison import verified_kernels
from tfmp.diagnostics.checks.verdict import CheckReport
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines import Runtime, open_engine
from tfmp.engines.interconnect import SET_UP_SECONDS, interconnect_remedy
from tfmp.engines.opening import load_framework
from tfmp.engines.remedies import explaining_no_gpu
from tfmp.engines.runtime import Peers
from tfmp.errors import HardwareError, InputError, TfmpError
from tfmp.logs import log, waiting_for
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide
from tfmp.training.kernel_choice import KernelChoice, choose_kernels
from tfmp.training.plan import Plan
from tfmp.watchdog import time_limit

if TYPE_CHECKING:
    from tfmp.training.step.program import TrainingStep


class Startup:
    """Making one starts the GPU check and the kernels' comparison, which need no data."""

    def __init__(
        self, config: Config, runtime: Runtime, processes: SideBySide, process_group: ProcessGroup, checks: bool
    ) -> None:
        self._runtime, self._processes, self._process_group = runtime, processes, process_group
        choose_kernels(config, runtime, processes.gpu_query)  # refuses settings that cannot work, before any waiting
        self._checks, self._report = checks, None
        if checks and runtime.device == "gpu":
            _require_passed(CheckReport(checking.library_faults(runtime, processes.gpu_query)))  # loading could crash
            log.info("Checking the GPU (--nocheck skips this)")
            self._report = in_background(lambda: CheckReport(checking.quick_checks(runtime, processes)))
        self._expected = functools.cache(lambda: expected_vocabulary(config))
        self._kernels = in_background(lambda: verified_kernels(config, runtime, self._expected(), processes))
        self.passed_checks: Callable[[], list[dict[str, Any]]] = functools.cache(self._wait_for_checks)

    def build_step(self, plan: Plan, wants_baseline: bool) -> tuple["TrainingStep", BatchShape, dict[str, Any] | None]:
        """The step on the devices, the shape of an update over all workers, and the fp32 baseline."""
        runtime, processes, process_group = self._runtime, self._processes, self._process_group
        workload = Workload.of(plan.config, runtime, plan.tokenizers.vocabulary, plan.cache_folder, process_group.size)
        with self._blaming_a_failed_check():
            if self._checks and runtime.precision == "fp16" and plan.stored and plan.manifest.progress.step == 0:
                checking.require_fp16_range(workload, processes)
            baseline = self._start_baseline(workload) if wants_baseline else None
            load_framework(runtime.backend)
            workload = replace(workload, kernels=_fused_on_every_worker(self._kernels_for(workload), process_group))
            tuning = Tuning(workload, processes, plan.run.path / "autotune.json") if process_group.is_chief else None
            step = self._step_beside_others(plan, tuning.likeliest) if tuning and process_group.size == 1 else None
        self.passed_checks()
        workload = tuning.result() if tuning else workload
        shape = BatchShape(
            **process_group.from_chief(asdict(workload.shape)) | {"replicas": runtime.replicas * process_group.size}
        )
        measured = baseline.result(workload.shape) if baseline else None
        processes.close()  # a trial that autotune did not need may still hold memory
        if step is None:
            if process_group.size > 1:
                patience = plan.config.train.worker_timeout + 60  # so that the supervisor is the one to explain a loss
                runtime = replace(runtime, peers=Peers(process_group.server_addresses(), process_group.index, patience))
            step = _load_step(plan, replace(workload, runtime=runtime))
        return step, shape, measured

    def _kernels_for(self, workload: Workload) -> KernelChoice:
        """A small corpus or new characters give another vocabulary than was expected. The loss depends on it."""
        with suppress(InputError):  # a base model or a file that is gone, where the run has its own copy
            choice = self._kernels.result()
            if self._expected().target_size == workload.vocabulary.target_size:
                return choice
        return verified_kernels(workload.config, self._runtime, workload.vocabulary, self._processes)

    def _start_baseline(self, workload: Workload) -> Baseline | None:
        if self._runtime.precision == "fp32":
            return None
        if self._process_group.size > 1:
            log.info("Baseline:  none, as fp32 is timed on one machine only; `tfmp benchmark` gives the speed-up there")
            return None
        return Baseline(workload, self._processes)

    def _step_beside_others(self, plan: Plan, likeliest: Workload) -> "TrainingStep | None":
        """Loads and traces the step while the others work, where the GPU has room for that."""
        processes = self._processes
        memory_share = processes.share_for_caller(state_bytes(likeliest), predicted_peak(likeliest))
        if memory_share is None:
            return None
        with memory_share.compiling():
            step = _load_step(
                plan, replace(likeliest, runtime=replace(memory_share.limit(self._runtime), shares_gpu=True))
            )
            with waiting_for("the training step to compile"):
                step.prepare(likeliest.shape)
        return step

    @contextmanager
    def _blaming_a_failed_check(self) -> Iterator[None]:
        """Where the GPU does not work everything fails, and the check explains it best."""
        try:
            yield
        except TfmpError:
            self.passed_checks()
            raise

    def _wait_for_checks(self) -> list[dict[str, Any]]:
        if self._report is None:
            return []
        report = self._report.result()
        _require_passed(report)
        for check in report.checks:
            if check.status == "warn":
                log.warning(f"{check.name}: {check.detail}. {check.remedy}")
        log.info(f"Checked:   {', '.join(check.name for check in report.checks if check.status == 'pass')}")
        return report.to_dict()["checks"]


def _require_passed(report: CheckReport) -> None:
    if not report.ok:
        failed = CheckReport([check for check in report.checks if check.status == "fail"])
        raise HardwareError(f"The GPU check failed (--nocheck skips it).\n{failed}")


def _fused_on_every_worker(own: KernelChoice, process_group: ProcessGroup) -> KernelChoice:
    """So that all run one program, and the chief's log is true of them all."""
    for worker, reasons in enumerate(process_group.gather(dict(own.reasons))):
        own = own.without({operation: f"on worker {worker} {reason}" for operation, reason in reasons.items()})
    return own


def _load_step(plan: Plan, workload: Workload) -> "TrainingStep":
    with waiting_for("the model to load"):
        with explaining_no_gpu(workload.runtime), _connecting_in_time(workload):
            engine = open_engine(workload.runtime)
        from tfmp.training.step.program import TrainingStep

        with engine.explaining_memory_errors(workload.memory_remedy):
            step = TrainingStep(engine, plan.config, workload.vocabulary, workload.kernels, plan.stored)
    plan.stored = None  # the devices hold it now
    return step


def _connecting_in_time(workload: Workload) -> AbstractContextManager[object]:
    """Opening an engine connects the workers' frameworks, which would wait an hour for a port that is blocked."""
    if workload.runtime.peers is None:
        return nullcontext()
    seconds, remedy = workload.config.train.step_timeout + SET_UP_SECONDS, interconnect_remedy(workload.runtime)
    return time_limit(seconds, lambda: HardwareError(f"The workers did not connect within {seconds:g} s. {remedy}"))
