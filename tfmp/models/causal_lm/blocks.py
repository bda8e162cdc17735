"""A language model's blocks. In a search, the prompt's keys and values are held once, for all of its beams."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from tfmp.kernels.interface import AttentionMask, Rotary, Tensor
from tfmp.kernels.sinusoids import rotary_frequencies
from tfmp.kernels.tensors import MASKED, shape_of
from tfmp.layers import attention, feed_forward
from tfmp.layers.context import INFERENCE, DecodeSizes, DecodeState, Pass, Rows, Step
from tfmp.layers.core import Dense, Norm
from tfmp.layers.stack import Block
from tfmp.models.causal_lm.config import CausalLM

PROMPT_LENGTH = "prompt_length"  # in `DecodeState.source`; less its last token, which the first step reads


class Attention(attention.SelfAttention):
    input_role: str | None = "qkv"  # type: ignore[assignment]
    settings: CausalLM

    def __init__(self, name: str, policy: str, config: CausalLM, layer: int) -> None:
        super().__init__(name, policy, config, causal=True)
        self.window, self._frequencies = config.window_of(layer), _frequencies(config, layer).astype(np.float32)
        roles = ("query", "key") if config.qk_norm else ()
        self.head_norms = [Norm(f"{name}.{role}.norm", policy, config, config.head_width) for role in roles]
        self.output_norm = _output_norm(self, config)

    def new_dense(self, role: str, inputs: int, outputs: int | Sequence[int]) -> Dense:
        has_bias = self.settings.bias or (role == "qkv" and self.settings.qkv_bias)
        return Dense(f"{self.name}.{role}", self.dtype_policy.name, inputs, outputs, has_bias)

    def rotary(self) -> Rotary:
        return Rotary(self._frequencies, tuple(norm.values() for norm in self.head_norms))

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        return _normed(super().call(x, rows), self.output_norm, rows.run)

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        super().start(state, sizes)
        self.start_source(state, sizes)

    def read_prompt(self, x: Tensor, rows: Rows, entries: dict[str, Tensor]) -> Tensor:
        qkv, mask = self.project(x, rows), AttentionMask(rows.segments, rows.segments, True, self.window)
        entries |= self.source_entries(qkv.parts[1:])
        return _normed(self.attend_rows(qkv, mask, rows), self.output_norm, rows.run)

    def decode(self, x: Tensor, step: Step) -> Tensor:
        source, sizes = step.state.source, step.sizes
        positions = source[PROMPT_LENGTH] + step.positions
        query, (prompt_key, prompt_value) = self.write_cache(x, positions, step), map(source.get, self.entry_names())
        key, value = self.read_cache(step)
        width, written = shape_of(prompt_key)[2], ops.arange(sizes.capacity * sizes.beams, dtype="int32") // sizes.beams
        of_prompt = self._in_window(step.source_bias, positions, ops.arange(width, dtype="int32"))
        of_cache = self._in_window(step.cache_bias, step.positions, written)
        scores = [self.scores(query, prompt_key) + of_prompt, self.scores(query, key) + of_cache]
        weights = ops.cast(ops.softmax(ops.concatenate(scores, axis=-1)), query.dtype)
        context = self.weighted_sums(weights[..., :width], prompt_value) + self.weighted_sums(
            weights[..., width:], value
        )
        return _normed(self.last(context, biased=False), self.output_norm, INFERENCE)

    def _in_window(self, bias: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return ops.where(queries[:, None, None, None] - keys < self.window, bias, MASKED) if self.window else bias

    def attention_flops(self, width: int) -> int:
        """A causal mask leaves half of the row."""
        return super().attention_flops(min(-(-width // 2), self.window or width))


class FeedForward(feed_forward.FeedForward):
    def __init__(self, name: str, policy: str, config: CausalLM) -> None:
        super().__init__(name, policy, config)
        self.output_norm = _output_norm(self, config)

    def _expand(self, x: Tensor, run: Pass) -> Tensor:
        return _normed(super()._expand(x, run), self.output_norm, run)


def _frequencies(config: CausalLM, layer: int) -> np.ndarray:
    if config.window_rotary_base and config.window_of(layer):
        return rotary_frequencies(config.head_width, config.window_rotary_base)
    frequencies, scaling = rotary_frequencies(config.head_width, config.rotary_base), config.rotary_scaling
    turns = frequencies * (scaling.original_positions or 0) / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _output_norm(block: Block, config: CausalLM) -> Norm | None:
    if not config.output_norm:
        return None
    block.input_role = None  # the result is no longer `last`'s as it is
    return Norm(f"{block.last.name}.norm", block.dtype_policy.name, config)


def _normed(x: Tensor, norm: Norm | None, run: Pass) -> Tensor:
    return x if norm is None else run.kernels.first_norm(x, norm.values())[1]
