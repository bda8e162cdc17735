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
from tfmp.logs import log

if TYPE_CHECKING:
    from tfmp.config import DecodingConfig
    from tfmp.decoding.loaded import LoadedModel

_SEARCH_FLAGS = ("beam_size", "batch_size", "length_penalty", "max_input_length", "max_output_length")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(parser)
    add_precision_flags(parser)
    add_device_flags(parser, replicas=False)


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("search", "The defaults are the run's `decoding` keys.")
    group.add_argument("--beam_size", type=positive, metavar="N", help="1 is greedy search")
    group.add_argument("--batch_size", type=positive, metavar="N", help="the most sentences at once")
    group.add_argument("--length_penalty", type=float, metavar="X", help="rank by log-probability / length ** X")
    group.add_argument("--max_input_length", type=positive, metavar="N", help="translate longer lines in parts")
    group.add_argument("--max_output_length", type=positive, metavar="N", help="the most tokens in a translation")


def add_pair_flags(parser: argparse.ArgumentParser, several_targets: bool = False) -> None:
    parser.add_argument("--source", type=Path, action=Once, required=True, metavar="FILE", help="one sentence a line")
    targets: dict[str, Any] = {"action": Once, "help": "their translations"}
    if several_targets:
        targets = {"action": "extend", "nargs": "+", "help": "one or more references; the loss is that of the first"}
    parser.add_argument("--target", type=Path, required=True, metavar="FILE", **targets)
    parser.add_argument("--max_scored_length", type=positive, metavar="N", help="refuse a pair with more tokens a side")


def load_model(options: argparse.Namespace) -> "LoadedModel":
    """Precision and device come from the flags alone, however the model was trained."""
    from tfmp.checkpoints.trained import open_trained
    from tfmp.config import load_config
    from tfmp.decoding.loaded import LoadedModel
    from tfmp.engines.choosing import choose_inference_runtime
    from tfmp.engines.runtime import ENGINE_NAMES
    from tfmp.hardware.cards import survey_cards

    wishes = load_config([], flags=given_flags(options, ("precision", "tf32", "backend", "device")))
    runtime = choose_inference_runtime(wishes, options.mixed_precision, survey_cards())
    trained = open_trained(options.model_dir, options.checkpoint, options.raw_weights)
    log.info(
        f"Using {trained.description}, in {runtime.precision} with {ENGINE_NAMES[runtime.backend]} "
        f"on the {runtime.device.upper()}"
    )
    return LoadedModel(trained, runtime)


def search_settings(options: argparse.Namespace, loaded: "LoadedModel") -> "DecodingConfig":
    return loaded.search_settings(given_flags(options, _SEARCH_FLAGS))
