"""Rows in which each source is followed by its target, for a decoder alone."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfmp.config import DataConfig
from tfmp.data.dataset import Dataset
from tfmp.data.rows import Plane, rows_from_pairs
from tfmp.data.stream import BatchShape, Cursor, RowStream
from tfmp.data.synthetic import synthetic_dataset
from tfmp.data.tokenized import Part, Sentences, TokenizedCorpus


def test_each_label_points_at_the_token_before_it():
    (row,) = rows_from_pairs([[1, 2, 3], [6]], [[4, 5], [7, 8, 9]], (1, 8), [0, 0], joined=True)
    assert row[: Plane.DROPOUT_KEY].tolist() == [
        [1, 2, 3, 4, 6, 7, 8, 0],
        [1, 1, 1, 1, 2, 2, 2, 0],
        [0, 1, 2, 3, 0, 1, 2, 0],
        [4, 5, 7, 8, 9, 0, 0, 0],
        [1, 1, 2, 2, 2, 0, 0, 0],
        [2, 3, 4, 5, 6, 0, 0, 0],
    ]


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 30)), max_size=40))
def test_an_epoch_has_each_pair_that_fits_once_with_its_target_within_the_capacity(lengths):
    lengths = [(60, 5), (60, 6), *lengths]  # the longest that fits, and one more
    sides = [Sentences.from_lists([[number] * pair[side] for number, pair in enumerate(lengths)]) for side in (0, 1)]
    dataset = Dataset(TokenizedCorpus(*sides, (Part(len(lengths)),)), DataConfig(max_length=64), is_joined=True)
    kept = {number: pair for number, pair in enumerate(lengths) if sum(pair) <= 65}
    assert dataset.dropped["too_long"] == len(lengths) - len(kept)
    shape = BatchShape(1, 2, len(lengths), 64)
    whole, share = (next(RowStream(dataset, 1, Cursor(), 1).batches(shape, *part)) for part in ((), (1, 2)))
    rows = whole.rows.reshape(-1, len(Plane), 64)
    is_target = rows[:, Plane.TARGET_SEGMENTS] > 0
    assert not is_target[:, dataset.target_capacity :].any()
    assert sorted(rows[:, Plane.TARGET_IDS][is_target]) == [n for n, pair in kept.items() for _ in range(pair[1])]
    counts = sum(source - 1 for source, _ in kept.values()), sum(target for _, target in kept.values())
    assert (whole.source_tokens, whole.target_tokens) == (share.source_tokens, share.target_tokens) == counts


def test_rows_are_full_and_few_positions_but_the_targets_get_logits():
    dataset = synthetic_dataset(100, 512, is_joined=True)
    rows = RowStream(dataset, 1, Cursor()).take(500)
    assert np.mean(rows[:, Plane.SOURCE_SEGMENTS] > 0) > 0.97
    assert np.mean(rows[:, Plane.TARGET_SEGMENTS, : dataset.target_capacity] > 0) > 0.85


def test_no_logits_are_spare_where_no_row_could_use_them():
    sides = [Sentences.from_lists([[5] * length] * 8) for length in (129, 128)]
    assert (
        Dataset(TokenizedCorpus(*sides, (Part(8),)), DataConfig(max_length=256), is_joined=True).target_capacity == 128
    )
