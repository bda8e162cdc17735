"""Train a model, or go on training it."""

import argparse

from tfmp.cli.options import (
    add_config_flags,
    add_device_flags,
    add_own_model_flag,
    add_precision_flags,
    config_from,
    positive,
)
from tfmp.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    add_own_model_flag(parser)
    parser.add_argument(
        "--data",
        metavar="FILE.py:FUNCTION",
        help="with --model: the function takes 'train' or 'eval', and returns batches",
    )
    add_precision_flags(parser)
    add_device_flags(parser)
    parser.add_argument(
        "--with_eval", action="store_true", help="evaluate on data.eval or --data, and keep the best checkpoint"
    )
    parser.add_argument("--nobaseline", action="store_true", help="do not time fp32 first; no speed-up is logged")
    parser.add_argument("--nocheck", action="store_true", help="skip the quick GPU checks")
    parser.add_argument(
        "--profile_steps", type=_step_range, metavar="A:B", help="save a profiler trace of steps A to B"
    )
    group = parser.add_argument_group(
        "several machines", "Without the last three flags, tfmp finds the workers from TF_CONFIG or Slurm."
    )
    group.add_argument(
        "--distributed", action="store_const", const=True, help="run as one worker of a job; start one on each machine"
    )
    group.add_argument(
        "--nodistributed",
        dest="distributed",
        action="store_const",
        const=False,
        help="train alone, even as one of several tasks",
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where worker 0 listens")
    group.add_argument("--num_workers", type=positive, metavar="N", help="the number of machines in the job")
    group.add_argument("--worker_index", type=int, metavar="I", help="this machine's number, from 0")


def run(options: argparse.Namespace) -> int:
    is_translation = not (options.model or options.data)
    if is_translation and not options.config:
        raise InputError("There is nothing to train. Pass --config; or --model and --data, for your own Keras model.")
    config = config_from(options, is_translation)
    from tfmp.api.train import ClusterOptions, TrainOptions, own_code, train_in_cluster

    wishes = TrainOptions(
        options.mixed_precision,
        options.with_eval,
        not options.nobaseline,
        not options.nocheck,
        options.profile_steps,
        own_code(options.model, options.data),
    )
    cluster = ClusterOptions(options.distributed, options.coordinator, options.num_workers, options.worker_index)
    return train_in_cluster(config, wishes, cluster)


def _step_range(text: str) -> range:
    first, _, last = text.partition(":")
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps, such as 20:25")
    return range(int(first), int(last) + 1)
