"""Random sentences with the lengths and word frequencies of news text, for timing with no corpus."""

import numpy as np

from tfmp.config import DataConfig
from tfmp.data.dataset import Dataset, seeded
from tfmp.data.tokenized import Part, Sentences, TokenizedCorpus

_PAIRS = 32_768
_MEDIAN_LENGTH = 24
_FIRST_PLAIN_ID = 4


def synthetic_dataset(vocab_size: int, max_length: int, is_joined: bool = False) -> Dataset:
    generator = seeded(0)
    source_lengths = generator.lognormal(np.log(min(_MEDIAN_LENGTH, max_length / 4)), 0.52, _PAIRS)
    target_lengths = source_lengths * generator.lognormal(0.03, 0.17, _PAIRS)
    sides = []
    for drawn in (source_lengths, target_lengths):
        lengths = np.clip(drawn.round(), 2, max(2, max_length // (1 + is_joined))).astype(np.int32)
        # Zipf's law, because frequent ids collide in the embedding's gradient and that costs time.
        ranks = np.exp(generator.uniform(0, np.log(vocab_size), lengths.sum())).astype(np.int32)
        sides.append(Sentences(np.minimum(ranks - 1 + _FIRST_PLAIN_ID, vocab_size - 1), lengths))
    corpus = TokenizedCorpus(sides[0], sides[1], (Part(_PAIRS, "synthetic"),))
    return Dataset(corpus, DataConfig(max_length=max_length), is_joined=is_joined)
