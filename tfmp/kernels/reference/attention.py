"""Multi-head attention within the sentences of packed rows."""

from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import Dropout, Tensor, Visibility
from tfmp.kernels.reference.dropout import drop
from tfmp.kernels.tensors import MASKED, shape_of, to_float32


def attention_mask(visibility: Visibility) -> Tensor:
    visible = ops.equal(visibility.query_segments[:, None, :, None], visibility.key_segments[:, None, None, :])
    if not visibility.causal:
        return visible
    slots = ops.arange(shape_of(visibility.key_segments)[1], dtype="int32")
    return ops.logical_and(visible, slots[:, None] >= slots[None, :])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor,
    dropout: Dropout | None = None,
    position_bias: Tensor | None = None,
) -> Tensor:
    """Inputs are [slots, rows, hidden], and the mask broadcasts to [rows, heads, queries, keys].

    With slots first, rows and heads merge into one batch dimension, so the matmuls need no transposed
    copies. The query must already be scaled, which keeps fp16 scores in range.
    """
    dtype, (queries, rows, hidden), keys = query.dtype, shape_of(query), shape_of(key)[0]
    by_row, merged = (rows, heads, queries, keys), (rows * heads, queries, keys)

    def overlaps(left: Tensor, right: Tensor) -> Tensor:
        return to_float32(ops.reshape(ops.einsum("qnd,knd->nqk", left, right), by_row))

    # The mask is an argument because, when recomputing, JAX traces this again after a closure's would be gone.
    @ops.custom_gradient
    def attended(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *biases: Tensor) -> Any:
        # Kept in 16 bits and out of XLA's sight, which then makes the softmax one kernel.
        softmax = ops.softmax(ops.where(mask, sum(biases, overlaps(query, key)), MASKED))
        (probabilities,) = bridge.optimization_barrier(ops.cast(softmax, dtype))
        weights = drop(probabilities, dropout)
        context = ops.einsum("nqk,knd->qnd", ops.reshape(weights, merged), value)

        def gradient(upstream: Tensor) -> tuple[Tensor | None, ...]:
            common = ops.transpose(ops.sum(to_float32(upstream) * to_float32(context), axis=-1))
            d_scores = to_float32(weights) * overlaps(upstream, value)
            d_scores -= to_float32(probabilities) * ops.reshape(common, (rows, heads, queries, 1))
            d_biases = [ops.sum(d_scores, axis=0) for _ in biases]
            d_scores = ops.reshape(ops.cast(d_scores, dtype), merged)
            return (
                ops.einsum("nqk,knd->qnd", d_scores, key),
                ops.einsum("nqk,qnd->knd", d_scores, query),
                ops.einsum("nqk,qnd->knd", ops.reshape(weights, merged), upstream),
                None,
                *d_biases,
            )

        return context, gradient

    split = (ops.reshape(x, (shape_of(x)[0], rows * heads, hidden // heads)) for x in (query, key, value))
    biases = [] if position_bias is None else [_for_each_pair(position_bias, queries)]
    return ops.reshape(attended(*split, mask, *biases), (queries, rows, hidden))


def _for_each_pair(line: Tensor, width: Any) -> Tensor:
    """[heads, queries, keys]. Repeating the line of all offsets, and cutting it one shorter, shifts each row."""
    heads = line.shape[0]
    repeated = ops.reshape(ops.broadcast_to(line[:, None, :], (heads, width, 2 * width)), (heads, -1))
    shifted = ops.reshape(repeated[:, : width * (2 * width - 1)], (heads, width, 2 * width - 1))
    return shifted[:, :, width - 1 :]


def swap_rows_and_slots(x: Tensor) -> Tensor:
    return ops.transpose(x, (1, 0, 2))
