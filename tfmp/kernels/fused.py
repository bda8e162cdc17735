"""The Triton kernels as differentiable operations, each in the place of its reference."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.fp8 import AmaxHistory
from tfmp.kernels.fp8.casts import NO_HANDOVER, Handover, Quantized
from tfmp.kernels.interface import (
    QKV,
    RELU,
    Activation,
    Adapter,
    AttentionMask,
    AttentionOptions,
    DenseWeights,
    Dropout,
    Kernels,
    NormWeights,
    OutputWeights,
    Projections,
    Rotary,
    Tensor,
)
from tfmp.kernels.output_layer import logits_of, summed_loss
from tfmp.kernels.reference import ReferenceKernels, angles_of
from tfmp.kernels.target import Target
from tfmp.kernels.tensors import add_bias, bias_or_zeros, flatten_rows, pair_terms, sum_over_rows, to_float32
from tfmp.kernels.triton import add_norm, attention, long_attention, loss
from tfmp.kernels.triton import rotary as turning
from tfmp.kernels.triton.activation import Relu
from tfmp.kernels.triton.launch import Launch, Launcher, Noise, noise_of
from tfmp.kernels.triton.ptx import custom_call
from tfmp.kernels.triton.smooth_activation import Smooth


def launcher_for(target: Target) -> Launcher:
    def launch(description: Launch) -> list[Tensor]:
        config, outputs = custom_call(description, target)
        return bridge.call_ptx(config, description.inputs, outputs)[: len(description.outputs)]

    return launch


class FusedKernels(ReferenceKernels):
    """`operations` names those to fuse, of attention, rotary, norm, activation and loss. The rest are unfused."""

    leans_on_xla_fusion = False

    def __init__(self, launch: Launcher, operations: Collection[str]) -> None:
        self._launch, self._operations = launch, operations

    def in_fp8(self, history: AmaxHistory) -> Kernels:
        from tfmp.kernels.fp8.kernels import Fp8Kernels  # which builds on this class

        return Fp8Kernels(self._launch, self._operations, history).with_row_keys(self.row_keys)

    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        (inputs, outputs), adapter = layer.kernel.shape, layer.adapter
        # Merging takes two passes over the matrix, and saves one over its input and one over its output.
        if not adapter or adapter.dropout_rate or math.prod(x.shape[:-1]) * (inputs + outputs) < 2 * inputs * outputs:
            return super().dense(x, layer, biased)
        return add_bias(_with_adapter_merged(x, layer.kernel, adapter), layer.bias if biased else None)

    def projection(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        return self.dense(x, layer, biased)

    def project_qkv(self, inputs: Projections, options: AttentionOptions) -> QKV:
        if "attention" not in self._operations or any(layer.adapter for _, layer in inputs):
            return QKV([self.dense(x, layer) for x, layer in inputs])
        parts, handover = self._project(inputs)
        biases = ops.concatenate([bias_or_zeros(layer.bias, layer.kernel.shape[1]) for _, layer in inputs])
        return QKV(parts, biases=biases, handover=handover)

    def _project(self, inputs: Projections) -> tuple[list[Tensor], Handover]:
        """With no gradient for the biases, which the attention kernel sums on its way."""
        constant = [None if layer.bias is None else ops.stop_gradient(layer.bias) for _, layer in inputs]
        layers = [(x, replace(layer, bias=bias)) for (x, layer), bias in zip(inputs, constant, strict=True)]
        return [self.dense(*each) for each in layers], NO_HANDOVER

    def rotate(self, projected: Tensor, positions: Tensor, rotary: Rotary, options: AttentionOptions) -> QKV:
        if "rotary" not in self._operations:
            return super().rotate(projected, positions, rotary, options)
        return self._rotate(projected, positions, rotary, options, NO_HANDOVER)

    def _rotate(
        self, projected: Tensor, positions: Tensor, rotary: Rotary, options: AttentionOptions, handover: Handover
    ) -> QKV:
        angles, norms = angles_of(positions, rotary), rotary.norms
        waves = ops.concatenate([ops.cos(angles), ops.sin(angles)], axis=-1)  # XLA works these out once for all layers
        settings = turning.Settings(options.heads, options.kv_heads, norms[0].epsilon if norms else None)

        def forward(amax: Tensor | None, x: Tensor, gammas: Tensor | None, waves: Tensor) -> Any:
            turned = self._launch(turning.forward(x, gammas, waves, settings))
            return tuple(turned), (amax, x if norms else None, gammas, waves)

        def backward(saved: Any, upstream: Tensor) -> Any:
            amax, x, gammas, waves = saved
            fp8 = handover.of_gradients(amax)
            d_x, sums = self._launch(turning.backward(x, gammas, waves, upstream, settings, fp8))
            return None, ops.cast(d_x, upstream.dtype), ops.sum(sums, axis=0) if norms else None, None

        gammas = ops.stack([norm.gamma for norm in norms]) if norms else None
        return QKV(bridge.with_gradient(forward, backward)(handover.amax, projected, gammas, waves))

    def attention(self, qkv: QKV, options: AttentionOptions, mask: AttentionMask, dropout: Dropout | None) -> Tensor:
        if "attention" not in self._operations:
            return super().attention(qkv, options, mask, dropout)
        # The kernels read keys and values from one buffer. XLA joins them in the pass that made them.
        parts = qkv.parts if len(qkv.parts) < 3 else [qkv.parts[0], ops.concatenate(qkv.parts[1:], axis=-1)]
        (rows, width, _), handover = parts[0].shape, qkv.handover or NO_HANDOVER
        noise, row_keys = noise_of(dropout, rows)
        size = options.sizes(sum(part.shape[-1] for part in parts))[0] // options.heads
        window = mask.window if mask.window and mask.window < width else None
        settings = attention.Settings(
            options.heads, options.kv_heads, size, options.scale, mask.causal, noise, window, qkv.biases is not None
        )
        fits_whole = width <= attention.WIDEST_ROW and size <= attention.WIDEST_HEAD and not window
        operation = _whole_rows if fits_whole and options.position_bias is None else _in_blocks
        if dropout and operation is _in_blocks:
            row_keys = pair_terms(dropout, options.heads, width)
        differentiable = operation(self._launch, settings, len(parts), handover)
        biases = bias_or_zeros(qkv.biases, settings.all_three)
        labels = (mask.query_segments, mask.key_segments, row_keys)
        return differentiable(handover.amax, biases, options.position_bias, *parts, *labels)[0]

    def _handover_at(self, norm: NormWeights) -> Handover:
        return NO_HANDOVER

    def first_norm(self, x: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
        if "norm" not in self._operations:
            return super().first_norm(x, norm)
        # Adding nothing costs less than XLA's sums for the weights' gradients.
        return self.add_norm(x, ops.zeros(x.shape, x.dtype), None, None, norm)

    def add_norm(
        self, residual: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None, norm: NormWeights
    ) -> tuple[Tensor, Tensor]:
        if "norm" not in self._operations:
            return super().add_norm(residual, branch, bias, dropout, norm)
        noise, row_keys = noise_of(dropout, residual.shape[0])
        settings = add_norm.Settings(norm.epsilon, norm.beta is not None, noise)
        handover = self._handover_at(norm)

        def forward(amax: Tensor | None, row_keys: Tensor, *inputs: Tensor) -> Any:
            total, normed = self._launch(add_norm.forward(inputs, row_keys, settings, handover.of_output(amax)))
            return (total, ops.cast(normed, total.dtype)), (amax, total, inputs[3], row_keys)

        def backward(saved: Any, *upstream: Tensor) -> Any:
            amax, total, gamma, row_keys = saved
            launch = add_norm.backward(total, upstream, gamma, row_keys, settings, handover.of_gradients(amax))
            d_residual, d_branch, sums = self._launch(launch)
            d_branch = ops.cast(d_branch, total.dtype) if launch.constants["APART"] else d_residual
            return None, None, d_residual, d_branch, *ops.unstack(ops.sum(sums, axis=0))

        bias, beta = (bias_or_zeros(vector, residual.shape[-1]) for vector in (bias, norm.beta))
        return bridge.with_gradient(forward, backward)(
            handover.amax, row_keys, residual, branch, bias, norm.gamma, beta
        )

    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        if "activation" not in self._operations:
            return self._plain_feed_forward(x, inner, outer, activation, dropout)
        noise, row_keys = noise_of(dropout, x.shape[0])
        kernel = activation_kernel(activation, noise, inner.bias is not None)

        def forward(wide: Tensor, bias: Tensor, row_keys: Tensor) -> Any:
            active = Quantized(*self._launch(kernel.forward(wide, bias, row_keys, None)))
            return (active.plain,), (wide if kernel.keeps_input else active.rest, bias, row_keys)

        def backward(saved: Any, upstream: Tensor) -> Any:
            kept, bias, row_keys = saved
            d_wide = Quantized(*self._launch(kernel.backward(kept, bias, row_keys, upstream, None)))
            return d_wide.plain, None if inner.bias is None else ops.sum(d_wide.rest, axis=0), None

        bias = bias_or_zeros(inner.bias, inner.kernel.shape[1])
        (active,) = bridge.with_gradient(forward, backward)(self.dense(x, inner, biased=False), bias, row_keys)
        return self.dense(active, outer, biased=False)

    def loss(
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, smoothing: float
    ) -> Tensor:
        if "loss" not in self._operations:
            return super().loss(hidden, output, labels, token_weights, smoothing)
        vocab_size = output.vocab_size

        def forward(table: Tensor, bias: Tensor | None, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> Any:
            logits = logits_of(hidden, OutputWeights(table, bias, vocab_size))
            launch = loss.forward_and_backward(logits, labels, token_weights, vocab_size, smoothing)
            losses, d_logits = self._launch(launch)
            return (ops.sum(losses),), (hidden, table, bias, d_logits)

        def backward(saved: Any, upstream: Tensor) -> Any:
            """`upstream` multiplies the small results, so the logits' gradient is not passed over again."""
            hidden, table, bias, d_logits = saved
            d_hidden = ops.matmul(d_logits, ops.cast(table, hidden.dtype)) * ops.cast(upstream, hidden.dtype)
            d_table = bridge.dot(d_logits, hidden, 0, "float32") * upstream
            return d_table, None if bias is None else sum_over_rows(d_logits) * upstream, d_hidden, None, None

        by_token = ops.reshape(labels, (-1,)), ops.reshape(token_weights, (-1,))
        return summed_loss(forward, backward, output, flatten_rows(hidden), by_token)


