"""Beam search as one loop on the device, over any function that gives next-token log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras import ops

from tfmp.engines.base import Group
from tfmp.kernels.interface import Tensor
from tfmp.kernels.tensors import MASKED, to_float32

# (ids [sentences, beams], state, position) to (log-probabilities [sentences * beams, vocabulary], state)
NextToken = Callable[[Tensor, Group, Tensor], tuple[Tensor, Group]]


@dataclass(frozen=True)
class Search:
    beams: int
    length: int  # of the output buffer
    start_id: int
    end_id: int
    length_penalty: float
    early_stop: bool = False  # end a sentence once `beams` have ended, whatever is still alive


def beam_search(next_token: NextToken, state: Group, limits: Tensor, search: Search) -> Group:
    """Each sentence's hypotheses, best first: `ids`, `lengths`, `log_probabilities` and `scores`.

    A hypothesis ends when the end token is among its sentence's best `beams` candidates. A sentence is done when
    `beams` have ended and no live one can still beat the best of them; one beam is greedy search. `limits` bounds
    each sentence's length, end token included, and `is_cut` says where a hypothesis that had not ended there was
    ahead. A limit of 0 marks an unused row. Unused hypotheses have length 0.
    """
    sentences, beams, length = limits.shape[0], search.beams, search.length
    slots = ops.arange(length, dtype="int32")
    no_ids = ops.zeros((sentences, beams, length), "int32")
    impossible = ops.full((sentences, beams), MASKED, "float32")

    def penalty(tokens: Tensor) -> Tensor:
        return ops.power(to_float32(ops.maximum(tokens, 1)), search.length_penalty)

    def is_active(position: Tensor, alive: Group, ended: Group) -> Tensor:
        is_open = ended["lengths"][:, -1] < 1
        if beams > 1 and not search.early_stop:
            # A log-probability can only fall, so the best that can come of it is this at the full length.
            is_open = ops.logical_or(
                is_open, alive["log_probabilities"][:, 0] / penalty(limits) > ended["scores"][:, 0]
            )
        return ops.logical_and(is_open, position < limits)

    def extend(position: Tensor, alive: Group, ended: Group, is_cut: Tensor, state: Group) -> Any:
        was_active = is_active(position, alive, ended)
        log_probabilities, state = next_token(alive["last"], state, position)
        candidates, parents, best_unended = _best_candidates(log_probabilities, alive, position, limits, search)
        candidates["ids"] = ops.where(
            ops.equal(slots, position), candidates["last"][..., None], _pick(alive["ids"], parents)
        )
        totals, is_end = candidates["log_probabilities"], ops.equal(candidates["last"], search.end_id)

        ends = ops.logical_and(is_end[:, :beams], totals[:, :beams] > MASKED / 2)
        ends = ops.logical_and(ends, was_active[:, None])
        newly_ended = {
            "ids": candidates["ids"][:, :beams],
            "lengths": ops.cast(ends, "int32") * (position + 1),
            "log_probabilities": totals[:, :beams],
            "scores": ops.where(ends, totals[:, :beams] / penalty(position + 1), MASKED),
        }
        pooled = {key: ops.concatenate([ended[key], newly_ended[key]], axis=1) for key in ended}
        best = ops.top_k(pooled["scores"], beams)[1]
        ended = {key: _pick(value, best) for key, value in pooled.items()}
        is_ahead = best_unended / penalty(position + 1) > ended["scores"][:, 0]
        is_cut = ops.where(ops.logical_and(was_active, position + 1 >= limits), is_ahead, is_cut)

        candidates["log_probabilities"] = ops.where(is_end, MASKED, totals)
        going_on = ops.top_k(candidates["log_probabilities"], beams)[1]
        alive = {key: _pick(value, going_on) for key, value in candidates.items()}
        if beams > 1:
            order = _flat_indices(_pick(parents, going_on), beams)
            state = {key: ops.take(value, order, axis=0) for key, value in state.items()}
        return position + 1, alive, ended, is_cut, state

    alive = {
        "ids": no_ids,
        "last": ops.full((sentences, beams), search.start_id, "int32"),
        # Only the first beam starts, or all would make the same choices.
        "log_probabilities": ops.where(ops.arange(beams) > 0, impossible, 0.0),
    }
    ended = {"ids": no_ids, "lengths": no_ids[..., 0], "log_probabilities": impossible, "scores": impossible}
    start = (ops.zeros((), "int32"), alive, ended, ops.zeros((sentences,), "bool"), state)
    _, _, ended, is_cut, _ = ops.while_loop(lambda *carried: ops.any(is_active(*carried[:3])), extend, start)
    return {**ended, "is_cut": is_cut}


def _best_candidates(
    log_probabilities: Tensor, alive: Group, position: Tensor, limits: Tensor, search: Search
) -> tuple[Group, Tensor, Tensor]:
    """Twice `beams` candidates, so that `beams` go on even if every hypothesis could end; their parents; and the best
    log-probability of going on, whatever the limit.
    """
    sentences, vocabulary = limits.shape[0], log_probabilities.shape[-1]
    totals = ops.reshape(log_probabilities, (sentences, search.beams, vocabulary))
    totals = totals + alive["log_probabilities"][..., None]
    is_end = ops.equal(ops.arange(vocabulary, dtype="int32"), search.end_id)
    # A translation is never empty, and at the limit it must end.
    is_banned = ops.where(is_end, ops.equal(position, 0), (position + 1 >= limits)[:, None, None])
    best, indices = ops.top_k(ops.reshape(ops.where(is_banned, MASKED, totals), (sentences, -1)), 2 * search.beams)
    best_unended = ops.max(ops.where(is_end, MASKED, totals), axis=(1, 2))
    return {"last": indices % vocabulary, "log_probabilities": best}, indices // vocabulary, best_unended


def _flat_indices(indices: Tensor, per_sentence: int) -> Tensor:
    return ops.reshape(indices + ops.arange(indices.shape[0], dtype="int32")[:, None] * per_sentence, (-1,))


def _pick(values: Tensor, indices: Tensor) -> Tensor:
    """`values[s, indices[s, k]]`, with a shape that stays static in TensorFlow's loop."""
    rest = tuple(values.shape[2:])
    picked = ops.take(ops.reshape(values, (-1, *rest)), _flat_indices(indices, values.shape[1]), axis=0)
    return ops.reshape(picked, (*indices.shape, *rest))
