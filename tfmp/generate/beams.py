"""One position of beam search, for sentences that each stand at a position of their own."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from tfmp.engines.base import Group, Tensor
from tfmp.generate import constraints
from tfmp.generate.shortlists import Sampling, drawn, likeliest, pick
from tfmp.kernels.tensors import MASKED, shape_of, to_float32


@dataclass(frozen=True)
class Search:
    beams: int
    start_id: int
    end_id: int
    length_penalty: float
    early_stop: bool = False  # end a sentence once `beams` have ended, whatever is still alive
    banned_ids: tuple[int, ...] = ()
    sampling: Sampling | None = None  # with one beam
    renormalizes: bool = False  # the other tokens share the probability of the banned ones
    opening: int = 0  # tokens that every prefix begins with, such as a language's, which are given and cost nothing
    terms: tuple[int, int] | None = None  # if each request has terms that must be written: their count and length
    other_ends: tuple[int, ...] = ()  # which count as the end token
    line_ends: tuple[int, ...] = ()  # the end token follows each of these, at no cost


class Requests(NamedTuple):
    """A row for each sentence."""

    source_ids: Tensor  # padded with -1
    limits: Tensor  # on the translation's length, end token included; 0 marks an unused row
    prefixes: Tensor  # the ids that it must begin with, padded with -1 to the capacity for a translation
    keys: Tensor  # which decide its random draws
    terms: tuple[Tensor, ...] = ()  # with `Search.terms`, one tensor of their ids, padded with -1


class Found(NamedTuple):
    """Each sentence's hypotheses that have ended, best first. Unused ones have length 0."""

    ids: Tensor
    lengths: Tensor
    log_probabilities: Tensor
    scores: Tensor
    is_cut: Tensor  # whether a hypothesis that had not ended at the limit was ahead
    is_finite: Tensor  # whether the predictor's answers all were


class Beams(NamedTuple):
    requests: Requests
    positions: Tensor
    is_active: Tensor
    alive: Group
    found: Found


def start_beams(requests: Requests, search: Search) -> Beams:
    sentences, capacity = shape_of(requests.prefixes)
    no_ids = ops.zeros((sentences, search.beams, capacity), "int32")
    zeros = ops.zeros((sentences, search.beams), "int32")
    impossible, never = to_float32(zeros) + MASKED, requests.limits < 0
    alive = {
        "ids": no_ids,
        "last": zeros + search.start_id,
        # Only the first beam starts, or all would make the same choices.
        "log_probabilities": ops.where(ops.arange(search.beams) > 0, impossible, 0.0),
    }
    if search.terms:
        alive["progress"] = ops.zeros((sentences, search.beams, search.terms[0]), "int32")
    found = Found(no_ids, zeros, impossible, impossible, never, ops.logical_not(never))
    return Beams(requests, zeros[:, 0], requests.limits > 0, alive, found)


