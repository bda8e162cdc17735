"""The keys and layers of a decoder alone. The defaults are Llama's."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from tfmp import layers
from tfmp.config.keys import CountOrZero, Length, Positive, Problem, Section, Share, Size, key
from tfmp.config.model import BlockSize, FeedForwardConfig, ModelConfig

Base = Annotated[float, Field(gt=1, allow_inf_nan=False)]


class RotaryScaling(Section):
    factor: Positive = key(1.0, "The frequencies are divided by this.")
    original_positions: Length | None = key(
        None, "If set, only the slow frequencies are, as in Llama 3.1. This is the length that it was first trained on."
    )
    low_freq_factor: Positive = key(1.0, "A frequency with fewer turns in that length is divided in full.")
    high_freq_factor: Positive = key(4.0, "A frequency with more turns in that length is kept.")


class CausalLM(ModelConfig):
    encoder_layers: Annotated[int, Field(ge=0, le=0)] = key(0, "It has no encoder.")
    norm_type: Literal["rms"] = key("rms", "Its norms subtract no mean and add no bias.")
    bias: bool = key(False, "Whether the dense layers have biases.")
    scale_embeddings: bool = key(False, "Multiply embeddings by the square root of `hidden_size`.")
    dropout: Share = key(0.0, "The dropout rate on embeddings and on each block's output.")
    attention_dropout: Share = key(0.0, "The dropout rate on attention weights.")
    ffn_size: Size = key(2048, "The inner width of the feed-forward blocks, which are gated.")
    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = key("swish", "The feed-forward blocks' function.")
    qkv_bias: bool = key(False, "Give the query, the key and the value a bias even without `bias`, as Qwen2 does.")
    qk_norm: bool = key(False, "Normalise each head of queries and keys, as Qwen3 and Gemma 3 do.")
    output_norm: bool = key(False, "Normalise each block's output too, as Gemma 3 does.")
    norm_offset: bool = key(False, "A norm multiplies by one plus its weight, as Gemma 3's do.")
    query_scalar: Positive | None = key(None, "Scores are divided by the root of this, in place of the head's width.")
    rotary_base: Base = key(10_000.0, "The base of the rotary positions' wavelengths, or `rope_theta`.")
    rotary_scaling: RotaryScaling = key(RotaryScaling(), "")
    window: Length | None = key(None, "A token attends to only this many tokens, itself among them.")
    full_attention_layers: tuple[CountOrZero, ...] = key((), "The layers that have no `window`, counted from 0.")
    window_rotary_base: Base | None = key(None, "The base in the layers with a window, which are then not scaled.")
    exported_as: str | None = key(None, "The `model_type` of an export to `transformers`, where several would fit.")

    def encoder_layer(self, name: str, policy: str, index: int) -> list["layers.Block"]:
        return []

    def decoder_layer(self, name: str, policy: str, index: int) -> list["layers.Block"]:
        from tfmp.models.causal_lm.blocks import Attention, FeedForward

        return [Attention(f"{name}.self_attention", policy, self, index), FeedForward(f"{name}.ffn", policy, self)]

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.window

    @property
    def attention_scale(self) -> float:
        return self.query_scalar**-0.5 if self.query_scalar else super().attention_scale

    @property
    def has_source_table(self) -> bool:
        return False

    @property
    def has_offset_norms(self) -> bool:
        return self.norm_offset

    @property
    def rotary_theta(self) -> float:
        return self.rotary_base

    @property
    def feed_forward(self) -> FeedForwardConfig:
        return FeedForwardConfig(self.ffn_size, self.activation, is_gated=True)

    def block_sizes(self, stack: str) -> list[BlockSize]:
        attention, ffn = self.attention_block_size("self_attention"), self.feed_forward.block_size(self.hidden_size)
        attention = attention._replace(saved=attention.saved + self.qk_norm * (self.attention_size + 2 * self.key_size))
        return [size._replace(saved=size.saved + self.output_norm * self.hidden_size) for size in (attention, ffn)]

    @classmethod
    def converters(cls) -> Sequence[Any]:
        from tfmp.models.causal_lm.converter import Gemma3, Gemma3WithVision, Llama, Mistral, Qwen2, Qwen3

        return Llama(), Mistral(), Qwen2(), Qwen3(), Gemma3(), Gemma3WithVision()

    def conflicts(self) -> Iterator[Problem]:
        if self.output_norm and self.bias:
            yield ("model", "bias"), "A block's last bias would come after `model.output_norm`. Turn either off."
        if any(layer >= self.decoder_layers for layer in self.full_attention_layers):
            yield (
                ("model", "full_attention_layers"),
                f"`model.full_attention_layers` counts from 0 to {self.decoder_layers - 1}. Remove the others.",
            )
        if self.rotary_scaling.low_freq_factor >= self.rotary_scaling.high_freq_factor:
            yield ("model", "rotary_scaling"), "`low_freq_factor` must be below `high_freq_factor`. Change either."
        yield from super().conflicts()
