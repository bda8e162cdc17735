"""The reference kernels, which run on every engine, device and shape."""

from dataclasses import replace

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import (
    Activation,
    DenseWeights,
    Dropout,
    Kernels,
    NormWeights,
    OutputWeights,
    Projections,
    Scoring,
    Tensor,
    Visibility,
)
from tfmp.kernels.reference.activation import activate
from tfmp.kernels.reference.attention import attend, attention_mask, swap_rows_and_slots
from tfmp.kernels.reference.dropout import drop
from tfmp.kernels.reference.loss import smoothed_loss
from tfmp.kernels.reference.norm import normalize
from tfmp.kernels.tensors import add_bias, project, to_float32


class ReferenceKernels(Kernels):
    """Attention needs slots first, so every kernel swaps rows and slots on the way in and out.

    The compiler cancels each swap against its neighbour's, and none is left to run.
    """

    leans_on_xla_fusion = True

    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        product = project(x, layer.kernel)
        return add_bias(product, layer.bias) if biased else product

    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        wide = add_bias(project(swap_rows_and_slots(x), inner.kernel), inner.bias)
        return swap_rows_and_slots(project(activate(wide, activation, _slots_first(dropout)), outer.kernel))

    def attention(
        self, inputs: Projections, last: DenseWeights, scoring: Scoring, visibility: Visibility, dropout: Dropout | None
    ) -> Tensor:
        size = last.kernel.shape[0]
        projected: list[Tensor] = []
        for x, layer in inputs:
            x, parts = swap_rows_and_slots(x), layer.kernel.shape[1] // size
            # Without the barrier, Adam would join the parts' gradients three times.
            (whole,) = bridge.optimization_barrier(ops.cast(layer.kernel, x.dtype))
            biases = [None] * parts if layer.bias is None else ops.split(layer.bias, parts)
            for kernel, bias in zip(ops.split(whole, parts, 1), biases, strict=True):
                if not projected and scoring.scale != 1:
                    kernel, bias = (None if w is None else to_float32(w) * scoring.scale for w in (kernel, bias))
                is_key = len(projected) == 1  # its bias moves all of a query's scores alike, so changes nothing
                # XLA would join matmuls of one input, and then copy to part their results.
                product = project(*bridge.optimization_barrier(x, ops.cast(kernel, x.dtype)))
                projected.append(product if is_key else add_bias(product, bias))
        query, key, value = projected
        context = attend(query, key, value, scoring.heads, attention_mask(visibility), dropout, scoring.position_bias)
        return swap_rows_and_slots(project(context, last.kernel))

    def first_norm(self, x: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
        x = swap_rows_and_slots(x)
        return swap_rows_and_slots(x), swap_rows_and_slots(normalize(x, norm))

    def add_norm(
        self, residual: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None, norm: NormWeights
    ) -> tuple[Tensor, Tensor]:
        residual, branch = map(swap_rows_and_slots, (residual, branch))
        total = residual + drop(add_bias(branch, bias), _slots_first(dropout))
        return swap_rows_and_slots(total), swap_rows_and_slots(normalize(total, norm))

    def loss(
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, smoothing: float
    ) -> Tensor:
        labels, token_weights = ops.transpose(labels), ops.transpose(token_weights)
        return smoothed_loss(swap_rows_and_slots(hidden), output, labels, token_weights, smoothing)


def _slots_first(dropout: Dropout | None) -> Dropout | None:
    return dropout and replace(dropout, row_axis=1)
