import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfmp.generate.batching import Batcher, Job, usual_limit


def jobs_of(lengths):
    return [Job([7] * length, [], index, usual_limit(length)) for index, length in enumerate(lengths)]


@given(st.lists(st.integers(1, 300), max_size=200), st.integers(1, 40), st.booleans())
def test_every_job_is_in_one_batch_that_has_room_for_it(lengths, most_slots, has_few_shapes):
    jobs, seen = jobs_of(lengths), []
    for batch in Batcher(most_slots, 4, 512, has_few_shapes).batches(jobs):
        source_ids, limits, prefixes, keys = batch.arrays
        count = len(batch.members)
        assert keys[:count].tolist() == batch.members and not limits[count:].any()
        assert (source_ids[:count] >= 0).sum(axis=1).tolist() == [lengths[index] for index in batch.members]
        assert 1 <= batch.intake <= batch.slots <= most_slots and limits.max() <= prefixes.shape[1]
        seen += batch.members
    assert sorted(seen) == list(range(len(jobs)))


@pytest.mark.parametrize("count", [1000, 50_000])
def test_three_shapes_serve_any_number_of_lines_of_up_to_128_tokens(count):
    batches = Batcher(128, 4, 16_384, True).batches(jobs_of([1 + index % 128 for index in range(count)]))
    assert len({(*(array.shape for array in batch.arrays), batch.slots) for batch in batches}) == 3


def test_a_few_long_lines_get_a_narrow_batch():
    long, short = Batcher(128, 4, 16_384, True).batches(jobs_of([40] * 10 + [12] * 990))
    assert (long.slots, len(long.members), short.slots) == (32, 32, 128)


def test_a_retry_takes_a_shape_that_is_compiled_already_if_that_has_room():
    def sizes(length, *compiled):
        batches = Batcher(128, 4, 16_384, True, None, compiled).batches([Job([7] * length, [], 0, 128)] * 600)
        return [(batch.sizes, len(batch.members)) for batch in batches]

    assert sizes(9, (128, 32, 74), (32, 64, 138)) == [((32, 64, 138), 512), ((32, 64, 138), 88)]
    assert sizes(9, (256, 32, 138)) == sizes(9)  # more slots than are allowed
    assert sizes(40, (32, 32, 138)) == sizes(40) == [((128, 64, 138), 600)]


def test_one_retried_line_takes_the_smallest_compiled_shape():
    (batch,) = Batcher(128, 4, 16_384, True, None, [(4, 32, 138), (128, 32, 138)]).batches([Job([7], [], 0, 128)])
    assert batch.sizes == (4, 32, 138)


def test_the_output_limit_neither_widens_the_sources_nor_lifts_the_memory_bound():
    batcher = Batcher(128, 4, 2048, True)
    (roomy,) = batcher.batches([Job([7] * 8, [], 0, 8192)])
    assert roomy.arrays[0].shape[1] == 32
    assert {batch.slots for batch in batcher.batches([Job([7] * 512, [], 0, 21)] * 200)} == {3}
