"""Translate a file or a pipe, line for line."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tfmp.cli.inference import add_model_flags, add_search_flags, model_choice, search_flags
from tfmp.cli.options import Once, positive

if TYPE_CHECKING:
    from tfmp.generate.translation import Translation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--input", type=Path, action=Once, metavar="FILE", help="the text to translate; default: stdin")
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the translations; default: stdout")
    parser.add_argument(
        "--n_best", type=positive, default=1, metavar="N", help="write N translations of each line, separated by tabs"
    )
    parser.add_argument("--with_scores", action="store_true", help="put its score and a tab before each translation")
    parser.add_argument(
        "--target_prefix",
        type=Path,
        action=Once,
        metavar="FILE",
        help="a file with a line for each input line, holding the text that its translation must begin with",
    )
    add_search_flags(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.api.inference import translate_file

    def as_line(hypotheses: list["Translation"]) -> str:
        return "\t".join(_fields(hypotheses, options))

    model, search = model_choice(options), search_flags(options)
    translate_file(model, options.input, options.output, search, options.n_best, as_line, options.target_prefix)


def _fields(hypotheses: list["Translation"], options: argparse.Namespace) -> Iterator[str]:
    """Always `n_best` translations, so that every line has the same columns."""
    has_columns = options.n_best > 1 or options.with_scores
    for rank in range(options.n_best):
        hypothesis = hypotheses[min(rank, len(hypotheses) - 1)]
        if options.with_scores:
            yield f"{hypothesis.score:.4f}"
        yield hypothesis.text.replace("\t", " ") if has_columns else hypothesis.text