def activation_kernel(activation: Activation, noise: Noise, is_biased: bool) -> Relu | Smooth:
    return Relu(noise) if activation == RELU else Smooth(noise, activation, is_biased)


def _with_adapter_merged(x: Tensor, kernel: Tensor, adapter: Adapter) -> Tensor:
    """`x @ (kernel + down @ up)`, which saves the passes that would add the adapter's part to the result and to x's
    gradient. The sum is rounded as any trained matrix is in mixed precision, and is not kept for the way back."""

    def forward(x: Tensor, kernel: Tensor, down: Tensor, up: Tensor) -> Any:
        kernel, down, up, x = bridge.optimization_barrier(*(ops.cast(w, x.dtype) for w in (kernel, down, up)), x)
        return (ops.matmul(x, ops.matmul(down, up) + kernel),), (x, kernel, down, up)

    def backward(saved: Any, upstream: Tensor) -> Any:
        x, kernel, down, up, upstream = bridge.optimization_barrier(*saved, upstream)
        d_x = bridge.dot(upstream, ops.matmul(down, up) + kernel, 1, x.dtype.name)
        d_down = bridge.dot(x, bridge.dot(upstream, up, 1, x.dtype.name), 0, "float32")
        return d_x, None, d_down, bridge.dot(ops.matmul(x, down), upstream, 0, "float32")

    (product,) = bridge.with_gradient(forward, backward)(flatten_rows(x), kernel, adapter.down, adapter.up)
    return ops.reshape(product, (*x.shape[:-1], kernel.shape[1]))


