"""Getting a corpus ready ahead of training."""

import itertools
from collections.abc import Iterator
from typing import Any

from tfmp.config import Config
from tfmp.data.readers import read_pairs
from tfmp.errors import InputError
from tfmp.logs import log
from tfmp.training.inputs import choose_tokenizers, prepare_training_data, read_eval_pairs, require_training_data


def prepare(config: Config) -> dict[str, Any]:
    """Downloads, tokenises and caches the corpus, and returns the report on it."""
    require_training_data(config)
    eval_pairs = read_eval_pairs(config) if config.data.eval else None
    tokenizers = choose_tokenizers(config)
    log.info(f"Tokenizer: {tokenizers.describe()}")
    return prepare_training_data(config, tokenizers, eval_pairs).report


def first_pairs(config: Config, count: int) -> Iterator[tuple[str, str]]:
    require_training_data(config)
    pairs = itertools.islice((pair for corpus in config.data.train for pair in read_pairs(corpus, config.data)), count)
    if (first := next(pairs, None)) is None:
        raise InputError(f"There are no pairs in {', '.join(map(str, config.data.train))}. Check `data.train`.")
    return itertools.chain([first], pairs)
