"""Translate a file or a pipe line for line, or fill an XLIFF file's targets."""

import argparse
from pathlib import Path

from tfmp.cli.inference import add_glossary_flag, add_model_flags, add_search_flags, model_choice, search_flags
from tfmp.cli.options import Once, given_flags, positive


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
    parser.add_argument("--input_format", choices=("lines", "xliff"), help="default: by the file's name and content")
    add_glossary_flag(parser)
    parser.add_argument("--problems", type=Path, metavar="FILE", help="write a JSON object for each flagged line here")
    add_search_flags(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.api.translate import TranslateOptions, translate_file

    names = ("n_best", "with_scores", "target_prefix", "input_format", "glossary", "problems")
    wishes = TranslateOptions(options.input, options.output, search_flags(options), **given_flags(options, names))
    translate_file(model_choice(options), wishes)
