"""Time each precision, or each number of GPUs, on the same batches."""

import argparse
import json

from tfmp.cli.options import (
    add_config_flags,
    add_device_flags,
    add_json_flag,
    add_own_model_flag,
    config_from,
    model_function_from,
    positive,
)
from tfmp.errors import InputError
from tfmp.logs import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    add_own_model_flag(parser)
    add_device_flags(parser)
    parser.add_argument(
        "--precisions",
        nargs="+",
        metavar="A,B",
        help="the precisions to time; default: fp32, tf32, fp16, bf16 and fp8, where the device has them",
    )
    parser.add_argument(
        "--scaling", action="store_true", help="time 1, 2, 4 ... GPUs, up to --num_gpus or all that are visible"
    )
    parser.add_argument(
        "--steps", type=positive, metavar="N", help="steps in each timed window; default: 2 s worth, and at least 10"
    )
    parser.add_argument(
        "--repeats", type=positive, default=3, metavar="N", help="how many windows of steps to time (default 3)"
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    if not (options.config or options.model):
        raise InputError("There is nothing to time. Pass --config, or --model for a Keras model of your own.")
    config, function = config_from(options), model_function_from(options)
    from tfmp.api.benchmark import BenchmarkOptions, benchmark_config, benchmark_model

    wishes = BenchmarkOptions.checked(options.precisions, options.steps, options.repeats, options.scaling)
    table = benchmark_model(function, config, wishes) if function else benchmark_config(config, wishes)
    if options.json:
        log.info(f"Timed on {table.data}")
    print(json.dumps(table.to_dict(), indent=1) if options.json else table)
