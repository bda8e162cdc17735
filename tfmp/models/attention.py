"""The attention blocks."""

from keras import ops

from tfmp.config import ModelConfig
from tfmp.kernels.interface import Projections, Scoring, Tensor, Visibility
from tfmp.kernels.reference.attention import attend, swap_rows_and_slots
from tfmp.models.context import Rows, Step
from tfmp.models.stack import Block


class _Attention(Block):
    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config, config.attention_size)

    def attend_rows(
        self, inputs: Projections, visibility: Visibility, rows: Rows, bias: Tensor | None = None
    ) -> Tensor:
        dropout = rows.run.dropout(self.settings.attention_dropout, self.name)
        scoring = Scoring(self.settings.heads, self.settings.attention_scale, bias)
        return rows.run.kernels.attention(inputs, self.last.values(), scoring, visibility, dropout)

    def attend_step(self, query: Tensor, key_value: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
        """Slots first, as `attend` takes them."""
        key, value = ops.split(key_value, 2, axis=-1)
        query = query * self.settings.attention_scale
        return self.last(attend(query, key, value, self.settings.heads, mask, None, bias), biased=False)

    def attention_flops(self, width: int) -> int:
        return 4 * width * self.settings.attention_size


class SelfAttention(_Attention):
    def __init__(self, name: str, policy: str, config: ModelConfig, causal: bool) -> None:
        super().__init__(name, policy, config)
        self.causal = causal
        self.qkv = self.new_dense("qkv", config.hidden_size, 3 * config.attention_size)

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        visibility = Visibility(rows.segments, rows.segments, self.causal)
        return self.attend_rows([(x, self.qkv.values())], visibility, rows, rows.position_bias)

    def start(self, step: Step, memory: Tensor, beams: int, length: int) -> None:
        shape = (memory.shape[0] * beams, length, 2 * self.settings.attention_size)
        step.state[self.name] = ops.zeros(shape, self.compute_dtype)

    def decode(self, x: Tensor, step: Step) -> Tensor:
        size = self.settings.attention_size
        projected = ops.reshape(self.qkv(x), (-1, 1, 3 * size))
        slots = ops.arange(step.state[self.name].shape[1], dtype="int32")
        is_now = ops.equal(slots, step.position)[None, :, None]
        cache = step.state[self.name] = ops.where(is_now, projected[..., size:], step.state[self.name])
        query, cache = swap_rows_and_slots(projected[..., :size]), swap_rows_and_slots(cache)
        return ops.reshape(self.attend_step(query, cache, slots <= step.position, step.position_bias), tuple(x.shape))


class CrossAttention(_Attention):
    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy, config)
        self.query = self.new_dense("query", config.hidden_size, config.attention_size)
        self.key_value = self.new_dense("key_value", config.hidden_size, 2 * config.attention_size)

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        inputs = [(x, self.query.values()), (rows.memory, self.key_value.values())]
        return self.attend_rows(inputs, Visibility(rows.segments, rows.memory_segments), rows)

    def start(self, step: Step, memory: Tensor, beams: int, length: int) -> None:
        step.fixed[self.name] = swap_rows_and_slots(self.key_value(memory))

    def decode(self, x: Tensor, step: Step) -> Tensor:
        """A sentence's beams are its queries, so the source is never copied for each beam."""
        is_real = step.memory_segments[:, None, None, :] > 0
        return swap_rows_and_slots(self.attend_step(swap_rows_and_slots(self.query(x)), step.fixed[self.name], is_real))
