"""Label-smoothed cross-entropy from the log-sum-exp, with no one-hot tensor."""

from typing import Any

from keras import ops

from tfmp.kernels.interface import OutputWeights, Tensor
from tfmp.kernels.tensors import MASKED, add_bias, flatten_rows, to_float32


def logits_of(hidden: Tensor, output: OutputWeights) -> Tensor:
    """[tokens, padded vocabulary], in the dtype of `hidden`."""
    logits = ops.einsum("nd,vd->nv", flatten_rows(hidden), ops.cast(output.table, hidden.dtype))
    return add_bias(logits, output.bias)


def log_probabilities(hidden: Tensor, output: OutputWeights) -> Tensor:
    return ops.log_softmax(without_padding(to_float32(logits_of(hidden, output)), output, MASKED), axis=-1)


def smoothed_loss(
    hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, smoothing: float
) -> Tensor:
    """The weighted sum of the tokens' losses."""
    labels, token_weights = ops.reshape(labels, (-1, 1)), ops.reshape(token_weights, (-1, 1))
    spread = smoothing / output.vocab_size
    logit_sums = ops.stop_gradient(_logit_sums(hidden, output))  # their gradient is part of the one below

    @ops.custom_gradient
    def summed(logits: Tensor) -> Any:
        real = without_padding(to_float32(logits), output, MASKED)
        largest = ops.max(real, axis=-1, keepdims=True)
        log_total = largest + ops.log(ops.sum(ops.exp(real - largest), axis=-1, keepdims=True))
        of_labels = to_float32(ops.take_along_axis(logits, labels, axis=1))
        losses = log_total - (1 - smoothing) * of_labels - spread * logit_sums

        def gradient(upstream: Tensor) -> Tensor:
            wanted = ops.where(ops.equal(_ids(output), labels), 1 - smoothing + spread, spread)
            d_logits = ops.exp(real - log_total) - without_padding(wanted, output, 0.0)
            return ops.cast(d_logits * (token_weights * upstream), logits.dtype)

        return ops.sum(losses * token_weights), gradient

    return summed(logits_of(hidden, output))


def _logit_sums(hidden: Tensor, output: OutputWeights) -> Tensor:
    """Each token's sum over the real vocabulary, from the table's sum, which saves a pass over the logits."""
    table_sum = ops.sum(output.table[: output.vocab_size], axis=0)
    sums = ops.sum(to_float32(flatten_rows(hidden)) * table_sum, axis=-1, keepdims=True)
    return sums if output.bias is None else sums + ops.sum(output.bias[: output.vocab_size])


def without_padding(x: Tensor, output: OutputWeights, filler: float) -> Tensor:
    if output.vocab_size == output.table.shape[0]:
        return x
    return ops.where(_ids(output) < output.vocab_size, x, filler)


def _ids(output: OutputWeights) -> Tensor:
    return ops.arange(output.table.shape[0], dtype="int32")[None, :]
