"""R-Drop (Liang et al., 2021): each row runs twice with different dropout, and the two passes are made to agree."""

from keras import ops

from tfmp.kernels.interface import OutputWeights, Tensor
from tfmp.kernels.output_layer import OfLogits, loss_of_logits, without_padding
from tfmp.kernels.tensors import MASKED, to_float32

_SECOND_PASS = 0x5BD1E995  # any well-mixed bits will do


def both_passes(rows: Tensor, dropout_keys: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and then their copies. A copy's key follows from its row's, so any split of an update agrees."""
    return ops.concatenate([rows, rows]), ops.concatenate([dropout_keys, ops.bitwise_xor(dropout_keys, _SECOND_PASS)])


def disagreement(hidden: Tensor, output: OutputWeights, token_weights: Tensor) -> Tensor:
    """The weighted sum, over the tokens of both passes, of the KL divergence from the other pass's prediction."""

    def of_logits(logits: Tensor, weights: Tensor) -> OfLogits:
        real = ops.reshape(without_padding(to_float32(logits), output, MASKED), (-1, 2, logits.shape[-1]))
        # Each pass's log-sum-exp is added to one divergence and taken from the other, so the logits' gaps suffice.
        probabilities, gaps = ops.softmax(real), real - real[:, ::-1]
        mean_gaps = ops.sum(probabilities * gaps, axis=-1, keepdims=True)

        def gradient(upstream: Tensor) -> Tensor:
            d_real = probabilities - probabilities[:, ::-1] + probabilities * (gaps - mean_gaps)
            return ops.cast(ops.reshape(d_real * (weights * upstream), logits.shape), logits.dtype)

        return ops.sum(mean_gaps * weights), gradient

    by_token = ops.swapaxes(ops.reshape(hidden, (2, -1, hidden.shape[-1])), 0, 1)
    return loss_of_logits(of_logits, by_token, output, (ops.reshape(token_weights, (2, -1, 1, 1))[0],))
