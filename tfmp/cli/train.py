"""Train a model, or go on training it."""

import argparse
import logging
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tfmp.cli.options import (
    add_config_flags,
    add_device_flags,
    add_precision_flags,
    config_from,
    positive,
    require_model_dir,
)
from tfmp.cluster.membership import Membership, find_membership, refuse_unasked_cluster
from tfmp.cluster.supervisor import run_as_worker
from tfmp.cluster.team import Team
from tfmp.errors import InputError, StoppedError
from tfmp.logs import log, waiting_for

if TYPE_CHECKING:
    from tfmp.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_precision_flags(parser)
    add_device_flags(parser)
    parser.add_argument("--with_eval", action="store_true", help="evaluate on data.eval, and keep the best checkpoint")
    parser.add_argument("--nobaseline", action="store_true", help="do not time fp32 first; no speed-up is logged")
    parser.add_argument("--nocheck", action="store_true", help="skip the quick GPU checks")
    parser.add_argument("--profile_steps", type=_step_range, metavar="A:B", help="save a trace of steps A to B")
    group = parser.add_argument_group(
        "several machines", "Without the last three, TF_CONFIG or Slurm names the workers."
    )
    group.add_argument("--distributed", action="store_const", const=True, help="be one worker of a job, one a machine")
    group.add_argument(
        "--nodistributed",
        dest="distributed",
        action="store_const",
        const=False,
        help="train alone, even as one of several tasks",
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where worker 0 listens")
    group.add_argument("--num_workers", type=positive, metavar="N", help="machines in the job")
    group.add_argument("--worker_index", type=int, metavar="I", help="this machine's number, from 0")


def run(options: argparse.Namespace) -> int:
    config = config_from(options)
    require_model_dir(config)
    member = _membership(options)
    if member is None or member.workers == 1:
        if member:
            log.info(f"Workers:   1, from {member.source}, so this process trains alone")
        _train(options, config, Team())
        return 0
    if member.index:
        log.setLevel(logging.WARNING)
    ending = run_as_worker(member, config.train.worker_timeout, lambda team: _train(options, config, team))
    if ending.code:
        log.log(logging.INFO if ending.code == StoppedError.exit_code else logging.ERROR, ending.message)
    return ending.code


def _membership(options: argparse.Namespace) -> Membership | None:
    flags = (options.coordinator, options.num_workers, options.worker_index)
    if options.distributed:
        return find_membership(os.environ, *flags)
    if any(flag is not None for flag in flags):
        raise InputError("--coordinator, --num_workers and --worker_index need --distributed. Pass that too.")
    if options.distributed is None:
        refuse_unasked_cluster(os.environ)
    return None


def _train(options: argparse.Namespace, config: "Config", team: Team) -> None:
    from tfmp.api.startup import Startup
    from tfmp.checkpoints.averaging import refresh_average
    from tfmp.checkpoints.run_directory import RunDirectory
    from tfmp.data.identity import is_present
    from tfmp.engines.choosing import choose_runtime
    from tfmp.hardware.cards import survey_cards
    from tfmp.processes.side_by_side import SideBySide
    from tfmp.training.agreement import require_same_settings, require_same_start
    from tfmp.training.plan import plan_run

    survey = survey_cards()
    runtime, mixed_reason = choose_runtime(config, options.mixed_precision, survey, team.size)
    config = config.model_copy(update={"precision": runtime.precision})
    require_same_settings(team, config, runtime, options.with_eval)
    directory = RunDirectory(require_model_dir(config))
    with SideBySide(runtime, survey) as processes, ExitStack() as stack:
        startup = Startup(config, runtime, processes, team, checks=not options.nocheck)
        if runtime.device == "gpu" and not all(is_present(corpus, config.data) for corpus in config.data.train):
            startup.passed_checks()  # a download can take hours
        if team.is_chief:
            stack.enter_context(directory.locked())
        team.wait_for_all()  # nobody reads a run that another job is still writing
        with waiting_for("the data and the checkpoint" if directory.steps() else "the data"):
            plan = plan_run(config, directory, options.with_eval)
        require_same_start(team, plan)
        if (reason := plan.reason_to_stop()) and not plan.manifest.progress.is_evaluation_due:
            log.info(f"Nothing to do: {directory.path} is at step {plan.manifest.progress.step:,}, with {reason}.")
            if team.is_chief:  # in case a kill came between the last save and the average
                refresh_average(directory, config.train.average_last)
            return
        log.info(f"Data:      {plan.describe_data()}")
        log.info(f"Tokenizer: {plan.tokenizers.describe()}")
        step, shape, baseline = startup.build_step(plan, not options.nobaseline)
        from tfmp.training.run import Preflight, train  # imports Keras, so after the engine

        preflight = Preflight(shape, survey, mixed_reason, startup.passed_checks(), baseline)
        train(plan, step, preflight, team, options.profile_steps)


def _step_range(text: str) -> range:
    first, _, last = text.partition(":")
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps, such as 20:25")
    return range(int(first), int(last) + 1)
