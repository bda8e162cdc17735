import numpy as np
import pytest
from keras import ops

from tfmp.data.rows import dropout_keys
from tfmp.kernels.interface import Dropout
from tfmp.kernels.tensors import keep_mask, pair_mask

pytestmark = pytest.mark.engine
ROWS, COLUMNS = 256, 2048
FIVE_SIGMA = 5 / np.sqrt(ROWS * COLUMNS)


def mask(rate=0.5, seed=1, site="a", first_row=0):
    keys = ops.convert_to_tensor(dropout_keys(seed, first_row, ROWS))
    return ops.convert_to_numpy(keep_mask(Dropout(rate, keys, site), (ROWS, COLUMNS)))


def correlation(left, right):
    return abs(np.corrcoef(left.ravel(), right.ravel())[0, 1])


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5])
def test_the_rate_holds_overall_and_in_each_row_and_column(rate):
    kept = mask(rate)
    deviation = np.sqrt(rate * (1 - rate))
    assert kept.mean() == pytest.approx(1 - rate, abs=deviation * FIVE_SIGMA)
    assert kept.mean(axis=0).std() == pytest.approx(deviation / np.sqrt(ROWS), rel=0.1)
    assert kept.mean(axis=1).std() == pytest.approx(deviation / np.sqrt(COLUMNS), rel=0.2)


@pytest.mark.parametrize("other", [{"seed": 2}, {"site": "b"}, {"first_row": 1}, {"first_row": ROWS}], ids=str)
def test_masks_are_independent_across_seeds_sites_and_rows(other):
    assert correlation(mask(), mask(**other)) < FIVE_SIGMA


@pytest.mark.parametrize("lag", [1, 2, 64, 128, 1024])
def test_neighbours_are_independent(lag):
    assert correlation(mask(), np.roll(mask(), lag, axis=1)) < FIVE_SIGMA


def test_a_row_has_its_mask_wherever_it_falls_in_a_batch():
    assert np.array_equal(mask()[10:], mask(first_row=10)[:-10])


def test_a_mask_is_the_same_with_slots_first():
    keys = ops.convert_to_tensor(dropout_keys(1, 0, 3))
    rows_first = ops.convert_to_numpy(keep_mask(Dropout(0.5, keys, "a"), (3, 5, 7)))
    slots_first = ops.convert_to_numpy(keep_mask(Dropout(0.5, keys, "a", row_axis=1), (5, 3, 7)))
    assert np.array_equal(slots_first.swapaxes(0, 1), rows_first)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_a_wide_row_s_attention_mask_has_the_rate_and_no_pattern(rate):
    keys = ops.convert_to_tensor(dropout_keys(1, 0, 2))
    kept = ops.convert_to_numpy(pair_mask(Dropout(rate, keys, "a"), (2, 4, 256, 256)))
    deviation = np.sqrt(rate * (1 - rate))
    assert kept.mean() == pytest.approx(1 - rate, abs=deviation * FIVE_SIGMA)
    assert [kept.mean(axis).std() for axis in (2, 3)] == pytest.approx([deviation / 16] * 2, rel=0.1)
    assert max(correlation(kept, np.roll(kept, 1, axis)) for axis in range(4)) < FIVE_SIGMA
    assert correlation(kept, kept.swapaxes(2, 3)) < FIVE_SIGMA + 1 / 256  # the diagonal meets itself
    differs = kept ^ np.roll(kept, 1, 2)  # so a rectangle's fourth corner does not follow from the other three
    assert correlation(differs, np.roll(differs, 1, 3)) < FIVE_SIGMA
