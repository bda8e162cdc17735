"""Measure loss, perplexity, BLEU, chrF and the rate of flagged lines on a test set, and compare two runs."""

import argparse
import json
from pathlib import Path
from typing import Any

from tfmp.cli.inference import (
    add_glossary_flag,
    add_model_flags,
    add_pair_flags,
    add_search_flags,
    model_choice,
    pair_files,
    search_flags,
)
from tfmp.cli.options import add_json_flag
from tfmp.precisions import PRECISIONS

_LABELS = {"bleu": "BLEU", "bleu_lowercase": "BLEU, lowercased", "chrf": "chrF"}
_SIGNIFICANT = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_pair_flags(parser, several_targets=True)
    add_search_flags(parser)
    add_glossary_flag(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the translations here")
    group = parser.add_argument_group("comparison", "Tests by a paired bootstrap whether a difference could be chance.")
    group.add_argument(
        "--compare_to",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="DIR",
        help="the run directory or checkpoint to compare with, or several for an ensemble",
    )
    group.add_argument(
        "--compare_precision",
        choices=[name for name in PRECISIONS if name != "fp8"],
        help="the precision of the run to compare to, which may be the same run",
    )
    add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.api.evaluate import EvaluateOptions, evaluate_files

    wishes = EvaluateOptions(
        search_flags(options),
        options.max_scored_length,
        options.output,
        options.compare_to,
        options.compare_precision,
        options.glossary,
    )
    results = evaluate_files(model_choice(options), pair_files(options), wishes)
    if options.json:
        print(json.dumps(results, indent=1))
        return
    print(
        f"{'pairs':17}{results['pairs']}\n{'loss':17}{results['loss']:.4f}\n{'perplexity':17}{results['perplexity']:.2f}"
    )
    for key, label in _LABELS.items():
        print(f"{label:17}{results[key]:.2f}  {results[f'{key}_signature']}")
    rates = ", ".join(f"{kind} {share:.1%}" for kind, share in results["problems"].items() if kind != "flagged")
    print(f"{'flagged':17}{results['problems']['flagged']:.1%} of the lines: {rates}")
    if results["terms"]:
        print(f"{'term accuracy':17}{results['term_accuracy']:.1%} of {results['terms']:,}")
    if "comparison" in results:
        _print_comparison(results)


def _print_comparison(results: dict[str, Any]) -> None:
    theirs, comparison = results["compared_to"], results["comparison"]
    names = " and ".join(theirs["model_dir"])
    print(f"\nAgainst {names} in {theirs['precision']}, by {comparison['resamples']:,} paired resamples:")
    for key in ("bleu", "chrf"):
        test = comparison[key]
        verdict = "could be chance" if test["p_value"] >= _SIGNIFICANT else "is unlikely to be chance"
        print(
            f"{_LABELS[key]:17}{results[key]:.2f} \u00b1 {test['interval']:.2f} against {theirs[key]:.2f} \u00b1 "
            f"{test['their_interval']:.2f}; the difference of {test['difference']:+.2f} "
            f"{verdict} (p = {test['p_value']:.3f})"
        )
    print(f"{comparison['same_translations']:,} of the {results['pairs']:,} translations are the same.")
