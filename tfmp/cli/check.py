"""Check the GPU, and with --config the real training step. Run it before a long job."""

import argparse
import json

from tfmp.cli.options import (
    add_config_flags,
    add_device_flags,
    add_json_flag,
    add_precision_flags,
    config_from,
)
from tfmp.errors import HardwareError
from tfmp.logs import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    add_precision_flags(parser)
    add_device_flags(parser)
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    config = config_from(options)

    from tfmp.api.check import machine_checks, step_checks
    from tfmp.benchmarks.workload import workload_without_downloads
    from tfmp.checks.verdict import Check, CheckReport
    from tfmp.engines.choosing import choose_runtime
    from tfmp.hardware.cards import survey_cards
    from tfmp.processes.side_by_side import SideBySide

    survey = survey_cards()
    if config.device == "auto":
        config = config.model_copy(update={"device": "gpu"})
    try:
        runtime, _ = choose_runtime(config, options.mixed_precision, survey)
    except HardwareError as error:
        detail, _, remedy = str(error).removeprefix("--device gpu").strip().rpartition(". ")
        checks = [Check("gpu", "fail", detail, remedy)]
    else:
        with SideBySide(runtime, survey) as processes:
            checks = machine_checks(runtime, processes, bool(options.config))
            if options.config and not any(check.name == "gpu" and check.status == "fail" for check in checks):
                workload, text = workload_without_downloads(config, runtime)
                log.info(f"Compiling the {runtime.precision} training step, to run it on {text}")
                checks += step_checks(workload, processes)
    report = CheckReport(checks)
    print(json.dumps(report.to_dict(), indent=1) if options.json else report)
    return 0 if report.ok else HardwareError.exit_code
