"""Training, from a config to the last checkpoint."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfmp.api.startup import Startup, TrainOptions
from tfmp.api.train_keras import KerasStartup
from tfmp.api.train_seq2seq import Seq2SeqStartup
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import Config
from tfmp.distributed.membership import Membership, find_membership, refuse_unasked_cluster
from tfmp.distributed.process_group import ProcessGroup
from tfmp.distributed.supervisor import run_as_worker
from tfmp.engines import choosing
from tfmp.errors import InputError, StoppedError
from tfmp.hardware import nvml
from tfmp.logs import log
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.keras_model.plan import KerasCode, keras_config
from tfmp.tasks.keras_model.user_code import UserCode
from tfmp.training.changes import refuse_changes_to_finished
from tfmp.training.plan import require_same_settings, require_same_start
from tfmp.training.trackers import Trackers, require_trackers


@dataclass(frozen=True)
class ClusterOptions:
    distributed: bool | None = None  # if unset, being one of several tasks is refused
    coordinator: str | None = None
    num_workers: int | None = None
    worker_index: int | None = None


@dataclass(frozen=True)
class TrainResult:
    model_dir: Path
    step: int
    callback_attributes: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)


def own_code(model: Any, data: Any, callbacks: Sequence[Any] = ()) -> KerasCode | None:
    """None for a translation run."""
    if model is None and data is None and not callbacks:
        return None
    if model is None or data is None:
        raise InputError("Your own model needs both --model and --data (in Python, `model` and `data`). Give the two.")
    hooks = UserCode.of_objects("callbacks", list(callbacks), [type(each) for each in callbacks]) if callbacks else None
    return KerasCode(UserCode.of(model), UserCode.of(data, "data"), hooks)


def train_in_cluster(config: Config, options: TrainOptions, cluster: ClusterOptions) -> int:
    """As this machine's worker of a job, or alone. Returns the exit code that all workers share."""
    model_dir = _run_directory(config).path
    member = _membership(cluster)
    if member is None or member.workers == 1:
        if member:
            log.info(f"Workers:   1, from {member.source}, so this process trains alone")
        train_alone(config, options)
        return 0
    if member.index:
        log.setLevel(logging.WARNING)
    ending = run_as_worker(
        member, model_dir, config.train.worker_timeout, lambda process_group: _train(config, options, process_group)
    )
    if ending.code:
        log.log(logging.INFO if ending.code == StoppedError.exit_code else logging.ERROR, ending.message)
    return ending.code


def train_alone(config: Config, options: TrainOptions) -> TrainResult:
    return _train(config, options, ProcessGroup())


def _train(config: Config, options: TrainOptions, process_group: ProcessGroup) -> TrainResult:
    config = keras_config(config) if options.own else config
    report_to = config.train.report_to if process_group.is_chief else ()
    require_trackers(report_to)
    directory, gpu_query = _run_directory(config), nvml.query_gpus()
    runtime, mixed_reason = choosing.choose_runtime(config, options.mixed_precision, gpu_query, process_group.size)
    config = config.model_copy(update={"precision": runtime.precision})
    require_same_settings(process_group, config, runtime, options.with_eval)
    with SideBySide(runtime, gpu_query) as processes, ExitStack() as stack:
        given = (config, options, runtime, processes, process_group)
        startup: Startup[Any] = KerasStartup(options.own, *given) if options.own else Seq2SeqStartup(*given)
        if process_group.is_chief:
            stack.enter_context(directory.locked())
        process_group.wait_for_all()  # nobody reads a run that another job is still writing
        plan = startup.plan(directory)
        require_same_start(process_group, plan)
        step = plan.manifest.progress.step
        if (reason := plan.reason_to_stop()) and not plan.manifest.progress.is_evaluation_due:
            refuse_changes_to_finished(directory, config, reason)
            log.info(f"Nothing to do: {directory.path} is at step {step:,}, with {reason}.")
            Trackers(directory, report_to).close()  # sends what a tracker lacks
        else:
            training_step, preflight = startup.build(plan)
            from tfmp.training.trainer import train

            preflight = replace(preflight, mixed_reason=mixed_reason)
            with startup.explaining_errors():
                step = train(plan, training_step, preflight, process_group, options.profile_steps).step
        if process_group.is_chief:
            startup.finish(plan)
        return TrainResult(directory.path, step, startup.callback_attributes())


def _run_directory(config: Config) -> RunDirectory:
    if config.model_dir is None:
        raise InputError("There is no run directory. Set `model_dir` in the config, or pass --model_dir.")
    return RunDirectory(config.model_dir)


def _membership(cluster: ClusterOptions) -> Membership | None:
    flags = (cluster.coordinator, cluster.num_workers, cluster.worker_index)
    if cluster.distributed:
        return find_membership(os.environ, *flags)
    if any(flag is not None for flag in flags):
        raise InputError("--coordinator, --num_workers and --worker_index need --distributed. Pass that too.")
    if cluster.distributed is None:
        refuse_unasked_cluster(os.environ)
    return None
