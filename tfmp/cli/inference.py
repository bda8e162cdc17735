"""What `translate`, `score` and `evaluate` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfmp.cli.options import (
    Once,
    add_checkpoint_flags,
    add_device_flags,
    add_precision_flags,
    given_flags,
    positive,
)

if TYPE_CHECKING:
    from tfmp.api.inference import ModelChoice

_SEARCH_FLAGS = ("beam_size", "batch_size", "length_penalty", "early_stop", "max_input_length", "max_output_length")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(parser)
    add_precision_flags(parser)
    add_device_flags(parser, replicas=False)


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("search", "The defaults are the run's `decoding` keys.")
    group.add_argument("--beam_size", type=positive, metavar="N", help="1 is greedy search")
    group.add_argument("--batch_size", type=positive, metavar="N", help="the most sentences at once")
    group.add_argument("--length_penalty", type=float, metavar="X", help="rank by log-probability / length ** X")
    group.add_argument("--early_stop", action="store_const", const=True, help="stop once a beam's worth have ended")
    group.add_argument(
        "--noearly_stop", dest="early_stop", action="store_const", const=False, help="go on while a live one can win"
    )
    group.add_argument("--max_input_length", type=positive, metavar="N", help="translate longer lines in parts")
    group.add_argument("--max_output_length", type=positive, metavar="N", help="the most tokens in a translation")


def add_pair_flags(parser: argparse.ArgumentParser, several_targets: bool = False) -> None:
    parser.add_argument("--source", type=Path, action=Once, required=True, metavar="FILE", help="one sentence a line")
    targets: dict[str, Any] = {"action": Once, "help": "their translations"}
    if several_targets:
        targets = {"action": "extend", "nargs": "+", "help": "one or more references; the loss is that of the first"}
    parser.add_argument("--target", type=Path, required=True, metavar="FILE", **targets)
    parser.add_argument("--max_scored_length", type=positive, metavar="N", help="refuse a pair with more tokens a side")


def model_choice(options: argparse.Namespace) -> "ModelChoice":
    from tfmp.api.inference import ModelChoice

    settings = given_flags(options, ("precision", "tf32", "backend", "device"))
    return ModelChoice(options.model_dir, options.checkpoint, options.raw_weights, options.mixed_precision, settings)


def search_flags(options: argparse.Namespace) -> dict[str, Any]:
    return given_flags(options, _SEARCH_FLAGS)
