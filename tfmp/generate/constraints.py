"""Makes a search write given terms, by dynamic beam allocation (Post and Vilar, 2018).

A hypothesis counts the tokens of each term that it has written. Those with the same total compete only with each
other, so one that has paid for a rare word is not pushed out by those that have yet to.
"""

from keras import ops

from tfmp.kernels.interface import Tensor
from tfmp.kernels.tensors import MASKED, to_float32

_MOST_TOKENS = 1024.0


def next_tokens(terms: Tensor, progress: Tensor) -> Tensor:
    """[sentences, beams, terms], and -1 for a term that is written. `terms` are ids, with a -1 after each."""
    is_next = ops.equal(progress[..., None], ops.arange(terms.shape[-1], dtype="int32"))
    return ops.sum(ops.where(is_next, terms[:, None], 0), axis=-1)


def progress_after(tokens: Tensor, terms: Tensor, progress: Tensor) -> Tensor:
    """[sentences, beams, candidates, terms]. A term that is broken off must begin again."""
    wanted, progress, tokens = next_tokens(terms, progress)[:, :, None], progress[:, :, None], tokens[..., None]
    afresh = ops.cast(ops.equal(tokens, terms[:, None, None, :, 0]), "int32")
    return ops.where(wanted < 0, progress, ops.where(ops.equal(tokens, wanted), progress + 1, afresh))


def repeats(tokens: Tensor) -> Tensor:
    """Whether each candidate is one that comes before it."""
    places = ops.arange(tokens.shape[-1], dtype="int32")
    return ops.any(
        ops.logical_and(ops.equal(tokens[..., None], tokens[..., None, :]), places < places[:, None]), axis=-1
    )


def priorities(totals: Tensor, progress: Tensor) -> Tensor:
    """The best at each total of tokens, from the furthest along; then the second best at each, and so on."""
    written = ops.sum(progress, axis=-1)
    is_ahead = ops.logical_and(ops.equal(written[..., None], written[:, None]), totals[:, None] > totals[..., None])
    ranks = ops.sum(to_float32(is_ahead), axis=-1)
    return ops.where(totals > MASKED / 2, to_float32(written) - ranks * _MOST_TOKENS, MASKED)
