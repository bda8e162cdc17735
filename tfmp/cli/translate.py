"""Translate a file or a pipe, line for line."""

import argparse
import io
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from tfmp.api.output_file import opened_output, refuse_writing_over
from tfmp.cli.inference import add_model_flags, add_search_flags, load_model, search_settings
from tfmp.cli.options import Once, positive
from tfmp.errors import InputError
from tfmp.logs import format_duration, log

if TYPE_CHECKING:
    from tfmp.decoding.translation import Translation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--input", type=Path, action=Once, metavar="FILE", help="default: stdin")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: stdout")
    parser.add_argument("--n_best", type=positive, default=1, metavar="N", help="N translations a line, tab-separated")
    parser.add_argument("--with_scores", action="store_true", help="put its score and a tab before each translation")
    add_search_flags(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.data.readers.lines import line_groups, open_bytes

    with ExitStack() as files:
        source = files.enter_context(open_bytes(options.input)) if options.input else sys.stdin.buffer
        refuse_writing_over(cast(IO[bytes], source), options.output)
        loaded = load_model(options)
        settings = search_settings(options, loaded)
        if options.n_best > settings.beam_size:
            raise InputError(
                f"--n_best is {options.n_best}, more than the beam ({settings.beam_size}). Raise --beam_size."
            )
        write = files.enter_context(opened_output(options.output))
        done, seconds = 0, 0.0
        for lines in line_groups(cast(io.BufferedIOBase, source), str(options.input or "stdin")):
            began = time.perf_counter()
            results = loaded.decoder.translate(loaded.weights, lines, settings, first_line=done + 1)
            done, seconds = done + len(lines), seconds + time.perf_counter() - began
            write("".join("\t".join(_fields(found, options)) + "\n" for found in results))
    log.info(
        f"Translated {done:,} line(s) in {format_duration(seconds)}, of which the first batch of each of "
        f"{len(loaded.decoder.shapes)} shape(s), compiling, took {format_duration(loaded.decoder.first_run_seconds)}"
    )


def _fields(hypotheses: list["Translation"], options: argparse.Namespace) -> Iterator[str]:
    """Always `n_best` translations, so that every line has the same columns."""
    has_columns = options.n_best > 1 or options.with_scores
    for rank in range(options.n_best):
        hypothesis = hypotheses[min(rank, len(hypotheses) - 1)]
        if options.with_scores:
            yield f"{hypothesis.score:.4f}"
        yield hypothesis.text.replace("\t", " ") if has_columns else hypothesis.text
