"""The array that holds packed rows: int32 [rows, planes, width], one transfer to the device."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from tfmp.data.tokenized import Sentences, TokenizedCorpus


class Plane(IntEnum):
    SOURCE_IDS = 0
    SOURCE_SEGMENTS = 1  # which pair of the row a slot belongs to, from 1; 0 is padding
    SOURCE_POSITIONS = 2
    TARGET_IDS = 3  # the labels; the decoder's input is these, shifted
    TARGET_SEGMENTS = 4
    TARGET_POSITIONS = 5
    DROPOUT_KEY = 6  # the same in every slot of a row


def empty_rows(rows: int, width: int) -> np.ndarray:
    return np.zeros((rows, len(Plane), width), np.int32)


def fill_rows(rows: np.ndarray, corpus: TokenizedCorpus, pairs: np.ndarray, row_of_pair: np.ndarray) -> None:
    """Copies pairs into empty `rows`. `row_of_pair` rises."""
    first_in_row = np.searchsorted(row_of_pair, row_of_pair)
    segments = np.arange(len(pairs)) - first_in_row + 1
    for plane, sentences in ((Plane.SOURCE_IDS, corpus.source), (Plane.TARGET_IDS, corpus.target)):
        side_lengths = sentences.lengths[pairs]
        starts = np.cumsum(side_lengths) - side_lengths
        pair_of_token = np.repeat(np.arange(len(pairs)), side_lengths)
        positions = np.arange(len(pair_of_token)) - starts[pair_of_token]
        ids = sentences.ids[sentences.starts[pairs][pair_of_token] + positions]
        row = row_of_pair[pair_of_token]
        column = (starts - starts[first_in_row])[pair_of_token] + positions
        rows[row, plane, column] = ids
        rows[row, plane + 1, column] = segments[pair_of_token]
        rows[row, plane + 2, column] = positions


def rows_from_pairs(
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    shape: tuple[int, int],
    row_of_pair: Sequence[int] | np.ndarray | None = None,
) -> np.ndarray:
    """Rows of the shape (rows, width) with one pair in each, unless `row_of_pair` says otherwise."""
    corpus = TokenizedCorpus(Sentences.from_lists(sources), Sentences.from_lists(targets))
    rows, pairs = empty_rows(*shape), np.arange(len(sources))
    fill_rows(rows, corpus, pairs, pairs if row_of_pair is None else np.asarray(row_of_pair))
    return rows


def dropout_keys(seed: int, first_row: int, count: int) -> np.ndarray:
    """32 well-mixed bits for each row of the stream (the SplitMix64 generator, started from the seed)."""
    start = np.random.SeedSequence([seed, 2]).generate_state(1, np.uint64)
    bits = start + np.arange(first_row, first_row + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(32)).astype(np.uint32).view(np.int32)
