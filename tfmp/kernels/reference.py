"""The reference kernels, in `keras.ops` with their gradients by hand. They run on every engine, device and shape."""

from dataclasses import replace
from typing import Any

import numpy as np
from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import (
    QKV,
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
from tfmp.kernels.output_layer import disagreement, smoothed_loss
from tfmp.kernels.tensors import (
    MASKED,
    add_bias,
    drop,
    pair_mask,
    project,
    scaled_where,
    shape_of,
    split_columns,
    sum_over_rows,
    to_float32,
)


class ReferenceKernels(Kernels):
    """Attention needs positions first, so every kernel swaps rows and positions on the way in and out.

    The compiler cancels each swap against its neighbour's, and none is left to run.
    """

    leans_on_xla_fusion = True

    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        product = project(x, layer.kernel)
        return self._with_adapter(add_bias(product, layer.bias) if biased else product, x, layer)

    def _with_adapter(self, product: Tensor, x: Tensor, layer: DenseWeights) -> Tensor:
        if (adapter := layer.adapter) is None:
            return product
        if adapter.dropout_rate and self.row_keys is not None:
            x = drop(x, Dropout(adapter.dropout_rate, self.row_keys, f"{layer.name}.lora"))
        return product + project(project(x, adapter.down), adapter.up)

    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        if inner.adapter or outer.adapter:
            return self._plain_feed_forward(x, inner, outer, activation, dropout)
        wide = add_bias(project(swap_rows_and_positions(x), inner.kernel), inner.bias)
        return swap_rows_and_positions(project(activate(wide, activation, _positions_first(dropout)), outer.kernel))

    def _plain_feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        return self.dense(activate(self.dense(x, inner), activation, dropout), outer, biased=False)

    def projection(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        if layer.adapter:  # whose dropout needs the rows first
            return self.dense(x, layer, biased)
        return swap_rows_and_positions(self.dense(swap_rows_and_positions(x), layer, biased))

    def project_qkv(self, inputs: Projections, options: AttentionOptions) -> QKV:
        """A matmul for each of the three, with the scale folded into the query's weights."""
        if any(layer.adapter for _, layer in inputs):
            return QKV([self.dense(x, layer) for x, layer in inputs])
        sizes = options.sizes(sum(layer.kernel.shape[1] for _, layer in inputs))
        projected: list[Tensor] = []
        for (x, layer), parts in zip(inputs, [sizes] if len(inputs) == 1 else [sizes[:1], sizes[1:]], strict=True):
            x = swap_rows_and_positions(x)
            # Without the barrier, Adam would join the parts' gradients three times.
            (whole,) = bridge.optimization_barrier(ops.cast(layer.kernel, x.dtype))
            biases = [None] * len(parts) if layer.bias is None else split_columns(layer.bias, parts)
            for kernel, bias in zip(split_columns(whole, parts), biases, strict=True):
                if not projected and options.scale != 1:
                    kernel, bias = (None if w is None else to_float32(w) * options.scale for w in (kernel, bias))
                is_key = len(projected) == 1  # its bias moves all of a query's scores alike, so changes nothing
                # XLA would join matmuls of one input, and then copy to part their results.
                product = project(*bridge.optimization_barrier(x, ops.cast(kernel, x.dtype)))
                projected.append(product if is_key else add_bias(product, bias))
        return QKV(projected, is_prepared=True)

    def rotate(self, projected: Tensor, positions: Tensor, rotary: Rotary, options: AttentionOptions) -> QKV:
        *turning, value = split_columns(projected, options.sizes(projected.shape[-1]))
        norms, angles = rotary.norms or (None, None), angles_of(positions, rotary)
        return QKV([*(_turned(x, angles, norm) for x, norm in zip(turning, norms, strict=True)), value])

    def attention(self, qkv: QKV, options: AttentionOptions, mask: AttentionMask, dropout: Dropout | None) -> Tensor:
        query, key, value = _three_parts(qkv, options)
        if not qkv.is_prepared:
            query, key, value = map(swap_rows_and_positions, (query, key, value))
            query = ops.cast(to_float32(query) * options.scale, query.dtype)
        key, value = (_for_each_query_head(x, options) for x in (key, value))
        context = attend(query, key, value, options.heads, visible_pairs(mask), dropout, options.position_bias)
        return swap_rows_and_positions(context)

    def first_norm(self, x: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
        x = swap_rows_and_positions(x)
        return swap_rows_and_positions(x), swap_rows_and_positions(normalize(x, norm))

    def add_norm(
        self, residual: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None, norm: NormWeights
    ) -> tuple[Tensor, Tensor]:
        residual, branch = map(swap_rows_and_positions, (residual, branch))
        total = residual + drop(add_bias(branch, bias), _positions_first(dropout))
        return swap_rows_and_positions(total), swap_rows_and_positions(normalize(total, norm))

    def loss(
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, terms: LossTerms
    ) -> Tensor:
        by_position = ops.transpose(labels), ops.transpose(token_weights)
        loss = smoothed_loss(swap_rows_and_positions(hidden), output, *by_position, terms.smoothing)
        return loss + disagreement(hidden, output, token_weights * terms.rdrop_weight) if terms.rdrop_weight else loss


def _positions_first(dropout: Dropout | None) -> Dropout | None:
    return dropout and replace(dropout, row_axis=1)


def angles_of(positions: Tensor, rotary: Rotary) -> Tensor:
    """[rows, positions, half a head]."""
    return to_float32(positions)[:, :, None] * rotary.frequencies


def _turned(x: Tensor, angles: Tensor, norm: NormWeights | None) -> Tensor:
    """In float32."""
    half, angles = angles.shape[-1], angles[:, :, None, None]
    heads = ops.reshape(to_float32(x), (*shape_of(x)[:2], x.shape[-1] // (2 * half), 2 * half))
    pairs = ops.reshape(normalize(heads, norm) if norm else heads, (*shape_of(heads)[:3], 2, half))
    turned = pairs * ops.cos(angles) + ops.flip(pairs, axis=3) * (ops.sin(angles) * np.array([[-1], [1]], np.float32))
    return ops.cast(ops.reshape(turned, shape_of(x)), x.dtype)


def _three_parts(qkv: QKV, options: AttentionOptions) -> list[Tensor]:
    *apart, last = qkv.parts
    sizes = options.sizes(sum(part.shape[-1] for part in qkv.parts))[len(apart) :]
    return [*apart, last] if len(sizes) == 1 else [*apart, *split_columns(last, sizes)]


def _for_each_query_head(x: Tensor, options: AttentionOptions) -> Tensor:
    """Repeats each head of keys or values for the group of query heads that share it."""
    if options.kv_heads == options.heads:
        return x
    tokens, size, group = shape_of(x)[:2], x.shape[-1] // options.kv_heads, options.heads // options.kv_heads
    repeated = ops.concatenate([ops.reshape(x, (*tokens, options.kv_heads, size))] * group, axis=-1)
    return ops.reshape(repeated, (*tokens, options.heads * size))


def visible_pairs(mask: AttentionMask) -> Tensor:
    visible = ops.equal(mask.query_segments[:, None, :, None], mask.key_segments[:, None, None, :])
    if not mask.causal:
        return visible
    positions = ops.arange(shape_of(mask.key_segments)[1], dtype="int32")
    if mask.window:
        visible = ops.logical_and(visible, positions[:, None] < positions[None, :] + mask.window)
    return ops.logical_and(visible, positions[:, None] >= positions[None, :])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor,
    dropout: Dropout | None = None,
    position_bias: Tensor | None = None,
) -> Tensor:
    """Inputs are [positions, rows, hidden], and the mask broadcasts to [rows, heads, queries, keys].

    With positions first, rows and heads merge into one batch dimension, so the matmuls need no transposed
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
        weights = scaled_where(pair_mask(dropout, by_row), probabilities, dropout.scale) if dropout else probabilities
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


def swap_rows_and_positions(x: Tensor) -> Tensor:
    return ops.transpose(x, (1, 0, 2))


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.beta is None:
        return rms_norm(x, norm.gamma, norm.epsilon)
    return layer_norm(x, norm.gamma, norm.beta, norm.epsilon)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    dtype = x.dtype

    @ops.custom_gradient
    def normalised(x: Tensor, gamma: Tensor) -> Any:
        wide = to_float32(x)
        inverse_size = ops.rsqrt(_row_mean(wide * wide) + epsilon)
        unit = wide * inverse_size

        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
            d_unit = to_float32(upstream) * gamma
            d_x = (d_unit - unit * _row_mean(d_unit * unit)) * inverse_size
            return ops.cast(d_x, dtype), sum_over_rows(to_float32(upstream) * unit)

        return ops.cast(unit * gamma, dtype), gradient

    return normalised(x, ops.convert_to_tensor(gamma))


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    dtype = x.dtype

    @ops.custom_gradient
    def normalised(x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        wide = to_float32(x)
        mean = _row_mean(wide)
        # Both moments come from one pass over x.
        inverse_deviation = ops.rsqrt(ops.relu(_row_mean(wide * wide) - mean * mean) + epsilon)
        unit = (wide - mean) * inverse_deviation

        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d_unit = to_float32(upstream) * gamma
            d_x = (d_unit - _row_mean(d_unit) - unit * _row_mean(d_unit * unit)) * inverse_deviation
            return ops.cast(d_x, dtype), sum_over_rows(to_float32(upstream) * unit), sum_over_rows(upstream)

        return ops.cast(unit * gamma + beta, dtype), gradient

    return normalised(x, ops.convert_to_tensor(gamma), ops.convert_to_tensor(beta))


def _row_mean(x: Tensor) -> Tensor:
    return ops.mean(x, axis=-1, keepdims=True)


_FUNCTIONS = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, approximate=False),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "swish": lambda x: x * ops.sigmoid(x),
}


def activate(x: Tensor, activation: Activation, dropout: Dropout | None) -> Tensor:
    function = _FUNCTIONS[activation.function]
    if activation.is_gated:
        gate, linear = ops.split(to_float32(x), 2, axis=-1)
        return drop(ops.cast(function(gate) * linear, x.dtype), dropout)
    if activation.function != "relu":
        return drop(ops.cast(function(to_float32(x)), x.dtype), dropout)

    @ops.custom_gradient
    def rectified(x: Tensor) -> Any:
        output = drop(ops.relu(x), dropout)
        scale = dropout.scale if dropout else 1.0
        # The output's zeros are both masks, so neither the input nor the hash is needed again.
        return output, lambda upstream: scaled_where(output > 0, upstream, scale)

    return rectified(x)
