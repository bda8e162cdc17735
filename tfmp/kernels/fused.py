"""The Triton kernels as differentiable operations, each in the place of its reference."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.fp8 import AmaxHistory
from tfmp.kernels.fp8.casts import NO_HANDOVER, Handover, Quantized
from tfmp.kernels.fused_attention import in_blocks, whole_rows
from tfmp.kernels.interface import (
    QKV,
    RELU,
    Activation,
    AttentionMask,
    AttentionOptions,
    DenseWeights,
    Dropout,
    Kernels,
    LossTerms,
    NormWeights,
    OutputWeights,
    Projections,
    Rotary,
    Tensor,
)
from tfmp.kernels.merged_adapter import is_worth_merging, project_merged
from tfmp.kernels.output_layer import by_token_of, logits_of, summed_loss
from tfmp.kernels.reference import ReferenceKernels, angles_of
from tfmp.kernels.target import Target
from tfmp.kernels.tensors import add_bias, bias_or_zeros, flatten_rows, pair_terms, sum_over_rows
from tfmp.kernels.triton import add_norm, attention, loss
from tfmp.kernels.triton.activation import Relu
from tfmp.kernels.triton.launch import Launch, Launcher, Noise, noise_of
from tfmp.kernels.triton.ptx import custom_call
from tfmp.kernels.triton.relu_matmul import ReluMatmul, fits_epilogue
from tfmp.kernels.triton.smooth_activation import Smooth


def launcher_for(target: Target) -> Launcher:
    def launch(description: Launch) -> list[Tensor]:
        config, outputs = custom_call(description, target)
        return bridge.call_ptx(config, description.inputs, outputs)[: len(description.outputs)]

    return launch


class FusedKernels(ReferenceKernels):
    """`operations` names those to fuse, of attention, norm, activation, loss and adapter."""

    leans_on_xla_fusion, adds_in_matmuls = False, True

    def __init__(self, launch: Launcher, operations: Collection[str], multiprocessors: int | None = None) -> None:
        self._launch, self._operations, self.multiprocessors = launch, operations, multiprocessors

    def in_fp8(self, history: AmaxHistory) -> Kernels:
        from tfmp.kernels.fp8.kernels import Fp8Kernels  # which builds on this class

        return Fp8Kernels(self._launch, self._operations, self.multiprocessors, history).with_row_keys(self.row_keys)

    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        if "adapter" not in self._operations or not layer.adapter or not is_worth_merging(x, layer.adapter):
            return super().dense(x, layer, biased)
        return add_bias(project_merged(self._launch, x, layer.kernel, layer.adapter), layer.bias if biased else None)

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

    def project_rotated(
        self, x: Tensor, layer: DenseWeights, positions: Tensor, rotary: Rotary, options: AttentionOptions
    ) -> QKV:
        if "attention" not in self._operations:
            return super().project_rotated(x, layer, positions, rotary, options)
        return QKV([self.projection(x, layer)], turning=(positions, rotary))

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
        biases, segments = bias_or_zeros(qkv.biases, settings.all_three), (mask.query_segments, mask.key_segments)
        fits_whole = width <= attention.WIDEST_ROW and size <= attention.WIDEST_HEAD and not window
        if fits_whole and options.position_bias is None and not qkv.turning:
            differentiable = whole_rows(self._launch, settings, len(parts), handover)
            return differentiable(handover.amax, biases, *parts, *segments, row_keys)[0]
        terms, gammas, waves = pair_terms(dropout, options.heads, width) if dropout else row_keys, None, None
        if qkv.turning:
            angles, norms = angles_of(*qkv.turning), qkv.turning[1].norms
            waves = ops.concatenate([ops.cos(angles), ops.sin(angles)], axis=-1)  # XLA does this once for all layers
            gammas = ops.stack([norm.gamma for norm in norms]) if norms else None
            settings = settings._replace(is_turned=True, epsilon=norms[0].epsilon if norms else 0.0)
        differentiable = in_blocks(self._launch, settings, len(parts), handover)
        return differentiable(handover.amax, biases, *parts, *segments, terms, options.position_bias, gammas, waves)[0]

    def _handover_at(self, norm: NormWeights) -> Handover:
        return NO_HANDOVER

    def first_norm(self, x: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
        if "norm" not in self._operations:
            return super().first_norm(x, norm)
        return self.add_norm(x, None, None, None, norm)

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
            total = inputs[0] if branch is None else total
            return (total, ops.cast(normed, total.dtype)), (amax, total, inputs[3], row_keys)

        def backward(saved: Any, *upstream: Tensor) -> Any:
            amax, total, gamma, row_keys = saved
            launch = add_norm.backward(total, upstream, gamma, row_keys, settings, handover.of_gradients(amax))
            d_residual, d_branch, sums = self._launch(launch)
            d_branch = ops.cast(d_branch, total.dtype) if launch.constants["APART"] else d_residual
            return None, None, d_residual, None if branch is None else d_branch, *ops.unstack(ops.sum(sums, axis=0))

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
        bias = bias_or_zeros(inner.bias, inner.kernel.shape[1])
        if matmul := self._relu_matmul(x, inner, outer, activation, noise):
            widening, narrowing = (ops.cast(layer.kernel, x.dtype) for layer in (inner, outer))
            (output,) = self._with_epilogues(matmul)(flatten_rows(x), widening, bias, narrowing, row_keys)
            return ops.reshape(output, (*x.shape[:-1], output.shape[-1]))
        kernel = activation_kernel(activation, noise, inner.bias is not None)

        def forward(wide: Tensor, bias: Tensor, row_keys: Tensor) -> Any:
            active = Quantized(*self._launch(kernel.forward(wide, bias, row_keys, None)))
            return (active.plain,), (wide if kernel.keeps_input else active.rest, bias, row_keys)

        def backward(saved: Any, upstream: Tensor) -> Any:
            kept, bias, row_keys = saved
            d_wide = Quantized(*self._launch(kernel.backward(kept, bias, row_keys, upstream, None)))
            return d_wide.plain, None if inner.bias is None else ops.sum(d_wide.rest, axis=0), None

        (active,) = bridge.with_gradient(forward, backward)(self.dense(x, inner, biased=False), bias, row_keys)
        return self.dense(active, outer, biased=False)

    def _relu_matmul(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, noise: Noise
    ) -> ReluMatmul | None:
        (hidden, size), count = inner.kernel.shape, self.multiprocessors
        is_plain = activation == RELU and not (inner.adapter or outer.adapter) and outer.kernel.shape[1] == hidden
        return (
            ReluMatmul(noise, x.shape[1], count) if count and is_plain and fits_epilogue(hidden, size, count) else None
        )

    def _with_epilogues(self, matmul: ReluMatmul) -> Any:
        def forward(x: Tensor, widening: Tensor, bias: Tensor, narrowing: Tensor, row_keys: Tensor) -> Any:
            active = Quantized(*self._launch(matmul.forward(x, widening, bias, row_keys)))
            return (ops.matmul(active.plain, narrowing),), (x, widening, narrowing, active.plain, active.rest)

        def backward(saved: Any, upstream: Tensor) -> Any:
            (x, widening, narrowing, active, bits), dtype = saved, upstream.dtype.name
            d_wide = Quantized(*self._launch(matmul.backward(upstream, narrowing, bits)))
            d_x, d_widening = bridge.dot(d_wide.plain, widening, 1, dtype), bridge.dot(x, d_wide.plain, 0, dtype)
            return d_x, d_widening, ops.sum(d_wide.rest, axis=0), bridge.dot(active, upstream, 0, dtype), None

        return bridge.with_gradient(forward, backward)

    def loss(
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, terms: LossTerms
    ) -> Tensor:
        if "loss" not in self._operations:
            return super().loss(hidden, output, labels, token_weights, terms)
        vocab_size = output.vocab_size

        def forward(table: Tensor, bias: Tensor | None, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> Any:
            logits = logits_of(hidden, OutputWeights(table, bias, vocab_size))
            launch = loss.forward_and_backward(logits, labels, token_weights, vocab_size, terms)
            losses, d_logits = self._launch(launch)
            return (ops.sum(losses),), (hidden, table, bias, d_logits)

        def backward(saved: Any, upstream: Tensor) -> Any:
            """`upstream` multiplies the small results, so the logits' gradient is not passed over again."""
            hidden, table, bias, d_logits = saved
            d_hidden = ops.matmul(d_logits, ops.cast(table, hidden.dtype)) * ops.cast(upstream, hidden.dtype)
            d_table = bridge.dot(d_logits, hidden, 0, "float32") * upstream
            return d_table, None if bias is None else sum_over_rows(d_logits) * upstream, d_hidden, None, None

        return summed_loss(forward, backward, output, *by_token_of(hidden, labels, token_weights, terms))


def activation_kernel(activation: Activation, noise: Noise, is_biased: bool) -> Relu | Smooth:
    return Relu(noise) if activation == RELU else Smooth(noise, activation, is_biased)
