"""Average a run's last checkpoints. translate then uses the average, until training moves on."""

import argparse
from pathlib import Path

from tfmp.cli.options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model_dir", type=Path, required=True, metavar="DIR", help="the run directory")
    parser.add_argument(
        "--last", type=positive, required=True, metavar="N", help="how many of the newest checkpoints to average"
    )


def run(options: argparse.Namespace) -> None:
    from tfmp.api.runs import average

    print(average(options.model_dir, options.last))