def extend_beams(before: Beams, log_probabilities: Tensor, search: Search) -> tuple[Beams, Tensor]:
    """Also gives the beam that each live hypothesis came from.

    A hypothesis ends when the end token is among its sentence's best `beams` candidates. A sentence is done when
    `beams` have ended and no live one can still beat the best of them; one beam is greedy search.
    """
    beams, limits, was_active, lengths = search.beams, before.requests.limits, before.is_active, before.positions + 1

    def penalty(tokens: Tensor) -> Tensor:
        return ops.power(to_float32(ops.maximum(tokens, 1)), search.length_penalty)

    log_probabilities = _with_one_end(log_probabilities, before, search)
    if search.renormalizes and search.banned_ids:
        allowed = ops.logsumexp(_without_banned(log_probabilities, search), axis=-1, keepdims=True)
        log_probabilities = ops.where(log_probabilities > allowed, 0.0, log_probabilities - allowed)
    if search.opening:
        is_given = ops.repeat(before.positions < search.opening, beams)[:, None]
        log_probabilities = ops.where(is_given, log_probabilities * 0, log_probabilities)  # which keeps a NaN
    candidates, parents, best_unended = _best_candidates(log_probabilities, before, search)
    is_now = ops.equal(ops.arange(shape_of(before.alive["ids"])[2], dtype="int32"), before.positions[:, None, None])
    candidates["ids"] = ops.where(is_now, candidates["last"][..., None], pick(before.alive["ids"], parents))
    totals, is_end = candidates["log_probabilities"], ops.equal(candidates["last"], search.end_id)

    ends = ops.logical_and(ops.logical_and(is_end, totals > MASKED / 2)[:, :beams], was_active[:, None])
    scores = ops.where(ends, totals[:, :beams] / penalty(lengths)[:, None], MASKED)
    newly_ended = (candidates["ids"][:, :beams], ops.cast(ends, "int32") * lengths[:, None], totals[:, :beams], scores)
    pooled = [ops.concatenate(both, axis=1) for both in zip(before.found, newly_ended, strict=False)]
    best = ops.top_k(pooled[-1], beams)[1]
    ids, ended_lengths, ended_totals, scores = (pick(each, best) for each in pooled)
    is_ahead = best_unended > MASKED / 2 if search.sampling else best_unended / penalty(lengths) > scores[:, 0]
    is_at_limit = ops.logical_and(was_active, lengths >= limits)
    is_cut = before.found.is_cut if search.terms else ops.where(is_at_limit, is_ahead, before.found.is_cut)
    # One value that is not finite makes all of a row's log-probabilities so.
    is_broken = ops.any(ops.reshape(ops.isnan(log_probabilities[:, search.end_id]), (-1, beams)), axis=1)
    is_finite = ops.logical_and(before.found.is_finite, ops.logical_not(ops.logical_and(is_broken, was_active)))

    candidates["log_probabilities"] = ops.where(is_end, MASKED, totals)
    priorities = candidates["log_probabilities"]
    if search.terms:  # they are in the order of their priority already
        priorities = ops.where(priorities > MASKED / 2, -to_float32(ops.arange(2 * beams)), MASKED)
    going_on = ops.top_k(priorities, beams)[1]
    alive = {key: pick(value, going_on) for key, value in candidates.items()}
    is_open = ended_lengths[:, -1] < 1
    if search.terms:  # few can end, so only their scores decide
        is_open = ops.max(alive["log_probabilities"], axis=1) / penalty(limits) > scores[:, 0]
    elif beams > 1 and not search.early_stop:
        # A log-probability can only fall, so the best that can come of it is this at the full length.
        is_open = ops.logical_or(is_open, alive["log_probabilities"][:, 0] / penalty(limits) > scores[:, 0])
    is_active = ops.all(ops.stack([was_active, is_open, is_finite, lengths < limits]), axis=0)
    found = Found(ids, ended_lengths, ended_totals, scores, is_cut, is_finite)
    positions = ops.where(is_active, lengths, before.positions)
    return Beams(before.requests, positions, is_active, alive, found), pick(parents, going_on)


def _with_one_end(log_probabilities: Tensor, before: Beams, search: Search) -> Tensor:
    ids = np.arange(log_probabilities.shape[-1])
    if search.other_ends:
        ends = ops.take(log_probabilities, np.array([search.end_id, *search.other_ends], np.int32), axis=1)
        end = (ops.logsumexp if search.sampling else ops.max)(ends, axis=1, keepdims=True)
        others = ops.where(np.isin(ids, search.other_ends), MASKED, log_probabilities)
        log_probabilities = ops.where(ids == search.end_id, end, others)
    if search.line_ends:
        ends_line = ops.convert_to_tensor(np.isin(ids, search.line_ends))
        has_ended = ops.take(ends_line, ops.reshape(before.alive["last"], (-1, 1)), axis=0)
        is_first = ops.repeat(ops.equal(before.positions, 0), search.beams)[:, None]
        going_on = ops.where(ops.logical_and(is_first, ends_line), MASKED, log_probabilities)
        log_probabilities = ops.where(has_ended, np.where(ids == search.end_id, 0, MASKED).astype(np.float32), going_on)
    return log_probabilities


