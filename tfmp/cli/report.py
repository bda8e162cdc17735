"""Write one self-contained HTML page about one run or several, finished or not."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="run directories")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="the page to write; default: report.html",
    )


def run(options: argparse.Namespace) -> None:
    from tfmp.api.runs import report

    report(options.runs, options.output)
    print(options.output)
