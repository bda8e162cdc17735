"""Measure loss, perplexity, BLEU and chrF on a pair of files."""

import argparse
import json

from tfmp.cli.inference import add_model_flags, add_pair_flags, add_search_flags, load_model, search_settings
from tfmp.cli.options import add_json_flag
from tfmp.errors import InputError
from tfmp.logs import log

_LABELS = {"bleu": "BLEU", "bleu_lowercase": "BLEU, lowercased", "chrf": "chrF"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_pair_flags(parser, several_targets=True)
    add_search_flags(parser)
    parser.add_argument("--target_language", metavar="CODE", help="picks BLEU's tokeniser; default: the run's")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.data.readers.lines import read_parallel_text

    pairs, *others = (list(read_parallel_text(options.source, target)) for target in options.target)
    # The files can differ in their blank last lines alone.
    references = [[*(target for _, target in each), *[""] * len(pairs)][: len(pairs)] for each in (pairs, *others)]
    if not pairs:
        raise InputError(f"{options.source} and {options.target[0]} are empty. Give at least one pair.")
    loaded = load_model(options)
    loaded.require_scorable(pairs, f"{options.source} and {options.target[0]}", options.max_scored_length)
    from tfmp.decoding.evaluation import EvaluationSet  # imports Keras, so after the engine
    from tfmp.decoding.metrics import TextMetrics

    language = options.target_language or loaded.config.data.target_language
    if language is None:
        log.warning("The run states no target language to choose BLEU's tokeniser by. --target_language sets it.")
    settings = search_settings(options, loaded)
    evaluation = EvaluationSet(pairs, loaded.tokenizers, TextMetrics(language, references[0]), references[1:])
    results = evaluation.evaluate(loaded.weights, loaded.scorer, loaded.decoder, settings)
    if options.json:
        print(json.dumps(results, indent=1))
        return
    print(
        f"{'pairs':17}{results['pairs']}\n{'loss':17}{results['loss']:.4f}\n{'perplexity':17}{results['perplexity']:.2f}"
    )
    for key, label in _LABELS.items():
        print(f"{label:17}{results[key]:.2f}  {results[f'{key}_signature']}")
