"""The attention blocks."""

import math

from keras import ops

from tfmp.config import ModelConfig
from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import AttentionMask, AttentionOptions, Projections, Tensor
from tfmp.kernels.tensors import shape_of, to_float32
from tfmp.layers.context import DecodeSizes, DecodeState, Rows, Step
from tfmp.layers.stack import Block


class _Attention(Block):
    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config, config.attention_size)

    def attend_rows(self, inputs: Projections, mask: AttentionMask, rows: Rows, bias: Tensor | None = None) -> Tensor:
        dropout = rows.run.dropout(self.settings.attention_dropout, self.name)
        options = AttentionOptions(self.settings.heads, self.settings.attention_scale, bias)
        return rows.run.kernels.attention(inputs, self.last.values(), options, mask, dropout)

    def attend_by_matmuls(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """Keys and values are [sentences, heads, positions, width]. The beams are the queries, so neither is copied."""
        scores = ops.einsum("sqhd,shkd->shqk", self.split_heads(query * self.settings.attention_scale), key)
        weights = ops.cast(ops.softmax(to_float32(scores) + bias), query.dtype)
        context = ops.einsum("shqk,shkd->sqhd", weights, value)
        return self.last(ops.reshape(context, shape_of(query)), biased=False)

    def split_heads(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (*shape_of(x)[:2], self.settings.heads, self.settings.head_width))

    def entry_names(self) -> tuple[str, str]:
        return f"{self.name}.key", f"{self.name}.value"

    def attention_flops(self, width: int) -> int:
        return 4 * width * self.settings.attention_size


class SelfAttention(_Attention):
    input_role = "qkv"

    def __init__(self, name: str, policy: str, config: ModelConfig, causal: bool) -> None:
        super().__init__(name, policy, config)
        self.causal = causal
        self.qkv = self.new_dense("qkv", config.hidden_size, 3 * config.attention_size)

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        mask = AttentionMask(rows.segments, rows.segments, self.causal)
        return self.attend_rows([(x, self.qkv.values())], mask, rows, rows.position_bias)

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        shape = (sizes.sentences * self.settings.heads * sizes.capacity * sizes.beams, self.settings.head_width)
        state.cache.update({name: bridge.new_cache(shape, self.compute_dtype) for name in self.entry_names()})

    def decode(self, x: Tensor, step: Step) -> Tensor:
        query, both = ops.split(self.qkv(x), [self.settings.attention_size], axis=-1)
        # Later sentences take over this slot, and a mask cannot hide an infinity. A NaN query reports it instead.
        is_finite = ops.all(ops.isfinite(both), axis=-1, keepdims=True)
        query, new_entries = ops.where(is_finite, query, math.nan), ops.split(ops.where(is_finite, both, 0), 2, axis=-1)
        heads, width, cache = self.settings.heads, self.settings.head_width, step.state.cache
        for name, new in zip(self.entry_names(), new_entries, strict=True):
            cache[name] = bridge.write_cache(cache[name], step.cache_rows, ops.reshape(new, (-1, width)))
        if step.past_rows is not None:
            key, value = (bridge.get_rows(cache[name], step.past_rows) for name in self.entry_names())
            return self._attend_by_sums(query, key, value, step.cache_bias)
        shape = (step.sizes.sentences, heads, step.sizes.capacity * step.sizes.beams, width)
        key, value = (ops.reshape(cache[name], shape) for name in self.entry_names())
        return self.attend_by_matmuls(query, key, value, step.cache_bias)

    def _attend_by_sums(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """Keys and values are [sentences, heads, beams, positions, width].

        A GPU's matmuls waste most of a tile on one query. XLA fuses each sum with the gather that feeds it.
        """
        queries = ops.transpose(self.split_heads(to_float32(query) * self.settings.attention_scale), (0, 2, 1, 3))
        weights = ops.softmax(ops.sum(queries[:, :, :, None] * to_float32(key), axis=-1) + bias)
        context = ops.transpose(ops.sum(weights[..., None] * to_float32(value), axis=3), (0, 2, 1, 3))
        return self.last(ops.cast(ops.reshape(context, shape_of(query)), query.dtype), biased=False)


def cache_rows(positions: Tensor, sizes: DecodeSizes, heads: int) -> Tensor:
    """Where each sentence's, beam's and head's entry goes in a cache of [sentences, heads, capacity, beams] rows."""
    sentences, beams, each_head = (ops.arange(count, dtype="int32") for count in (sizes.sentences, sizes.beams, heads))
    slots = (sentences[:, None] * heads + each_head) * sizes.capacity + positions[:, None]
    return ops.reshape(slots[:, None, :] * sizes.beams + beams[:, None], (-1,))


def past_rows(ancestors: Tensor, sizes: DecodeSizes, heads: int) -> Tensor:
    """Each beam's own entries in that cache. Positions yet to come all point at one, so they cost no bandwidth."""
    places = ops.where(ancestors > 0, ops.arange(sizes.capacity, dtype="int32") * sizes.beams + ancestors - 1, 0)
    firsts = ops.arange(sizes.sentences * heads, dtype="int32") * (sizes.capacity * sizes.beams)
    return ops.reshape(firsts, (-1, heads, 1, 1)) + places[:, None]


class CrossAttention(_Attention):
    input_role = "query"
    source_role = "key_value"

    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config)
        self.query = self.new_dense("query", config.hidden_size, config.attention_size)
        self.key_value = self.new_dense("key_value", config.hidden_size, 2 * config.attention_size)

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        inputs = [(x, self.query.values()), (rows.memory, self.key_value.values())]
        return self.attend_rows(inputs, AttentionMask(rows.segments, rows.memory_segments), rows)

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        shape = (sizes.sentences, self.settings.heads, sizes.width, self.settings.head_width)
        state.source.update({name: ops.zeros(shape, self.compute_dtype) for name in self.entry_names()})

    def read_source(self, memory: Tensor) -> dict[str, Tensor]:
        parts = zip(self.entry_names(), ops.split(self.key_value(memory), 2, axis=-1), strict=True)
        return {name: ops.transpose(self.split_heads(part), (0, 2, 1, 3)) for name, part in parts}

    def decode(self, x: Tensor, step: Step) -> Tensor:
        key, value = (step.state.source[name] for name in self.entry_names())
        return self.attend_by_matmuls(self.query(x), key, value, step.source_bias)
