"""What comes before any run's first step: the GPU check, and opening the engine on every worker."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tfmp.api import check as checking
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import Config
from tfmp.diagnostics.checks.verdict import CheckReport
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines import Runtime, open_engine
from tfmp.engines.base import Engine
from tfmp.engines.interconnect import SET_UP_SECONDS, interconnect_remedy
from tfmp.engines.remedies import explaining_no_gpu
from tfmp.engines.runtime import Peers
from tfmp.errors import HardwareError, TfmpError
from tfmp.logs import log
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.keras_model.plan import KerasCode
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.plan import Plan
from tfmp.watchdog import time_limit

if TYPE_CHECKING:
    from tfmp.training.step import TrainingStep
    from tfmp.training.trainer import Preflight

TaskPlan = TypeVar("TaskPlan", bound=Plan)


@dataclass(frozen=True)
class TrainOptions:
    mixed_precision: bool = False
    with_eval: bool = False
    baseline: bool = True
    check: bool = True
    profile_steps: range | None = None
    own: KerasCode | None = None  # a user's model and data, in place of the config's


class Startup(ABC, Generic[TaskPlan]):
    """Each task has its own. Making one starts the GPU check, which needs no data."""

    def __init__(
        self, config: Config, options: TrainOptions, runtime: Runtime, processes: SideBySide, workers: ProcessGroup
    ) -> None:
        self._config, self._options, self._runtime = config, options, runtime
        self._processes, self._workers, self._report = processes, workers, None
        if options.check and runtime.device == "gpu":
            require_passed(CheckReport(checking.library_faults(runtime, processes.gpu_query)))  # loading could crash
            log.info("Checking the GPU (--nocheck skips this)")
            self._report = in_background(lambda: CheckReport(checking.quick_checks(runtime, processes)))
        self._passed_checks: Callable[[], list[dict[str, Any]]] = functools.cache(self._wait_for_checks)

    @abstractmethod
    def plan(self, run: RunDirectory) -> TaskPlan: ...

    @abstractmethod
    def build(self, plan: TaskPlan) -> tuple["TrainingStep", "Preflight"]:
        """The step on the devices, and what was learnt on the way."""

    @abstractmethod
    def finish(self, plan: TaskPlan) -> None:
        """On the chief. It runs for a finished run too, in case a kill came just after the last save."""

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Around the training."""
        return nullcontext()

    def callback_attributes(self) -> list[dict[str, Any]]:
        return []

    def _wants_baseline(self) -> bool:
        if not self._options.baseline or self._runtime.precision == "fp32":
            return False
        if self._workers.size > 1:
            log.info("Baseline:  none, as fp32 is timed on one machine only; `tfmp benchmark` gives the speed-up there")
        return self._workers.size == 1

    def _open_engine(self, runtime: Runtime) -> Engine:
        """This connects the workers' frameworks, which would wait an hour for a port that is blocked."""
        train, workers = self._config.train, self._workers
        if workers.size > 1:
            patience = train.worker_timeout + 60  # so that the supervisor is the one to explain a loss
            runtime = replace(runtime, peers=Peers(workers.server_addresses(), workers.index, patience))
        seconds = train.step_timeout + SET_UP_SECONDS

        def too_late() -> HardwareError:
            return HardwareError(f"The workers did not connect within {seconds:g} s. {interconnect_remedy(runtime)}")

        with explaining_no_gpu(runtime), time_limit(seconds, too_late) if runtime.peers else nullcontext():
            return open_engine(runtime)

    @contextmanager
    def _blaming_a_failed_check(self) -> Iterator[None]:
        """Where the GPU does not work everything fails, and the check explains it best."""
        try:
            yield
        except TfmpError:
            self._passed_checks()
            raise

    def _wait_for_checks(self) -> list[dict[str, Any]]:
        return logged_checks(self._report.result()) if self._report else []


def logged_checks(report: CheckReport) -> list[dict[str, Any]]:
    """For the `start` event. Raises if one has failed."""
    require_passed(report)
    for check in report.checks:
        if check.status == "warn":
            log.warning(f"{check.name}: {check.detail}. {check.remedy}")
    if passed := [check.name for check in report.checks if check.status == "pass"]:
        log.info(f"Checked:   {', '.join(passed)}")
    return report.to_dict()["checks"]


def require_passed(report: CheckReport) -> None:
    if not report.ok:
        failed = CheckReport([check for check in report.checks if check.status == "fail"])
        raise HardwareError(f"The GPU check failed (--nocheck skips it).\n{failed}")


def fused_on_every_worker(own: KernelChoice, process_group: ProcessGroup) -> KernelChoice:
    """So that all run one program, and the chief's log is true of them all."""
    for worker, reasons in enumerate(process_group.gather(dict(own.reasons))):
        own = own.without({operation: f"on worker {worker} {reason}" for operation, reason in reasons.items()})
    return own
