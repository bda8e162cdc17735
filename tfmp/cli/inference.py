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
from tfmp.errors import InputError

if TYPE_CHECKING:
    from tfmp.api.inference import ModelChoice, PairFiles

_SEARCH_FLAGS = (
    "beam_size",
    "batch_size",
    "length_penalty",
    "early_stop",
    "source_prefix",
    "source_language",
    "target_language",
    "split_sentences",
    "protect_codes",
    "max_input_length",
    "max_output_length",
    "sampling_topk",
    "sampling_topp",
    "sampling_temperature",
    "seed",
)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(parser, ensembles=True)
    add_precision_flags(parser)
    add_device_flags(parser, replicas=False)
    parser.add_argument("--source_prefix", metavar="TEXT", help="put this before every source, as in '<2de> '")
    parser.add_argument(
        "--source_language", metavar="CODE", help="for a multilingual model: its own code or ISO's; default: the run's"
    )
    parser.add_argument(
        "--target_language", metavar="CODE", help="the same; in `evaluate` it also picks BLEU's tokeniser"
    )


def add_glossary_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--glossary",
        type=Path,
        action=Once,
        metavar="FILE",
        help="a table of terms and the translations they must have",
    )


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("search", "The defaults are the run's `decoding` keys.")
    group.add_argument(
        "--beam_size", type=positive, metavar="N", help="how many candidate translations to keep; 1 is greedy search"
    )
    group.add_argument("--batch_size", type=positive, metavar="N", help="the most sentences to translate at once")
    group.add_argument(
        "--length_penalty", type=float, metavar="X", help="rank translations by log-probability / length ** X"
    )
    group.add_argument(
        "--early_stop", action="store_const", const=True, help="stop as soon as --beam_size translations are finished"
    )
    group.add_argument(
        "--noearly_stop",
        dest="early_stop",
        action="store_const",
        const=False,
        help="search for as long as an unfinished translation could still be the best",
    )
    group.add_argument(
        "--split_sentences", action="store_const", const=True, help="translate each line sentence by sentence"
    )
    group.add_argument(
        "--nosplit_sentences", dest="split_sentences", action="store_const", const=False, help="translate lines whole"
    )
    group.add_argument(
        "--noprotect_codes",
        dest="protect_codes",
        action="store_const",
        const=False,
        help="give the model tags, variables and addresses as ordinary text, and take what it writes",
    )
    group.add_argument(
        "--max_input_length", type=positive, metavar="N", help="translate a sentence of more than N tokens in parts"
    )
    group.add_argument("--max_output_length", type=positive, metavar="N", help="the most tokens in a translation")
    group = parser.add_argument_group(
        "sampling", "Any --sampling flag draws each token at random, in place of searching."
    )
    group.add_argument("--sampling_topk", type=positive, metavar="K", help="draw from the K likeliest tokens")
    group.add_argument(
        "--sampling_topp",
        type=float,
        metavar="P",
        help="draw from the likeliest tokens whose probabilities add up to P",
    )
    group.add_argument(
        "--sampling_temperature",
        type=float,
        metavar="T",
        help="1 follows the model's probabilities, and lower is more cautious",
    )
    group.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="the random seed; a line's draw depends on this and its line number (default 1)",
    )


def add_pair_flags(parser: argparse.ArgumentParser, several_targets: bool = False) -> None:
    parser.add_argument(
        "--source",
        type=Path,
        action=Once,
        metavar="FILE",
        help="the source sentences, one on each line; or, without --target, a corpus that holds both sides",
    )
    targets: dict[str, Any] = {"action": Once, "help": "the translations of --source, line for line"}
    if several_targets:
        targets = {
            "action": "extend",
            "nargs": "+",
            "help": "one or more files of reference translations; the loss uses the first",
        }
    parser.add_argument("--target", type=Path, metavar="FILE", **targets)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="set a key of the corpus, as in reverse=true"
    )
    parser.add_argument(
        "--max_scored_length", type=positive, metavar="N", help="refuse a source or target of more than N tokens"
    )


def model_choice(options: argparse.Namespace) -> "ModelChoice":
    from tfmp.api.inference import ModelChoice

    settings = given_flags(options, ("precision", "tf32", "backend", "device"))
    return ModelChoice(options.model_dir, options.checkpoint, options.raw_weights, options.mixed_precision, settings)


def pair_files(options: argparse.Namespace) -> "PairFiles":
    from tfmp.api.inference import PairFiles

    if not (options.source or options.set):
        raise InputError("There is nothing to read. Pass --source, and --target unless that file has both sides.")
    targets = options.target if isinstance(options.target, list) else [options.target] * bool(options.target)
    return PairFiles(options.source, targets, options.set, (options.source_language, options.target_language))


def search_flags(options: argparse.Namespace) -> dict[str, Any]:
    return given_flags(options, _SEARCH_FLAGS)
