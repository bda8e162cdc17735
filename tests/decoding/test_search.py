"""Beam search over a table of probabilities, where the right answer can be worked out."""

import itertools

import numpy as np
import pytest
from keras import ops

from tfmp.decoding.search import Search, beam_search

pytestmark = pytest.mark.engine
START, END, A, B = range(4)
# What follows each token. A is likelier at first, and B ends better.
TABLE = np.log(np.array([[1e-9, 1e-9, 0.6, 0.4], [0.25] * 4, [1e-9, 0.4, 0.35, 0.25], [1e-9, 0.9, 0.05, 0.05]], "f"))


def by_last_token(ids, state, position):
    return ops.take(TABLE, ops.reshape(ids, (-1,)), axis=0), state


def eight_words(ids, state, position):
    """The right word has 0.9 and the end token 0.05, until the eighth word is out."""
    early, late = np.log(np.array([[1e-9, 0.05, 0.9, 0.03, 0.02], [1e-9, 0.9, 0.05, 0.03, 0.02]], "f"))
    return ops.tile(ops.where(position < 8, early, late)[None], (ids.shape[0] * ids.shape[1], 1)), state


def raw_search(engine, beams, limits, length_penalty=0.0, next_token=by_last_token):
    options = Search(beams, 12, START, END, length_penalty)
    return engine.fetch(engine.compile(lambda x: beam_search(next_token, {}, x, options))(np.array(limits, "i")))


def search(*arguments, **options):
    found = raw_search(*arguments, **options)
    return [
        [(ids[:length].tolist(), float(score)) for ids, length, score in zip(*sentence, strict=True) if length]
        for sentence in zip(found["ids"], found["lengths"], found["scores"], strict=True)
    ]


def log_probability(ids):
    return sum(TABLE[pair] for pair in itertools.pairwise([START, *ids]))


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
    assert found["ids"][0, 0, : found["lengths"][0, 0]].tolist() == [A] * 8 + [END]
    assert found["is_cut"].tolist() == [False, False, True, False]
