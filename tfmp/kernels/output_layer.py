"""The logits and the reference's loss, and how any loss gets by with the logits of a few tokens at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import LossTerms, OutputWeights, Tensor, tokens_a_chunk
from tfmp.kernels.tensors import MASKED, add_bias, flatten_rows, sum_over_rows, to_float32

# From logits to a loss, and to a function that gives their gradient from the loss's.
OfLogits = tuple[Tensor, Callable[[Tensor], Tensor]]


def logits_of(hidden: Tensor, output: OutputWeights) -> Tensor:
    """[tokens, padded vocabulary], in the dtype of `hidden`."""
    logits = ops.einsum("nd,vd->nv", flatten_rows(hidden), ops.cast(output.table, hidden.dtype))
    return add_bias(logits, output.bias)


def log_probabilities(hidden: Tensor, output: OutputWeights) -> Tensor:
    return ops.log_softmax(_without_padding(to_float32(logits_of(hidden, output)), output, MASKED), axis=-1)


def smoothed_loss(
    hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, smoothing: float
) -> Tensor:
    """The weighted sum of the tokens' losses."""
    spread = smoothing / output.vocab_size

    def of_logits(logits: Tensor, labels: Tensor, token_weights: Tensor, logit_sums: Tensor) -> OfLogits:
        real = _without_padding(to_float32(logits), output, MASKED)
        largest = ops.max(real, axis=-1, keepdims=True)
        log_total = largest + ops.log(ops.sum(ops.exp(real - largest), axis=-1, keepdims=True))
        of_labels = to_float32(ops.take_along_axis(logits, labels, axis=1))
        losses = log_total - (1 - smoothing) * of_labels - spread * logit_sums

        def gradient(upstream: Tensor) -> Tensor:
            wanted = ops.where(ops.equal(_ids(output), labels), 1 - smoothing + spread, spread)
            d_logits = ops.exp(real - log_total) - _without_padding(wanted, output, 0.0)
            return ops.cast(d_logits * (token_weights * upstream), logits.dtype)

        return ops.sum(losses * token_weights), gradient

    logit_sums = ops.stop_gradient(_logit_sums(hidden, output))  # their gradient is part of the one above
    by_token = ops.reshape(labels, (-1, 1)), ops.reshape(token_weights, (-1, 1)), logit_sums
    return _loss_of_logits(of_logits, flatten_rows(hidden), output, by_token)


def disagreement(hidden: Tensor, output: OutputWeights, token_weights: Tensor) -> Tensor:
    """The weighted sum, over the tokens of both passes, of the KL divergence from the other pass's prediction."""

    def of_logits(logits: Tensor, weights: Tensor) -> OfLogits:
        real = ops.reshape(_without_padding(to_float32(logits), output, MASKED), (-1, 2, logits.shape[-1]))
        # Each pass's log-sum-exp is added to one divergence and taken from the other, so the logits' gaps suffice.
        probabilities, gaps = ops.softmax(real), real - real[:, ::-1]
        mean_gaps = ops.sum(probabilities * gaps, axis=-1, keepdims=True)

        def gradient(upstream: Tensor) -> Tensor:
            d_real = probabilities - probabilities[:, ::-1] + probabilities * (gaps - mean_gaps)
            return ops.cast(ops.reshape(d_real * (weights * upstream), logits.shape), logits.dtype)

        return ops.sum(mean_gaps * weights), gradient

    by_token = ops.swapaxes(ops.reshape(hidden, (2, -1, hidden.shape[-1])), 0, 1)
    return _loss_of_logits(of_logits, by_token, output, (ops.reshape(token_weights, (2, -1, 1, 1))[0],))


def by_token_of(hidden: Tensor, labels: Tensor, token_weights: Tensor, terms: LossTerms) -> Any:
    """A row of `hidden` for each token, and the other two in line with it. R-Drop's twins become neighbours."""

    def flat(x: Tensor) -> Tensor:
        rest = tuple(x.shape[2:])
        return ops.reshape(ops.swapaxes(ops.reshape(x, (2, -1, *rest)), 0, 1) if terms.rdrop_weight else x, (-1, *rest))

    return flat(hidden), (flat(labels), flat(token_weights))


