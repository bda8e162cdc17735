"""Search and sampling over a table of probabilities, where the right answer can be worked out."""

import itertools

import numpy as np
import pytest
from keras import ops

from tfmp.generate.beams import Requests, Search
from tfmp.generate.search import search_all
from tfmp.generate.shortlists import Sampling, likeliest
from tfmp.layers.context import DecodeState

pytestmark = pytest.mark.engine
START, END, A, B = range(4)
# What follows each token. A is likelier at first, and B ends better.
TABLE = np.log(np.array([[1e-9, 1e-9, 0.6, 0.4], [0.25] * 4, [1e-9, 0.4, 0.35, 0.25], [1e-9, 0.9, 0.05, 0.05]], "f"))


class Predictor:
    def __init__(self, table_of):
        self._table_of = table_of

    def start(self, sizes):
        return []

    def read_sources(self, source_ids):
        return []

    def next_token(self, ids, positions, states, sizes):
        return self._table_of(ops.reshape(ids, (-1,)), ops.repeat(positions, sizes.beams)), states


def by_last_token(ids, positions):
    return ops.take(TABLE, ids, axis=0)


def eight_words(ids, positions):
    """The right word has 0.9 and the end token 0.05, until the eighth word is out."""
    early, late = np.log(np.array([[1e-9, 0.05, 0.9, 0.03, 0.02], [1e-9, 0.9, 0.05, 0.03, 0.02]], "f"))
    return ops.where(positions[:, None] < 8, early, late)