def _whole_rows(launch: Launcher, settings: attention.Settings, count: int, handover: Handover) -> Any:
    def forward(amax: Tensor | None, _biases: Tensor, _position_bias: None, *tensors: Tensor) -> Any:
        projections, labels = tensors[:count], tensors[count:]
        results = launch(attention.forward(settings, projections, labels))
        return (results[0],), (amax, projections, labels, results)

    def backward(saved: Any, upstream: Tensor) -> Any:
        amax, projections, labels, results = saved
        fp8 = handover.of_gradients(amax)
        *gradients, sums = launch(attention.backward(settings, projections, labels, results, upstream, fp8))
        gradients = [ops.cast(gradient, upstream.dtype) for gradient in gradients[:count]]
        return None, ops.sum(sums, axis=0), None, *gradients, None, None, None

    return bridge.with_gradient(forward, backward)


def _in_blocks(launch: Launcher, settings: attention.Settings, count: int, handover: Handover) -> Any:
    def forward(amax: Tensor | None, _biases: Tensor, bias: Tensor | None, *tensors: Tensor) -> Any:
        projections, labels = tensors[:count], tensors[count:]
        tiling = long_attention.tilings_for(settings, labels[0].shape[1], bias is not None).forward
        spans = visible_spans(labels[0], labels[1], settings, tiling["BLOCK"])
        context, log_totals = launch(long_attention.forward(settings, tiling, projections, labels, bias, spans))
        return (context,), (amax, projections, labels, bias, context, log_totals)

    def backward(saved: Any, upstream: Tensor) -> Any:
        amax, projections, labels, bias, context, log_totals = saved
        tiling = long_attention.tilings_for(settings, labels[0].shape[1], bias is not None).backward
        products = ops.reshape(to_float32(upstream) * to_float32(context), (*context.shape[:2], settings.heads, -1))
        overlaps = ops.transpose(ops.sum(products, axis=-1), (0, 2, 1)) * (1 / settings.noise.scale)
        spans = (visible_spans(labels[n], labels[1 - n], settings, tiling["BLOCK"], bool(n)) for n in range(2))
        others, fp8 = (*spans, log_totals, overlaps, upstream), handover.of_gradients(amax)
        *gradients, sums, d_bias = launch(
            long_attention.backward(settings, tiling, projections, labels, bias, others, fp8)
        )
        gradients = [ops.cast(gradient, upstream.dtype) for gradient in gradients[:count]]
        d_bias = None if bias is None else ops.sum(d_bias, axis=0)
        return None, ops.sum(sums, axis=0) if settings.sums_biases else None, d_bias, *gradients, None, None, None

    return bridge.with_gradient(forward, backward)


