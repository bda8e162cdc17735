"""The attention blocks. They own the projections, the rotary positions and the cache. Kernels start at q, k and v."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from keras import ops

from tfmp.config import ModelConfig
from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import QKV, AttentionMask, AttentionOptions, Rotary, Tensor
from tfmp.kernels.sinusoids import rotary_frequencies
from tfmp.kernels.tensors import shape_of, split_columns, to_float32
from tfmp.layers.context import INFERENCE, DecodeSizes, DecodeState, Rows, Step
from tfmp.layers.stack import Block


class _Attention(Block):
    kind = "attention"

    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config, config.attention_size)
        self.options = AttentionOptions(config.heads, config.key_value_heads, config.attention_scale)

    def attend_rows(self, qkv: QKV, mask: AttentionMask, rows: Rows, bias: Tensor | None = None) -> Tensor:
        kernels, dropout = rows.run.kernels, rows.run.dropout(self.settings.attention_dropout, self.name)
        context = kernels.attention(qkv, replace(self.options, position_bias=bias), mask, dropout)
        return kernels.projection(context, self.last.values(), biased=False)

    def attend_by_matmuls(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """Keys and values are [sentences, key-value heads, positions, width]."""
        weights = ops.cast(ops.softmax(self.scores(query, key) + bias), query.dtype)
        return self.last(self.weighted_sums(weights, value), biased=False)

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """[sentences, heads, beams, positions]. The beams and a group's heads are the queries, so no key is copied."""
        (sentences, beams, _), heads, kv_heads = shape_of(query), self.options.heads, self.options.kv_heads
        in_groups = (sentences, beams, kv_heads, heads // kv_heads, self.settings.head_width)
        scores = ops.einsum("sqhgd,shkd->shgqk", ops.reshape(query * self.options.scale, in_groups), key)
        return to_float32(ops.reshape(scores, (sentences, heads, beams, shape_of(key)[2])))

    def weighted_sums(self, weights: Tensor, value: Tensor) -> Tensor:
        (sentences, heads, beams, positions), kv_heads = shape_of(weights), self.options.kv_heads
        in_groups = ops.reshape(weights, (sentences, kv_heads, heads // kv_heads, beams, positions))
        context = ops.einsum("shgqk,shkd->sqhgd", in_groups, value)
        return ops.reshape(context, (sentences, beams, self.settings.attention_size))

    def split_heads(self, x: Tensor) -> Tensor:
        width = self.settings.head_width
        return ops.reshape(x, (*shape_of(x)[:2], x.shape[-1] // width, width))

    def entry_names(self) -> tuple[str, str]:
        return f"{self.name}.key", f"{self.name}.value"

    def start_source(self, state: DecodeState, sizes: DecodeSizes) -> None:
        shape = (sizes.sentences, self.options.kv_heads, sizes.width, self.settings.head_width)
        state.source.update({name: ops.zeros(shape, self.compute_dtype) for name in self.entry_names()})

    def source_entries(self, key_and_value: Sequence[Tensor]) -> dict[str, Tensor]:
        parts = zip(self.entry_names(), key_and_value, strict=True)
        return {name: ops.transpose(self.split_heads(part), (0, 2, 1, 3)) for name, part in parts}

    def attention_flops(self, width: int) -> int:
        return 4 * width * self.settings.attention_size


class SelfAttention(_Attention):
    input_role = "qkv"
    window: int | None = None

    def __init__(self, name: str, policy: str, config: ModelConfig, causal: bool) -> None:
        super().__init__(name, policy, config)
        self.causal = causal
        self.qkv = self.new_dense("qkv", config.hidden_size, (config.attention_size, config.key_size, config.key_size))

    def rotary(self) -> Rotary | None:
        theta = self.settings.rotary_theta
        return Rotary(rotary_frequencies(self.settings.head_width, theta).astype(np.float32)) if theta else None

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        mask = AttentionMask(rows.segments, rows.segments, self.causal, self.window)
        return self.attend_rows(self.project(x, rows), mask, rows, rows.position_bias)

    def project(self, x: Tensor, rows: Rows) -> QKV:
        kernels = rows.run.kernels
        if rotary := self.rotary():
            return kernels.project_rotated(x, self.qkv.values(), rows.positions, rotary, self.options)
        return kernels.project_qkv([(x, self.qkv.values())], self.options)

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        shape = (sizes.sentences * self.options.kv_heads * sizes.capacity * sizes.beams, self.settings.head_width)
        state.cache.update({name: bridge.new_cache(shape, self.compute_dtype) for name in self.entry_names()})

    def decode(self, x: Tensor, step: Step) -> Tensor:
        query = self.write_cache(x, step.positions, step)
        if step.past_rows is not None:
            key, value = (bridge.get_rows(step.state.cache[name], step.past_rows) for name in self.entry_names())
            return self._attend_by_sums(query, key, value, step.cache_bias)
        key, value = self.read_cache(step)
        return self.attend_by_matmuls(query, key, value, step.cache_bias)

    def write_cache(self, x: Tensor, positions: Tensor, step: Step) -> Tensor:
        """Returns the query."""
        projected = self.qkv(x)
        if rotary := self.rotary():
            query, key, value = INFERENCE.kernels.rotate(projected, positions[:, None], rotary, self.options).parts
        else:
            query, key, value = split_columns(projected, self.options.sizes(projected.shape[-1]))
        both = ops.concatenate([key, value], axis=-1)
        # Later sentences take over this slot, and a mask cannot hide an infinity. A NaN query reports it instead.
        is_finite = ops.all(ops.isfinite(both), axis=-1, keepdims=True)
        query, new_entries = ops.where(is_finite, query, math.nan), ops.split(ops.where(is_finite, both, 0), 2, axis=-1)
        cache, width = step.state.cache, self.settings.head_width
        for name, new in zip(self.entry_names(), new_entries, strict=True):
            cache[name] = bridge.write_cache(cache[name], step.cache_rows, ops.reshape(new, (-1, width)))
        return query

    def read_cache(self, step: Step) -> list[Tensor]:
        sizes = step.sizes
        shape = (sizes.sentences, self.options.kv_heads, sizes.capacity * sizes.beams, self.settings.head_width)
        return [ops.reshape(step.state.cache[name], shape) for name in self.entry_names()]

    def _attend_by_sums(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """Keys and values are [sentences, heads, beams, positions, width].

        A GPU's matmuls waste most of a tile on one query. XLA fuses each sum with the gather that feeds it.
        """
        queries = ops.transpose(self.split_heads(to_float32(query) * self.options.scale), (0, 2, 1, 3))
        weights = ops.softmax(ops.sum(queries[:, :, :, None] * to_float32(key), axis=-1) + bias)
        context = ops.transpose(ops.sum(weights[..., None] * to_float32(value), axis=3), (0, 2, 1, 3))
        return self.last(ops.cast(ops.reshape(context, shape_of(query)), query.dtype), biased=False)


def cache_rows(positions: Tensor, sizes: DecodeSizes, kv_heads: int) -> Tensor:
    """Where each sentence's, beam's and head's entry goes in a cache of [sentences, kv_heads, capacity, beams] rows."""
    sentences, beams, heads = (ops.arange(count, dtype="int32") for count in (sizes.sentences, sizes.beams, kv_heads))
    places = (sentences[:, None] * kv_heads + heads) * sizes.capacity + positions[:, None]
    return ops.reshape(places[:, None, :] * sizes.beams + beams[:, None], (-1,))


def past_rows(ancestors: Tensor, sizes: DecodeSizes, heads: int, kv_heads: int) -> Tensor:
    """Each beam's own entries in that cache, for each query head.

    Positions yet to come all point at one, so they cost no bandwidth.
    """
    places = ops.where(ancestors > 0, ops.arange(sizes.capacity, dtype="int32") * sizes.beams + ancestors - 1, 0)
    shared = ops.arange(sizes.sentences * heads, dtype="int32") // (heads // kv_heads)
    return ops.reshape(shared * (sizes.capacity * sizes.beams), (-1, heads, 1, 1)) + places[:, None]


class CrossAttention(_Attention):
    input_role = "query"
    source_role = "key_value"

    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config)
        self.query = self.new_dense("query", config.hidden_size, config.attention_size)
        self.key_value = self.new_dense("key_value", config.hidden_size, (config.key_size, config.key_size))

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        inputs = [(x, self.query.values()), (rows.memory, self.key_value.values())]
        qkv = rows.run.kernels.project_qkv(inputs, self.options)
        return self.attend_rows(qkv, AttentionMask(rows.segments, rows.memory_segments), rows)

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        self.start_source(state, sizes)

    def read_source(self, memory: Tensor) -> dict[str, Tensor]:
        return self.source_entries(ops.split(self.key_value(memory), 2, axis=-1))

    def decode(self, x: Tensor, step: Step) -> Tensor:
        key, value = (step.state.source[name] for name in self.entry_names())
        return self.attend_by_matmuls(self.query(x), key, value, step.source_bias)
