"""Which few tokens a hypothesis may go on with: the likeliest, or one that is drawn at random."""

from dataclasses import dataclass

from keras import ops

from tfmp.kernels.interface import SPREAD, Tensor
from tfmp.kernels.tensors import MASKED, mixed, shape_of, to_float32, unsigned

_BLOCK = 64  # which divides every padded vocabulary


@dataclass(frozen=True)
class Sampling:
    topk: int | None = None
    topp: float | None = None
    temperature: float = 1.0


def likeliest(log_probabilities: Tensor, count: int) -> Tensor:
    """The ids [rows, count]. They lie in the `count` blocks with the highest maxima, so only those are ranked."""
    blocks, rest = divmod(log_probabilities.shape[-1], _BLOCK)
    if rest or blocks <= 2 * count:
        return ops.top_k(log_probabilities, min(count, log_probabilities.shape[-1]))[1]
    by_block = ops.reshape(log_probabilities, (-1, blocks, _BLOCK))
    best_blocks = ops.top_k(ops.max(by_block, axis=-1), count)[1]
    places = ops.top_k(ops.reshape(pick(by_block, best_blocks), (-1, count * _BLOCK)), count)[1]
    return pick(best_blocks, places // _BLOCK) * _BLOCK + places % _BLOCK


def drawn(log_probabilities: Tensor, keys: Tensor, positions: Tensor, sampling: Sampling) -> Tensor:
    """One id [rows, 1]. The temperature applies first, then top-k, and then top-p within those."""
    logits = (log_probabilities - ops.max(log_probabilities, axis=-1, keepdims=True)) / sampling.temperature
    ids = ops.arange(logits.shape[-1], dtype="int32")[None, :]
    if is_ranked := bool(sampling.topk or sampling.topp):
        ids = likeliest(log_probabilities, min(sampling.topk or logits.shape[-1], logits.shape[-1]))
        logits = pick(logits, ids)
    if sampling.topp:
        weights = ops.exp(logits)
        is_kept = ops.cumsum(weights, axis=-1) - weights < sampling.topp * ops.sum(weights, axis=-1, keepdims=True)
        logits = ops.where(is_kept, logits, MASKED)
    # The largest of logits plus Gumbel noise is a draw. Unlike a walk along their running sum, it hardly ever changes
    # with the rounding that another batch brings.
    places = ops.cast(ops.argmax(logits + _gumbel_noise(keys, positions, ids), axis=-1), "int32")[:, None]
    return pick(ids, places) if is_ranked else places


def _gumbel_noise(keys: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
    def spread(numbers: Tensor) -> Tensor:
        return ops.cast(numbers, "uint32") * unsigned(SPREAD)

    of_row = mixed(ops.cast(keys, "uint32") + spread(positions))
    bits = mixed(of_row[:, None] + spread(ids))
    uniform = (to_float32(ops.cast(ops.right_shift(bits, unsigned(9)), "int32")) + 0.5) / 2**23
    return -ops.log(-ops.log(uniform))


def pick(values: Tensor, indices: Tensor) -> Tensor:
    """`values[row, indices[row, k]]`."""
    rows, count, *rest = shape_of(values)
    flat = indices + ops.arange(rows, dtype="int32")[:, None] * count
    return ops.take(ops.reshape(values, (rows * count, *rest)), flat, axis=0)
