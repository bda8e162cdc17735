"""Check the GPU, and with --config or --model the real training step. Run it before a long job."""

import argparse
import json

from tfmp.cli.options import (
    add_config_flags,
    add_device_flags,
    add_json_flag,
    add_own_model_flag,
    add_precision_flags,
    config_from,
    model_function_from,
)
from tfmp.errors import HardwareError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    add_own_model_flag(parser)
    add_precision_flags(parser)
    add_device_flags(parser)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    config, function = config_from(options), model_function_from(options)
    from tfmp.api.check import check_config, check_model

    if function:
        report = check_model(function, config, options.mixed_precision)
    else:
        report = check_config(config, options.mixed_precision, bool(options.config))
    print(json.dumps(report.to_dict(), indent=1) if options.json else report)
    return 0 if report.ok else HardwareError.exit_code