def _loss_of_logits(
    of_logits: Callable[..., OfLogits], hidden: Tensor, output: OutputWeights, by_token: tuple[Tensor, ...]
) -> Tensor:
    """`of_logits(logits, *by_token)`. `hidden` is [tokens, hidden], or [tokens, passes, hidden]."""
    if not _chunk_of(hidden, output):
        return ops.custom_gradient(lambda logits: of_logits(logits, *by_token))(logits_of(hidden, output))

    def forward(table: Tensor, bias: Tensor | None, hidden: Tensor, *by_token: Tensor) -> Any:
        loss, gradient = of_logits(logits_of(hidden, replace(output, table=table, bias=bias)), *by_token)
        return (loss,), (table, hidden, gradient)

    def backward(saved: Any, upstream: Tensor) -> Any:
        table, hidden, gradient = saved
        d_logits = gradient(upstream)
        d_hidden = ops.reshape(ops.matmul(d_logits, ops.cast(table, hidden.dtype)), hidden.shape)
        d_table = to_float32(ops.einsum("nv,nd->vd", d_logits, flatten_rows(hidden)))
        return d_table, None if output.bias is None else sum_over_rows(d_logits), d_hidden, *[None] * len(by_token)

    return summed_loss(forward, backward, output, hidden, by_token)


def summed_loss(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    output: OutputWeights,
    hidden: Tensor,
    by_token: tuple[Tensor, ...],
    amax: tuple[Tensor, ...] = (),
) -> Tensor:
    """As `Bridge.with_gradient`, for a sum over tokens whose inputs are `(table, bias, *amax, hidden, *by_token)`.

    With a large vocabulary, each chunk of tokens is taken forward and back at once, so its logits are never kept.
    """
    inputs, shared = (output.table, output.bias, *amax, hidden, *by_token), 2 + len(amax)
    if not (chunk := _chunk_of(hidden, output)):
        return bridge.with_gradient(forward, backward)(*inputs)[0]
    wanted = [not output.is_frozen, not output.is_frozen and output.bias is not None, *[True] * len(amax)]

    def in_chunks(*inputs: Tensor) -> Any:
        losses: list[Tensor] = []
        d_hidden: list[Tensor] = []
        totals: dict[int, Tensor] = {}
        for start in range(0, inputs[shared].shape[0], chunk):
            first, *others = (x[start : start + chunk] for x in inputs[shared:])
            if start:  # or XLA could work out all chunks' logits first
                first, losses[-1], d_hidden[-1], *held = bridge.optimization_barrier(
                    first, losses[-1], d_hidden[-1], *totals.values()
                )
                totals = dict(zip(totals, held, strict=True))
            (loss,), saved = forward(*inputs[:shared], first, *others)
            gradients = backward(saved, ops.ones((), "float32"))
            losses.append(loss)
            d_hidden.append(gradients[shared])
            for place in (place for place in range(shared) if wanted[place]):
                joined = ops.add if place < 2 else ops.maximum  # an amax's "gradient" is a measurement
                totals[place] = joined(totals[place], gradients[place]) if start else gradients[place]
        return (sum(losses),), (totals, ops.concatenate(d_hidden))

    def scaled(saved: Any, upstream: Tensor) -> Any:
        totals, d_hidden = saved
        d_shared = {place: total * upstream if place < 2 else total for place, total in totals.items()}
        return *map(d_shared.get, range(shared)), d_hidden * ops.cast(upstream, d_hidden.dtype), *[None] * len(by_token)

    return bridge.with_gradient(in_chunks, scaled)(*inputs)[0]


def _chunk_of(hidden: Tensor, output: OutputWeights) -> int | None:
    """None where all tokens fit one."""
    passes = hidden.shape[1] if len(hidden.shape) > 2 else 1
    chunk = tokens_a_chunk(output.table.shape[0], passes * (4 if "32" in str(hidden.dtype) else 2))
    return chunk if chunk and chunk < hidden.shape[0] else None


def _logit_sums(hidden: Tensor, output: OutputWeights) -> Tensor:
    """Each token's sum over the real vocabulary, from the table's sum, which saves a pass over the logits."""
    table_sum = ops.sum(output.table[: output.vocab_size], axis=0)
    sums = ops.sum(to_float32(flatten_rows(hidden)) * table_sum, axis=-1, keepdims=True)
    return sums if output.bias is None else sums + ops.sum(output.bias[: output.vocab_size])


def _without_padding(x: Tensor, output: OutputWeights, filler: float) -> Tensor:
    if output.vocab_size == output.table.shape[0]:
        return x
    return ops.where(_ids(output) < output.vocab_size, x, filler)


def _ids(output: OutputWeights) -> Tensor:
    return ops.arange(output.table.shape[0], dtype="int32")[None, :]