def _best_candidates(log_probabilities: Tensor, before: Beams, search: Search) -> tuple[Group, Tensor, Tensor]:
    """Twice `beams` candidates, so that `beams` go on even if every hypothesis could end; their parents; and the best
    log-probability of going on, whatever the limit.
    """
    requests, positions, beams = before.requests, before.positions, search.beams
    forced = ops.where(
        positions + 1 >= requests.limits, search.end_id, pick(requests.prefixes, positions[:, None])[:, 0]
    )
    free = _shortlist(log_probabilities, before, search)
    if search.terms:
        wanted = constraints.next_tokens(_terms(before, search), before.alive["progress"])
        free = ops.concatenate(
            [free, ops.reshape(ops.where(wanted < 0, search.end_id, wanted), (-1, search.terms[0]))], 1
        )
    count = free.shape[1] + 1  # the last is the token that a prefix or the limit forces, if any
    tokens = ops.concatenate([free, ops.repeat(ops.maximum(forced, 0), beams)[:, None]], axis=1)
    totals = (
        ops.reshape(pick(log_probabilities, tokens), (-1, beams, count)) + before.alive["log_probabilities"][..., None]
    )
    tokens = ops.reshape(tokens, (-1, beams, count))
    is_end, is_forced = ops.equal(tokens, search.end_id), ops.arange(count, dtype="int32") >= count - 1
    if search.banned_ids:  # a beam as wide as the vocabulary shortlists them all the same
        is_banned = ops.any(ops.equal(tokens[..., None], np.array(search.banned_ids, np.int32)), axis=-1)
        totals = ops.where(ops.logical_and(is_banned, ops.logical_not(is_forced)), MASKED, totals)
    best_unended = ops.max(ops.where(ops.logical_or(is_end, is_forced), MASKED, totals), axis=(1, 2))
    is_empty = ops.logical_and(is_end, ops.equal(positions, search.opening)[:, None, None])  # as no translation is
    is_barred = ops.logical_or(ops.not_equal(is_forced, (forced >= 0)[:, None, None]), is_empty)
    if search.terms:
        is_early = ops.logical_and(is_end, ops.any(wanted >= 0, axis=-1, keepdims=True))
        is_repeat = ops.logical_and(constraints.repeats(tokens), ops.logical_not(is_forced))
        is_barred = ops.logical_or(is_barred, ops.logical_or(is_early, is_repeat))
    totals, others = ops.reshape(ops.where(is_barred, MASKED, totals), (-1, beams * count)), {}
    if search.terms:
        progress = constraints.progress_after(tokens, _terms(before, search), before.alive["progress"])
        progress = ops.reshape(progress, (-1, beams * count, search.terms[0]))
        places = ops.top_k(constraints.priorities(totals, progress), 2 * beams)[1]
        best, others = pick(totals, places), {"progress": pick(progress, places)}
    else:
        best, places = ops.top_k(totals, 2 * beams)
    last = pick(ops.reshape(tokens, (-1, beams * count)), places)
    return {"last": last, "log_probabilities": best, **others}, places // count, best_unended


def _terms(before: Beams, search: Search) -> Tensor:
    assert search.terms is not None
    return ops.reshape(before.requests.terms[0], (-1, *search.terms))


def _without_banned(log_probabilities: Tensor, search: Search) -> Tensor:
    is_banned = np.isin(np.arange(log_probabilities.shape[-1]), search.banned_ids)
    return log_probabilities + np.where(is_banned, MASKED, 0).astype(np.float32)


def _shortlist(log_probabilities: Tensor, before: Beams, search: Search) -> Tensor:
    ids = np.arange(log_probabilities.shape[-1])
    if search.banned_ids:
        log_probabilities = _without_banned(log_probabilities, search)
    if search.sampling is None:
        return likeliest(log_probabilities, search.beams + 1)
    is_empty = ops.logical_and(ids == search.end_id, ops.equal(before.positions, search.opening)[:, None])
    return drawn(
        ops.where(is_empty, MASKED, log_probabilities), before.requests.keys, before.positions, search.sampling
    )
