"""Measure loss, perplexity, BLEU and chrF on a pair of files."""

import argparse
import json

from tfmp.cli.inference import add_model_flags, add_pair_flags, add_search_flags, model_choice, pair_files, search_flags
from tfmp.cli.options import add_json_flag

_LABELS = {"bleu": "BLEU", "bleu_lowercase": "BLEU, lowercased", "chrf": "chrF"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_pair_flags(parser, several_targets=True)
    add_search_flags(parser)
    parser.add_argument("--target_language", metavar="CODE", help="picks BLEU's tokeniser; default: the run's")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.api.inference import evaluate_files

    model, search = model_choice(options), search_flags(options)
    results = evaluate_files(model, pair_files(options), search, options.target_language, options.max_scored_length)
    if options.json:
        print(json.dumps(results, indent=1))
        return
    print(
        f"{'pairs':17}{results['pairs']}\n{'loss':17}{results['loss']:.4f}\n{'perplexity':17}{results['perplexity']:.2f}"
    )
    for key, label in _LABELS.items():
        print(f"{label:17}{results[key]:.2f}  {results[f'{key}_signature']}")