def visible_spans(
    own: Tensor, other: Tensor, settings: attention.Settings, block: int, as_keys: bool = False
) -> Tensor:
    """[rows, blocks, 4], from both sides' segments. For each block of one side, the start and end of the other side's
    positions that any of it sees, and then of those that all of it sees.

    Every layer asks for the same spans, and XLA works them out once.
    """
    rows, width = own.shape
    # Padding is segment 0 but lies last, so a block that ends in it would otherwise span the whole row.
    own, other = (ops.where(segments > 0, segments, width + 1) for segments in (own, other))
    own = ops.concatenate([own, ops.broadcast_to(own[:, -1:], (rows, -width % block))], axis=1)
    own, other = ops.reshape(own, (rows, -1, block)), other[:, None, :]
    lowest, highest = ops.min(own, -1, keepdims=True), ops.max(own, -1, keepdims=True)
    positions, starts = ops.arange(width, dtype="int32"), ops.arange(0, width, block, dtype="int32")[:, None]
    # Of a query's position less a key's: the least in each block, and the range that is visible.
    least = positions - starts - (block - 1) if as_keys else starts - positions
    near, far = 0 if settings.causal else -2 * width - block, settings.window or 2 * width + block
    by_any = (other >= lowest) & (other <= highest) & (least + block > near) & (least < far)
    by_all = (other <= lowest) & (other >= highest) & (least >= near) & (least + block <= far)
    by_all &= starts + block <= width
    bounds = [
        (ops.min(ops.where(is_seen, positions, width), -1), ops.max(ops.where(is_seen, positions + 1, 0), -1))
        for is_seen in (by_any, by_all)
    ]
    return ops.stack([*bounds[0], *bounds[1]], axis=-1)
