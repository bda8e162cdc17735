"""The fused kernels, with their dense layers multiplying in fp8."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.fp8 import GRADIENT, INPUT, OUTPUT_LAYER, WEIGHT, AmaxHistory, Neighbours
from tfmp.kernels.fp8.casts import Fp8Outputs, Handover, Quantized, dtype_of, quantize, transpose
from tfmp.kernels.fp8.history import measurements_of, padded_for_measurements
from tfmp.kernels.fused import FusedKernels, activation_kernel
from tfmp.kernels.interface import (
    QKV,
    Activation,
    AttentionOptions,
    DenseWeights,
    Dropout,
    LossTerms,
    NormWeights,
    OutputWeights,
    Projections,
    Rotary,
    Tensor,
)
from tfmp.kernels.output_layer import by_token_of, summed_loss
from tfmp.kernels.tensors import bias_or_zeros, flatten_rows, to_float32
from tfmp.kernels.triton import loss
from tfmp.kernels.triton.launch import Launcher, noise_of


class Fp8Kernels(FusedKernels):
    amax_history: AmaxHistory
    adds_in_matmuls = False  # a norm hands the branch its gradient in fp8

    def __init__(
        self, launch: Launcher, operations: Collection[str], multiprocessors: int | None, history: AmaxHistory
    ) -> None:
        super().__init__(launch, operations, multiprocessors)
        self.amax_history, self._values = history, padded_for_measurements(history.values)
        neighbours = history.neighbours.values() if "norm" in operations else ()
        self._after_norms, self._before_norms = {n.after for n in neighbours}, {n.before for n in neighbours}

    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        """`x` is bfloat16 [..., inputs] of a static shape, and the weights are float32. The history names the layer.

        The inputs, the outputs and the product of x's other sizes must each be a multiple of 16.
        """
        bias = layer.bias if biased else None
        product = self._dense(x, replace(layer, bias=bias), layer.name in self._before_norms, bias is not None)
        return self._with_adapter(product, x, layer)

    def _project(self, inputs: Projections) -> tuple[list[Tensor], Handover]:
        projections = [self._dense(x, layer, is_gradient_fp8=True, trains_bias=False) for x, layer in inputs]
        return projections, Handover(self._values, self._entries(*(layer.name for _, layer in inputs)))

    def project_rotated(
        self, x: Tensor, layer: DenseWeights, positions: Tensor, rotary: Rotary, options: AttentionOptions
    ) -> QKV:
        if "attention" not in self._operations or layer.adapter:
            return super().project_rotated(x, layer, positions, rotary, options)
        projected = self._dense(x, layer, is_gradient_fp8=True, trains_bias=layer.bias is not None)
        return QKV([projected], handover=Handover(self._values, self._entries(layer.name)), turning=(positions, rotary))

    def _handover_at(self, norm: NormWeights) -> Handover:
        before, after = self.amax_history.neighbours.get(norm.name, Neighbours(None, None))
        return Handover(self._values, self._entries(before), self._entries(after))

    def _entries(self, *layers: str | None) -> tuple[int, ...]:
        return tuple(self.amax_history.entry(layer) for layer in layers if layer is not None)

    def _dense(self, x: Tensor, layer: DenseWeights, is_gradient_fp8: bool, trains_bias: bool) -> Tensor:
        entry, dtype, rows = self.amax_history.entry(layer.name), x.dtype.name, tuple(x.shape[:-1])

        def forward(x: Tensor, kernel: Tensor, bias: Tensor | None, amax: Tensor) -> Any:
            narrow = self._both_layouts(x, INPUT, amax, entry, layer.name in self._after_norms)
            product, saved = self._multiply(narrow, _as_held(kernel, layer.is_frozen, dtype), amax, entry, dtype)
            return (_in_rows(_plus(product, bias), rows),), (saved, amax)

        def backward(kept: Any, upstream: Tensor) -> Any:
            saved, amax = kept
            gradient = self._both_layouts(upstream, GRADIENT, amax, entry, is_gradient_fp8, trains_bias)
            d_x, d_kernel, measured = _pull_back(saved, gradient, amax, entry, dtype)
            d_bias = ops.sum(gradient.rest, axis=0) if trains_bias else None
            return _in_rows(d_x, rows), d_kernel, d_bias, measured

        return bridge.with_gradient(forward, backward)(x, layer.kernel, layer.bias, self._values)[0]

    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        """Two dense layers whose wide activation, and its gradient, are written in fp8 only."""
        if "activation" not in self._operations or inner.adapter or outer.adapter:
            return super().feed_forward(x, inner, outer, activation, dropout)
        (noise, row_keys), dtype, rows = noise_of(dropout, x.shape[0]), x.dtype.name, tuple(x.shape[:-1])
        first, second = self._entries(inner.name, outer.name)
        kernel = activation_kernel(activation, noise, inner.bias is not None)
        matmul = self._relu_matmul(x, inner, outer, activation, noise)

        def forward(x: Tensor, widening: Tensor, bias: Tensor, narrowing: Tensor, amax: Tensor, keys: Tensor) -> Any:
            narrow = self._both_layouts(x, INPUT, amax, first, inner.name in self._after_norms)
            weight = self._quantize(_as_held(widening, inner.is_frozen, dtype), WEIGHT, amax, first)
            fp8, wide = Fp8Outputs(amax, INPUT, (second,)), None
            if matmul:
                launch = matmul.forward(narrow.plain, weight.transposed, bias, keys, narrow.unscale, fp8)
            else:
                wide = _in_rows(_matmul(narrow.plain, weight.transposed, narrow.unscale, dtype), rows)
                launch = kernel.forward(wide, bias, keys, fp8)
            active, narrowing = Quantized(*self._launch(launch)), _as_held(narrowing, outer.is_frozen, dtype)
            output, outer_saved = self._multiply(active, narrowing, amax, second, dtype)
            kept = wide if kernel.keeps_input else active.rest
            return (_in_rows(output, rows),), (_for_the_way_back(narrow, weight), outer_saved, kept, bias, amax, keys)

        def backward(saved: Any, upstream: Tensor) -> Any:
            inner_saved, outer_saved, kept, bias, amax, keys = saved
            gradient = self._both_layouts(upstream, GRADIENT, amax, second, outer.name in self._before_norms)
            d_active, d_outer, outer_measured = _pull_back(outer_saved, gradient, amax, second, dtype)
            fp8, weight = Fp8Outputs(amax, GRADIENT, (first,)), outer_saved[1]
            if matmul:  # XLA drops the matmul of `d_active`
                launch = matmul.backward(gradient.plain, weight.plain, kept, weight.unscale, fp8)
            else:
                launch = kernel.backward(kept, bias, keys, _in_rows(d_active, rows), fp8)
            d_wide = Quantized(*self._launch(launch))
            d_x, d_inner, inner_measured = _pull_back(inner_saved, d_wide, amax, first, dtype)
            d_bias = None if inner.bias is None else ops.sum(d_wide.rest, axis=0)
            return _in_rows(d_x, rows), d_inner, d_bias, d_outer, inner_measured + outer_measured, None

        bias = bias_or_zeros(inner.bias, inner.kernel.shape[1])
        inputs = (x, inner.kernel, bias, outer.kernel, self._values, row_keys)
        return bridge.with_gradient(forward, backward)(*inputs)[0]

    def loss(
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, terms: LossTerms
    ) -> Tensor:
        if OUTPUT_LAYER not in self.amax_history.layers:
            return super().loss(hidden, output, labels, token_weights, terms)
        entry, dtype, is_biased = self.amax_history.entry(OUTPUT_LAYER), hidden.dtype.name, output.bias is not None
        vocab_size = output.vocab_size

        def forward(table: Tensor, bias: Tensor | None, amax: Tensor, hidden: Tensor, *targets: Tensor) -> Any:
            table = _as_held(table, output.is_frozen, dtype)
            x, weight = self._quantize(hidden, INPUT, amax, entry), self._quantize(table, WEIGHT, amax, entry)
            logits = _plus(_matmul(x.plain, weight.plain, x.unscale, dtype), bias)
            fp8, excess = Fp8Outputs(amax, GRADIENT, (entry,)), _over_a_power_of_two(ops.max(targets[1]), dtype)
            launch = loss.forward_and_backward(logits, targets[0], targets[1] / excess, vocab_size, terms, fp8)
            losses, d_logits = self._launch(launch)
            saved = x._replace(plain=None), weight._replace(plain=None), d_logits, amax, excess
            return (ops.sum(losses) * excess,), saved

        def backward(saved: Any, upstream: Tensor) -> Any:
            x, weight, d_logits, amax, excess = saved
            upstream = upstream * excess
            gradient = self._both_layouts(d_logits, GRADIENT, amax, entry, True, is_biased)
            # Exact, or the label's one large term would swallow the other tokens' many small ones.
            d_hidden = _matmul(gradient.plain, weight.transposed, weight.unscale * upstream, dtype, exact=True)
            d_table = _matmul(gradient.transposed, x.transposed, gradient.unscale * upstream, "float32", exact=True)
            d_bias = ops.sum(gradient.rest, axis=0) * upstream if is_biased else None
            return d_table, d_bias, _measured((x, weight, gradient), amax, entry), d_hidden, None, None

        hidden, targets = by_token_of(hidden, labels, token_weights, terms)
        return summed_loss(forward, backward, output, hidden, targets, (self._values,))

    def _both_layouts(
        self, x: Tensor, role: int, amax: Tensor, entry: int, is_handed_over: bool, sums: bool = False
    ) -> Quantized:
        if not is_handed_over:
            return self._quantize(flatten_rows(x), role, amax, entry, sums)
        plain = flatten_rows(ops.cast(x, dtype_of(role)))  # the cast comes first, right after the one that it undoes
        return Quantized(plain, *self._launch(transpose(plain, Fp8Outputs(amax, role, (entry,)), sums)))

    def _quantize(self, x: Tensor, role: int, amax: Tensor, entry: int, sums: bool = False) -> Quantized:
        return Quantized(*self._launch(quantize(x, Fp8Outputs(amax, role, (entry,)), sums)))

    def _multiply(self, x: Quantized, kernel: Tensor, amax: Tensor, entry: int, dtype: str) -> tuple[Tensor, Any]:
        weight = self._quantize(kernel, WEIGHT, amax, entry)
        return _matmul(x.plain, weight.transposed, x.unscale, dtype), _for_the_way_back(x, weight)


def _for_the_way_back(x: Quantized, weight: Quantized) -> tuple[Quantized, Quantized]:
    return x._replace(plain=None), weight._replace(transposed=None)


def _over_a_power_of_two(weight: Tensor, dtype: str) -> Tensor:
    """Many tokens' largest gradient is just their weight, which fp8 would round the same way for all, by up to 11%."""
    ratio = ops.where(weight > 0, weight / ops.power(2.0, ops.round(ops.log2(weight))), 1.0)
    return to_float32(bridge.optimization_barrier(ops.cast(ratio, dtype))[0])  # as the matmuls will round it


