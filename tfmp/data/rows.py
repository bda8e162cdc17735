"""The array that holds packed rows: int32 [rows, planes, width], one transfer to the device."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from tfmp.data.packing import joined_length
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


def fill_rows(
    rows: np.ndarray, corpus: TokenizedCorpus, pairs: np.ndarray, row_of_pair: np.ndarray, joined: bool = False
) -> None:
    """Copies pairs into empty `rows`. `row_of_pair` rises.

    If `joined`, the source's planes have each source and then its target, less the last token. A target's position is
    then the column from which that token is predicted.
    """
    first_in_row = np.searchsorted(row_of_pair, row_of_pair)
    segments = np.arange(len(pairs)) - first_in_row + 1
    sources, targets = corpus.source.lengths[pairs], corpus.target.lengths[pairs]

    def columns(lengths: np.ndarray) -> np.ndarray:
        starts = np.cumsum(lengths) - lengths
        return starts - starts[first_in_row]

    def copy(plane: int, side: Sentences, lengths: np.ndarray, column: np.ndarray, position: np.ndarray) -> None:
        pair = np.repeat(np.arange(len(pairs)), lengths)
        offsets = np.arange(len(pair)) - (np.cumsum(lengths) - lengths)[pair]
        row, at = row_of_pair[pair], column[pair] + offsets
        rows[row, plane, at] = side.ids[side.starts[pairs][pair] + offsets]
        rows[row, plane + 1, at] = segments[pair]
        rows[row, plane + 2, at] = position[pair] + offsets

    starts, zeros = columns(joined_length(sources, targets) if joined else sources), np.zeros_like(sources)
    copy(Plane.SOURCE_IDS, corpus.source, sources, starts, zeros)
    copy(Plane.TARGET_IDS, corpus.target, targets, columns(targets), starts + sources - 1 if joined else zeros)
    if joined:
        copy(Plane.SOURCE_IDS, corpus.target, targets - 1, starts + sources, sources)


def rows_from_pairs(
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    shape: tuple[int, int],
    row_of_pair: Sequence[int] | np.ndarray | None = None,
    joined: bool = False,
) -> np.ndarray:
    """Rows of the shape (rows, width) with one pair in each, unless `row_of_pair` says otherwise."""
    corpus = TokenizedCorpus(Sentences.from_lists(sources), Sentences.from_lists(targets))
    rows, pairs = empty_rows(*shape), np.arange(len(sources))
    fill_rows(rows, corpus, pairs, pairs if row_of_pair is None else np.asarray(row_of_pair), joined)
    return rows


def dropout_keys(seed: int, first_row: int, count: int) -> np.ndarray:
    """32 well-mixed bits for each row of the stream (the SplitMix64 generator, started from the seed)."""
    start = np.random.SeedSequence([seed, 2]).generate_state(1, np.uint64)
    bits = start + np.arange(first_row, first_row + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(32)).astype(np.uint32).view(np.int32)
