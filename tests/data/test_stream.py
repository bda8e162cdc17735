"""From tokenised corpora to batches: weights, packing and the cursor."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfmp.config import Corpus, DataConfig
from tfmp.data import stream
from tfmp.data.dataset import Dataset, seeded
from tfmp.data.packing import pack
from tfmp.data.rows import Plane
from tfmp.data.stream import BatchShape, Cursor, RowStream
from tfmp.data.synthetic import synthetic_dataset
from tfmp.data.tokenized import Part, Sentences, TokenizedCorpus

WIDTH = 16


def numbered(*parts):
    """Each part is its pairs' lengths by their numbers. Pair N's tokens are N in the source and -N in the target."""
    sides = [
        Sentences.from_lists([[sign * number] * pair[side] for part in parts for number, pair in part.items()])
        for side, sign in enumerate((1, -1))
    ]
    return TokenizedCorpus(*sides, tuple(Part(len(part)) for part in parts))


def weighted(*weights):
    return DataConfig(max_length=WIDTH, train=tuple(Corpus(generated="demo", weight=weight) for weight in weights))


def part_of(count, first=1):
    return dict(enumerate(seeded(count).randint(1, 9, (count, 2)), first))


def unpack(rows):
    """Each pair's number and two lengths, having checked that its sides belong together."""
    found = []
    for row in rows.reshape(-1, *rows.shape[-2:]):
        assert row[Plane.SOURCE_SEGMENTS].max() == row[Plane.TARGET_SEGMENTS].max()
        for segment in range(1, row[Plane.SOURCE_SEGMENTS].max() + 1):
            source, target = (row[plane : plane + 3, row[plane + 1] == segment] for plane in (0, Plane.TARGET_IDS))
            (number,) = {*source[0].tolist(), *(-target[0]).tolist()}
            assert all(side[2].tolist() == list(range(side.shape[1])) for side in (source, target))
            found.append((number, source.shape[1], target.shape[1]))
    return found


@given(count=st.integers(1, 2500), width=st.sampled_from([2, 7, 128, 8191, 20_000]), seed=st.integers(0, 99))
def test_the_packer_places_every_pair_once_and_overfills_no_row(count, width, seed):
    lengths = seeded(seed).randint(1, width + 1, (2, count))
    packing = pack(*lengths, width, seeded(seed))
    assert sorted(packing.order) == list(range(count))
    assert np.diff(packing.row_starts).min() > 0 and packing.row_starts[-1] == count
    assert np.add.reduceat(lengths[:, packing.order], packing.row_starts[:-1], axis=1).max() <= width


@given(st.lists(st.tuples(st.integers(0, WIDTH + 2), st.integers(0, WIDTH + 2)), max_size=60), st.integers(1, 5))
def test_an_epoch_holds_every_kept_pair_once_in_one_shape(lengths, rows):
    lengths = [(WIDTH, 1), *lengths]
    dataset = Dataset(numbered(dict(enumerate(lengths, 1))), weighted())
    batches = list(RowStream(dataset, 1, Cursor(), max_epochs=1).batches(BatchShape(3, 2, rows, WIDTH)))
    kept = [(number, *pair) for number, pair in enumerate(lengths, 1) if min(pair) > 0 and max(pair) <= WIDTH]
    assert sorted(pair for batch in batches for pair in unpack(batch.rows)) == kept
    assert {batch.rows.shape for batch in batches} == {(2, 3, rows, len(Plane), WIDTH)}
    assert sum(batch.target_tokens for batch in batches) == sum(pair[2] for pair in kept)


def test_the_workers_shares_make_up_each_batch_and_all_count_its_tokens(monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_PAIRS", 16)
    dataset, shape = Dataset(numbered(part_of(50)), weighted()), BatchShape(2, 6, 1, WIDTH)
    whole = RowStream(dataset, 1, Cursor(), max_epochs=3).batches(shape)
    workers = [RowStream(dataset, 1, Cursor(), max_epochs=3).batches(shape, index, 3) for index in range(3)]
    for batch, *shares in zip(whole, *workers, strict=True):
        is_used = batch.rows[..., Plane.TARGET_SEGMENTS, :].any(axis=-1)
        joined = np.concatenate([share.rows for share in shares])
        np.testing.assert_array_equal(joined[is_used], batch.rows[is_used])
        assert not joined[~is_used][:, : Plane.DROPOUT_KEY].any()
        assert {(s.source_tokens, s.target_tokens, s.cursor) for s in shares} == {
            (batch.source_tokens, batch.target_tokens, batch.cursor)
        }


def test_a_cursor_resumes_anywhere_across_blocks_and_epochs(monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_PAIRS", 16)
    dataset = Dataset(numbered(part_of(30), part_of(20, 100)), weighted())
    whole = RowStream(dataset, 1, Cursor(), max_epochs=3).take(80)
    assert set(Counter(unpack(whole)).values()) == {3}
    walker = RowStream(dataset, 1, Cursor(), max_epochs=3)
    while not walker.is_finished:
        done = walker.cursor.rows_taken
        np.testing.assert_array_equal(RowStream(dataset, 1, walker.cursor, 3).take(80 - done), whole[done:])
        walker.take(3)


def test_each_seed_and_epoch_has_its_own_order():
    dataset = Dataset(numbered(part_of(50)), weighted())
    assert len({tuple(dataset.epoch_order(seed, epoch)) for seed in (1, 2) for epoch in (0, 1)}) == 4


def test_corpora_mix_as_their_weights_say():
    dataset = Dataset(numbered(part_of(40), part_of(360, 1000)), weighted(3, 1))
    numbers = [pair[0] for pair in unpack(RowStream(dataset, 1, Cursor(), max_epochs=4).take(1000))]
    small, large = (Counter(n for n in numbers if (n < 1000) == is_small) for is_small in (True, False))
    assert (small.total(), large.total()) == (1200, 400)
    assert set(small.values()) == {30}
    assert len(large) == 360  # none comes twice before all have come once
    assert np.mean(np.array(numbers[:200]) < 1000) == pytest.approx(0.75, abs=0.1)


def test_a_tiny_corpus_with_a_large_weight_is_seeded_rarely_and_still_comes_in_whole_passes(monkeypatch):
    seeds = []
    monkeypatch.setattr("tfmp.data.dataset.seeded", lambda *entropy: seeds.append(entropy) or seeded(*entropy))
    dataset = Dataset(numbered(part_of(10), part_of(20_000, 100)), weighted(1e308, 1e308))
    tiny = np.concatenate([dataset._draw(0, 1, epoch * 10_005, 10_005) for epoch in (0, 1)])
    assert len(seeds) < 6
    assert (np.sort(tiny.reshape(-1, 10)) == np.arange(10)).all()
    assert len({tuple(one_pass) for one_pass in tiny.reshape(-1, 10)}) > 1900
    assert (dataset.epoch_order(1, 0) < 10).sum() == 10_005


def test_synthetic_sentences_are_repeatable_valid_and_pack_well():
    first, second = (RowStream(synthetic_dataset(500, 128), 1, Cursor()).take(200) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    real = first[:, Plane.TARGET_SEGMENTS] > 0
    assert real.mean() > 0.9
    ids = first[:, Plane.TARGET_IDS][real]
    assert ids.min() == 4 and ids.max() < 500
