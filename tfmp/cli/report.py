"""Write one self-contained HTML page about one run or several, finished or not."""

import argparse
from pathlib import Path

from tfmp.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="run directories")
    parser.add_argument("--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")


def run(options: argparse.Namespace) -> None:
    if options.output.suffix.lower() not in (".html", ".htm"):  # so a slip cannot overwrite a run's own file
        raise InputError(f"--output {options.output} is not an HTML file. Give a name that ends in .html.")

    from tfmp.files import write_atomically
    from tfmp.report.history import read_histories
    from tfmp.report.page import render

    write_atomically(options.output, render(read_histories(options.runs)))
    print(options.output)
