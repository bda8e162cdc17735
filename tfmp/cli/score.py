"""Print each pair's log-probability in nats, end token included."""

import argparse

from tfmp.cli.inference import add_model_flags, add_pair_flags, model_choice, pair_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_pair_flags(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.api.inference import score_files

    for scores in score_files(
        model_choice(options), pair_files(options), options.source_prefix, options.max_scored_length
    ):
        print("\n".join(f"{score:.6f}" for score in scores), flush=True)
