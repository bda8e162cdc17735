"""The seeded stream of packed rows that a run consumes, and the cursor that a checkpoint keeps.

The order is part of the checkpoint format: a change here, in the packer or in `Dataset.epoch_order`
would make stored cursors point at other rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tfmp.data.dataset import Dataset, seeded
from tfmp.data.packing import Packing
from tfmp.data.rows import Plane, dropout_keys, empty_rows, fill_rows

_BLOCK_PAIRS = 32_768


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    block: int = 0
    row: int = 0  # within the block
    rows_taken: int = 0  # since the run began
    digest: int | None = None  # of a user's next batch, to tell whether a resume finds the same


@dataclass(frozen=True)
class BatchShape:
    """One update: `micro_batches` times `rows` rows of `width` slots, on each replica."""

    micro_batches: int
    replicas: int
    rows: int
    width: int

    @classmethod
    def plan(cls, batch_tokens: int, effective_tokens: int | None, replicas: int, width: int) -> "BatchShape":
        rows = batch_tokens // width
        wanted_rows = (effective_tokens or width) // width
        return cls(-(-wanted_rows // (replicas * rows)), replicas, rows, width)

    @property
    def total_rows(self) -> int:
        return self.micro_batches * self.replicas * self.rows

    @property
    def batch_tokens(self) -> int:
        return self.rows * self.width

    @property
    def total_tokens(self) -> int:
        return self.total_rows * self.width

    @property
    def memory_remedy(self) -> str:
        return (
            f"Lower `train.batch_tokens` ({self.batch_tokens:,} now) or set it to auto; "
            "`train.effective_batch_tokens` keeps the update's size."
        )

    def describe(self, is_joined: bool = False) -> str:
        tokens = "tokens" if is_joined else "source tokens and as many target tokens"
        return (
            f"{self.total_tokens:,} {tokens} a step, padding included = "
            f"{self.replicas} replica(s) x {self.micro_batches} micro-batch(es) x {self.rows} rows of {self.width}"
        )


@dataclass(frozen=True)
class PackedPairs:
    rows: np.ndarray  # [this worker's replicas, micro-batches, rows, planes, width]
    source_tokens: int  # of the whole update
    target_tokens: int
    cursor: Cursor  # just after this batch


@dataclass(frozen=True)
class _Block:
    pairs: np.ndarray
    lengths: np.ndarray
    packing: Packing
    is_last: bool


class RowStream:
    def __init__(self, dataset: Dataset, seed: int, cursor: Cursor, max_epochs: int | None = None) -> None:
        self.cursor = cursor
        self._dataset = dataset
        self._seed = seed
        self._max_epochs = max_epochs
        self._order: np.ndarray | None = None
        self._block: _Block | None = None

    @property
    def is_finished(self) -> bool:
        return self._max_epochs is not None and self.cursor.epoch >= self._max_epochs

    def batches(self, shape: BatchShape, worker: int = 0, workers: int = 1) -> Iterator[PackedPairs]:
        """`shape` counts all workers' replicas. Each worker gathers its own stretch of an update's rows."""
        share = shape.total_rows // workers
        while not self.is_finished:
            before = self._skip(worker * share)
            rows = self.take(share)
            after = self._skip((workers - 1 - worker) * share)
            source, target = (int(np.count_nonzero(rows[:, p])) for p in (Plane.SOURCE_SEGMENTS, Plane.TARGET_SEGMENTS))
            yield PackedPairs(
                rows.reshape(shape.replicas // workers, shape.micro_batches, shape.rows, *rows.shape[1:]),
                source - target * self._dataset.is_joined + before[0] + after[0],
                target + before[1] + after[1],
                self.cursor,
            )

    def take(self, count: int) -> np.ndarray:
        """The next rows. They run on across epochs, and are padding once the last epoch has ended."""
        rows = empty_rows(count, self._dataset.max_length)
        rows[:, Plane.DROPOUT_KEY] = dropout_keys(self._seed, self.cursor.rows_taken, count)[:, None]
        filled = 0
        for block, chosen, sizes in self._stretches(count):
            row_of_pair = np.repeat(np.arange(filled, filled + len(sizes)), sizes)
            fill_rows(rows, self._dataset.corpus, block.pairs[chosen], row_of_pair, self._dataset.is_joined)
            filled += len(sizes)
        return rows

    def _skip(self, count: int) -> list[int]:
        """Passes over rows, and counts their source and target tokens from the lengths alone."""
        tokens = (block.lengths[:, chosen].sum(axis=1) for block, chosen, _ in self._stretches(count))
        return sum(tokens, np.zeros(2, np.int64)).tolist()

    def _stretches(self, count: int) -> Iterator[tuple[_Block, np.ndarray, np.ndarray]]:
        """Moves on by that many rows. Gives each block on the way, its pairs in those rows, and how many a row has."""
        while count and not self.is_finished:
            block = self._block = self._block or self._pack_block()
            starts = block.packing.row_starts[self.cursor.row : self.cursor.row + count + 1]
            taken = len(starts) - 1
            cursor = replace(self.cursor, row=self.cursor.row + taken, rows_taken=self.cursor.rows_taken + taken)
            if cursor.row == block.packing.rows:
                cursor, self._block = replace(cursor, block=cursor.block + 1, row=0), None
                if block.is_last:
                    cursor, self._order = replace(cursor, epoch=cursor.epoch + 1, block=0), None
            self.cursor, count = cursor, count - taken
            yield block, block.packing.order[starts[0] : starts[-1]], np.diff(starts)

    def _pack_block(self) -> _Block:
        epoch, number = self.cursor.epoch, self.cursor.block
        if self._order is None:
            self._order = self._dataset.epoch_order(self._seed, epoch)
        span = slice(number * _BLOCK_PAIRS, (number + 1) * _BLOCK_PAIRS)
        pairs, corpus = self._order[span], self._dataset.corpus
        lengths = np.stack([corpus.source.lengths[pairs], corpus.target.lengths[pairs]])
        packing = self._dataset.pack(pairs, seeded(self._seed, 3, epoch, number))
        lengths[0] -= self._dataset.is_joined  # a position counts for the token that it predicts
        return _Block(pairs, lengths, packing, span.stop >= len(self._order))
