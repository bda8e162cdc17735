"""Print each pair's log-probability in nats, end token included."""

import argparse
import itertools

from tfmp.cli.inference import add_model_flags, add_pair_flags, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_pair_flags(parser)


def run(options: argparse.Namespace) -> None:
    from tfmp.data.readers.lines import read_parallel_text
    from tfmp.data.token_cache import in_chunks

    are_files = options.source.is_file() and options.target.is_file()
    if are_files:
        sum(1 for _ in read_parallel_text(options.source, options.target))  # refuses before any score is out
    chunks = in_chunks(read_parallel_text(options.source, options.target))
    first = list(itertools.islice(chunks, 1))
    loaded, name = load_model(options), f"{options.source} and {options.target}"
    from tfmp.decoding.scorer import encode_pairs  # imports Keras, so after the engine

    if are_files:
        loaded.require_scorable(read_parallel_text(options.source, options.target), name, options.max_scored_length)
    done = 0
    for chunk in itertools.chain(first, chunks):
        loaded.require_scorable(chunk, name, options.max_scored_length, first_pair=done + 1)
        scores = loaded.scorer.score(loaded.weights, encode_pairs(loaded.tokenizers, chunk))
        print("\n".join(f"{score:.6f}" for score in scores), flush=True)
        done += len(chunk)
