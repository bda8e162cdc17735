"""Places sentence pairs in fixed rows, so that both sides are nearly full."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

_GROUP_PAIRS = 1024
Lengths = TypeVar("Lengths", int, np.ndarray)


@dataclass(frozen=True)
class Packing:
    """Row r holds the pairs `order[row_starts[r]:row_starts[r + 1]]`."""

    order: np.ndarray
    row_starts: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.row_starts) - 1


def joined_length(source: Lengths, target: Lengths) -> Lengths:
    """What a decoder alone reads of a pair: all but its last token."""
    return source + target - 1


def pack(
    source_lengths: np.ndarray,
    target_lengths: np.ndarray,
    width: int,
    shuffler: np.random.RandomState,
    target_capacity: int | None = None,
) -> Packing:
    """Best fit, longest pair first, within groups of pairs; the rows come out shuffled.

    With `target_capacity`, each pair is joined into one sequence, and a row has at most that many target tokens.
    """
    if target_capacity:
        source_lengths = joined_length(source_lengths, target_lengths)
    count = len(source_lengths)
    groups = -(-count // _GROUP_PAIRS)
    size = -(-count // groups)
    lengths = np.zeros((2, groups * size), np.int16 if width < 2**13 else np.int32)
    lengths[:, :count] = source_lengths, target_lengths
    rows = (
        _best_fit(lengths.reshape(2, groups, size), width, target_capacity or width) + np.arange(groups)[:, None] * size
    )
    used, row_of_pair = np.unique(rows.ravel()[:count], return_inverse=True)
    row_of_pair = shuffler.permutation(len(used))[row_of_pair]
    row_starts = np.concatenate([[0], np.cumsum(np.bincount(row_of_pair))])
    return Packing(np.argsort(row_of_pair, kind="stable"), row_starts)


def _best_fit(lengths: np.ndarray, width: int, target_capacity: int) -> np.ndarray:
    """Each pair's row within its group. All groups advance together, which keeps the loop in NumPy."""
    _, groups, size = lengths.shape
    order = np.argsort(-lengths.sum(axis=0), axis=1, kind="stable")
    source, target = (np.take_along_axis(side, order, axis=1) for side in lengths)
    source_room, target_room = np.full((2, groups, size + 1), width, lengths.dtype)
    target_room[:] = target_capacity
    rows = np.empty((groups, size), np.int64)
    every_group = np.arange(groups)
    open_rows = 1  # one more than any group uses, so that an empty row is always on offer
    for rank in range(size):
        source_left = source_room[:, :open_rows] - source[:, rank, None]
        target_left = target_room[:, :open_rows] - target[:, rank, None]
        slack = source_left + target_left
        slack[(source_left | target_left) < 0] = 2 * width + 1
        best = slack.argmin(axis=1)
        source_room[every_group, best] -= source[:, rank]
        target_room[every_group, best] -= target[:, rank]
        rows[every_group, order[:, rank]] = best
        open_rows = max(open_rows, int(best.max()) + 2)
    return rows