def raw_search(engine, beams, limits, length_penalty=0.0, table_of=by_last_token, prefix=(), slots=2, **options):
    count, settings = len(limits), Search(beams, START, END, length_penalty, **options)
    prefixes = np.tile(np.array([*prefix, *[-1] * (12 - len(prefix))], "i"), (count, 1))
    requests = Requests(np.zeros((count, 1), "i"), np.array(limits, "i"), prefixes, np.arange(count, dtype="i"))
    run = engine.compile(lambda x: search_all(Predictor(table_of), x, slots, max(1, slots // 4), settings))
    return engine.fetch(run(requests))


def search(*arguments, **options):
    found = raw_search(*arguments, **options)
    return [
        [(ids[:length].tolist(), float(score)) for ids, length, score in zip(*sentence, strict=True) if length]
        for sentence in zip(found.ids, found.lengths, found.scores, strict=True)
    ]


def log_probability(ids):
    return sum(TABLE[pair] for pair in itertools.pairwise([START, *ids]))


@pytest.mark.slow("jax")
def test_one_beam_is_greedy_and_two_find_better(engine):
    assert search(engine, 1, [6]) == [[([A, END], pytest.approx(np.log(0.24)))]]
    assert [ids for ids, _ in search(engine, 2, [6])[0]] == [[B, END], [A, END]]


def test_scores_are_penalised_log_probabilities_in_order_within_each_limit(engine):
    roomy, tight, unused = search(engine, 4, [6, 2, 0], length_penalty=1.0)
    assert len(roomy) == 4
    assert [score for _, score in roomy] == sorted((score for _, score in roomy), reverse=True)
    assert [score for _, score in roomy] == pytest.approx([log_probability(ids) / len(ids) for ids, _ in roomy])
    assert {len(ids) for ids, _ in tight} == {2}
    assert unused == []


@pytest.mark.parametrize(("beams", "length_penalty"), [(1, 1.0), (4, 1.0), (4, 0.0)])
def test_search_goes_on_while_a_live_hypothesis_can_win_and_tells_where_it_had_no_room(engine, beams, length_penalty):
    found = raw_search(engine, beams, [12, 9, 8, 0], length_penalty, eight_words)
    assert found.ids[0, 0, : found.lengths[0, 0]].tolist() == [A] * 8 + [END]
    assert found.is_cut.tolist() == [False, False, True, False]


def test_a_constrained_search_finds_the_likeliest_translation_that_has_every_term(engine):
    wanted = [([B, B], [A, A, B]), ([A, B, A],), ([B] * 7,)]
    terms = np.full((3, 2, 8), -1, "i")
    for row, place in ((row, place) for row, each in enumerate(wanted) for place in range(len(each))):
        terms[row, place, : len(wanted[row][place])] = wanted[row][place]
    limits = np.array([9, 9, 6], "i")
    requests = Requests(np.zeros((3, 1), "i"), limits, np.full((3, 12), -1, "i"), limits, (terms,))
    settings = Search(8, START, END, 0.0, terms=(2, 8))
    found = engine.fetch(engine.compile(lambda x: search_all(Predictor(by_last_token), x, 2, 1, settings))(requests))
    every = [[*ids, END] for length in range(1, 9) for ids in itertools.product((A, B), repeat=length)]
    for row in (0, 1):
        allowed = [ids for ids in every if all(bytes(term) in bytes(ids) for term in wanted[row])]
        assert found.ids[row, 0, : found.lengths[row, 0]].tolist() == max(allowed, key=log_probability)
    assert not found.lengths[2].any()  # which has no room for its term


def test_a_sentence_that_has_ended_is_not_paid_for(engine):
    """Four slots, one sentence of 9 steps and twelve of 2. In batches of four they would take 9 + 2 + 2 + 2 steps."""

    class Counting(Predictor):
        def start(self, sizes):
            return [DecodeState({}, {"steps": ops.zeros((), "float32")}, {})]

        def read_sources(self, source_ids):
            return [{}]

        def next_token(self, ids, positions, states, sizes):
            steps = states[0].cache["steps"] + 1
            table = eight_words(ids, positions)
            is_end = np.arange(5) == END  # the end token tells the time
            return ops.where(is_end, -steps, table), [DecodeState({}, {"steps": steps}, {})]

    limits = np.array([9] + [2] * 12, "i")
    requests = Requests(np.zeros((13, 1), "i"), limits, np.full((13, 12), -1, "i"), limits)
    run = engine.compile(lambda x: search_all(Counting(None), x, 4, 1, Search(1, START, END, 0.0)))
    ended_at = -engine.fetch(run(requests)).log_probabilities[1:, 0] + np.log(0.9)
    assert ended_at.round().tolist() == [2] * 3 + [4] * 3 + [6] * 3 + [8] * 3


@pytest.mark.parametrize("options", [{"beams": 3}, {"beams": 1, "sampling": Sampling(topk=1)}], ids=str)
def test_a_prefix_is_obeyed_and_scored(engine, options):
    ((ids, score), *others), _ = search(engine, limits=[9, 9], prefix=[B, B, A], **options)
    assert (ids, score) == ([B, B, A, END], pytest.approx(log_probability(ids)))
    assert all(ids[:3] == [B, B, A] for ids, _ in others)


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0.5, 0.25, 0.15, 0.1]),
        (Sampling(topk=3), [0.5 / 0.9, 0.25 / 0.9, 0.15 / 0.9, 0]),
        (Sampling(topp=0.7), [2 / 3, 1 / 3, 0, 0]),
        (Sampling(temperature=0.5), np.array([25, 6.25, 2.25, 1]) / 34.5),
    ],
    ids=str,
)
def test_sampled_frequencies_match_the_table_and_positions_are_independent(engine, sampling, shares):
    row = np.log(np.array([1e-9, 1e-9, 0.5, 0.25, 0.15, 0.1], "f"))
    found = raw_search(
        engine, 1, [3] * 8000, 0.0, lambda ids, _: ops.take(row[None], ids * 0, axis=0), slots=512, sampling=sampling
    )
    pairs = np.bincount((found.ids[:, 0, 0] - 2) * 4 + found.ids[:, 0, 1] - 2, minlength=16) / 8000
    expected = np.outer(shares, shares).ravel()
    assert (np.abs(pairs - expected) <= 4 * np.sqrt(expected / 8000)).all()
    assert found.is_cut.all()


def test_the_likeliest_tokens_are_found_through_their_blocks():
    values = np.random.default_rng(0).standard_normal((50, 64 * 30), np.float32)
    values[0, 70:75] += 9  # all in one block
    assert np.array_equal(likeliest(ops.convert_to_tensor(values), 5), np.argsort(-values)[:, :5])


@pytest.mark.slow("jax")
def test_top_1_takes_one_of_tied_tokens_and_a_wide_beam_takes_no_banned_one(engine):
    def tied(ids, positions):
        return ops.take(np.log(np.array([[1e-9, 0.1, 0.45, 0.45]], "f")), ids * 0, axis=0)

    found = raw_search(engine, 1, [9] * 8, 0.0, tied, sampling=Sampling(topk=1))
    assert (found.ids[:, 0, :8] == A).all()
    (hypotheses,) = search(engine, 6, [4], banned_ids=(B,))
    assert hypotheses and not any(B in ids for ids, _ in hypotheses)
