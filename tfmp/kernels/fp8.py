"""Dense layers with fp8 matmuls: e4m3 for inputs and weights, e5m2 for gradients, a scale for each tensor.

A scale comes from the range that its tensor had in earlier steps. What a step measures leaves as the
"gradient" of `ranges`, in the form that `training.fp8_ranges` reads.
"""

from collections.abc import Collection
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.fused import FusedKernels
from tfmp.kernels.interface import (
    GRADIENT,
    INPUT,
    NORM_POWER,
    RELU,
    WEIGHT,
    Activation,
    DenseWeights,
    Dropout,
    Ranges,
    Tensor,
)
from tfmp.kernels.tensors import bias_or_zeros, flatten_rows, to_float32
from tfmp.kernels.triton.launch import Launcher, noise_of
from tfmp.kernels.triton.quantizing import Quantized, Relu, quantize


class Fp8Kernels(FusedKernels):
    def __init__(self, launch: Launcher, operations: Collection[str], ranges: Ranges) -> None:
        super().__init__(launch, operations)
        self._ranges = ranges

    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        slot, dtype, biased = self._ranges.slot(layer.name), x.dtype.name, biased and layer.bias is not None

        def forward(x: Tensor, kernel: Tensor, bias: Tensor | None, ranges: Tensor) -> Any:
            product, saved = self._multiply(self._quantize(x, INPUT, ranges, slot), kernel, ranges, slot, dtype)
            return (product if bias is None else product + ops.cast(bias, dtype),), (saved, ranges)

        def backward(kept: Any, upstream: Tensor) -> Any:
            saved, ranges = kept
            gradient = self._quantize(upstream, GRADIENT, ranges, slot, sums=biased)
            d_x, d_kernel, measured = _pull_back(saved, gradient, ranges, slot, dtype)
            return d_x, d_kernel, ops.sum(gradient.partial_sums, axis=0) if biased else None, measured

        inputs = (flatten_rows(x), layer.kernel, layer.bias if biased else None, self._ranges.values)
        return ops.reshape(bridge.with_gradient(forward, backward)(*inputs)[0], (*x.shape[:-1], -1))

    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        """With a plain ReLU, two dense layers whose wide activation, and its gradient, are written in fp8 only."""
        if "activation" not in self._operations or activation != RELU:
            return super().feed_forward(x, inner, outer, activation, dropout)
        (noise, row_keys), dtype = noise_of(dropout, x.shape[0]), x.dtype.name
        first, second = self._ranges.slot(inner.name), self._ranges.slot(outer.name)

        def forward(x: Tensor, widening: Tensor, bias: Tensor, narrowing: Tensor, ranges: Tensor, keys: Tensor) -> Any:
            wide, inner_saved = self._multiply(self._quantize(x, INPUT, ranges, first), widening, ranges, first, dtype)
            active = self._quantize(wide, INPUT, ranges, second, relu=Relu(noise, keys, bias=bias))
            output, outer_saved = self._multiply(active, narrowing, ranges, second, dtype)
            return (output,), (inner_saved, outer_saved, active.is_active, ranges, keys)

        def backward(kept: Any, upstream: Tensor) -> Any:
            inner_saved, outer_saved, bits, ranges, keys = kept
            gradient = self._quantize(upstream, GRADIENT, ranges, second)
            d_active, d_outer, outer_measured = _pull_back(outer_saved, gradient, ranges, second, dtype)
            d_wide = self._quantize(d_active, GRADIENT, ranges, first, True, Relu(noise, keys, was_active=bits))
            d_x, d_inner, inner_measured = _pull_back(inner_saved, d_wide, ranges, first, dtype)
            return d_x, d_inner, ops.sum(d_wide.partial_sums, axis=0), d_outer, inner_measured + outer_measured, None

        bias = bias_or_zeros(inner.bias, inner.kernel.shape[1])
        inputs = (flatten_rows(x), inner.kernel, bias, outer.kernel, self._ranges.values, row_keys)
        return ops.reshape(bridge.with_gradient(forward, backward)(*inputs)[0], tuple(x.shape))

    def _quantize(
        self, x: Tensor, role: int, ranges: Tensor, slot: int, sums: bool = False, relu: Relu | None = None
    ) -> Quantized:
        return Quantized(*self._launch(quantize(x, role, ranges, slot, sums, relu)))

    def _multiply(self, x: Quantized, kernel: Tensor, ranges: Tensor, slot: int, dtype: str) -> tuple[Tensor, Any]:
        weight = self._quantize(kernel, WEIGHT, ranges, slot)
        product = _matmul(x.plain, weight.transposed, x.unscale, dtype)
        return product, (x._replace(plain=None), weight._replace(transposed=None))


def _matmul(left: Tensor, right: Tensor, unscale: Tensor, dtype: str, exact: bool = False) -> Tensor:
    """`left @ right.T`. `exact` keeps full fp32 accumulation, which a sum over all tokens needs."""
    return bridge.dot(left, right, 1, dtype, exact) * ops.cast(unscale, dtype)


def _pull_back(saved: Any, upstream: Quantized, ranges: Tensor, slot: int, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    x, weight = saved
    d_x = _matmul(upstream.plain, weight.plain, weight.unscale, dtype)
    d_kernel = _matmul(x.transposed, upstream.transposed, upstream.unscale, dtype, exact=True)
    parts = [tensor.partial_largest for tensor in (x, weight, upstream)]
    longest = max(part.shape[0] for part in parts)  # padded alike, they are reduced by one kernel
    largest = ops.max(ops.stack([ops.pad(part, [(0, longest - part.shape[0])]) for part in parts]), axis=1)
    measured = (largest / ranges[slot : slot + 3]) ** NORM_POWER
    return d_x, to_float32(d_kernel), ops.pad(measured, [(slot, ranges.shape[0] - slot - 3)])