def _as_held(weight: Tensor, is_frozen: bool, dtype: str) -> Tensor:
    """XLA then drops the cast that widened it, which would otherwise be a float32 copy for the kernel to read."""
    return ops.cast(weight, dtype) if is_frozen else weight


def _in_rows(x: Tensor, rows: tuple[int, ...]) -> Tensor:
    return ops.reshape(x, (*rows, x.shape[-1]))


def _plus(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + ops.cast(bias, product.dtype)


def _matmul(left: Tensor, right: Tensor, unscale: Tensor, dtype: str, exact: bool = False) -> Tensor:
    """`left @ right.T`. `exact` keeps full fp32 accumulation, which a sum over all tokens needs."""
    return bridge.dot(left, right, 1, dtype, exact) * ops.cast(unscale, dtype)


def _pull_back(saved: Any, upstream: Quantized, amax: Tensor, entry: int, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    x, weight = saved
    d_x = _matmul(upstream.plain, weight.plain, weight.unscale, dtype)
    d_kernel = _matmul(x.transposed, upstream.transposed, upstream.unscale, dtype, exact=True)
    return d_x, to_float32(d_kernel), _measured((x, weight, upstream), amax, entry)


def _measured(tensors: tuple[Quantized, ...], amax: Tensor, entry: int) -> Tensor:
    return measurements_of([each.partial_largest for each in tensors], amax, entry)
