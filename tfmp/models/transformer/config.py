"""The Transformer's keys and layers."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from tfmp import layers
from tfmp.config.keys import Length, Problem, Share, Size, key
from tfmp.config.model import BlockSize, FeedForwardConfig, ModelConfig


class Transformer(ModelConfig):
    ffn_size: Size = key(2048, "The inner width of the feed-forward blocks.")
    norm: Literal["pre", "post"] = key("pre", "Normalise before or after each block.")
    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = key(
        "relu", "The feed-forward blocks' function. `gelu_tanh` is GELU's approximation by tanh."
    )
    gated_ffn: bool = key(False, "Multiply the activation by a second projection, as Flan-T5 does.")
    positions: Literal["concatenated", "interleaved", "marian", "m2m_100", "learned", "relative", "rotary"] = key(
        "concatenated",
        "`concatenated` adds sines and then cosines from position 1, `m2m_100` does so from 2, `interleaved` "
        "alternates them from 0, and `marian` is OPUS-MT's table. `learned` is BART's table of `max_positions`. "
        "`relative` is T5's learnt bias on attention scores. `rotary` turns the queries and keys of self-attention, as "
        "Llama does.",
    )
    rotary_base: Annotated[float, Field(gt=1, allow_inf_nan=False)] = key(
        10_000.0, "With `positions: rotary`, the base of the wavelengths, which `transformers` calls `rope_theta`."
    )
    relative_buckets: Annotated[int, Field(ge=4, le=4096)] = key(
        32, "With `positions: relative`, the number of groups of distances that each get a bias."
    )
    relative_max_distance: Length = key(128, "With `positions: relative`, all longer distances share one bias.")
    ffn_dropout: Share = key(0.1, "The dropout rate inside the feed-forward blocks.")

    def encoder_layer(self, name: str, policy: str, index: int) -> list["layers.Block"]:
        return [
            layers.SelfAttention(f"{name}.self_attention", policy, self, causal=False),
            layers.FeedForward(f"{name}.ffn", policy, self),
        ]

    def decoder_layer(self, name: str, policy: str, index: int) -> list["layers.Block"]:
        return [
            layers.SelfAttention(f"{name}.self_attention", policy, self, causal=True),
            layers.CrossAttention(f"{name}.cross_attention", policy, self),
            layers.FeedForward(f"{name}.ffn", policy, self),
        ]

    def position_bias(self, name: str, policy: str, looks_ahead: bool) -> "layers.PositionBias | None":
        if self.positions != "relative":
            return None
        return layers.PositionBias(
            name, policy, self.heads, self.relative_buckets, self.relative_max_distance, looks_ahead
        )

    @property
    def position_encoding(self) -> str:
        return self.positions

    @property
    def rotary_theta(self) -> float | None:
        return self.rotary_base if self.positions == "rotary" else None

    @property
    def is_pre_norm(self) -> bool:
        return self.norm == "pre"

    @property
    def feed_forward(self) -> FeedForwardConfig:
        return FeedForwardConfig(self.ffn_size, self.activation, self.gated_ffn, self.ffn_dropout)

    def block_sizes(self, stack: str) -> list[BlockSize]:
        attending = ["self_attention", *["cross_attention"] * (stack == "decoder")]
        return [*map(self.attention_block_size, attending), self.feed_forward.block_size(self.hidden_size)]

    @classmethod
    def converters(cls) -> Sequence[Any]:
        from tfmp.models.bart.converter import Bart, MBart
        from tfmp.models.m2m_100.converter import M2M100
        from tfmp.models.marian.converter import Marian
        from tfmp.models.t5.converter import T5

        return Marian(), T5(), Bart(), MBart(), M2M100()

    def conflicts(self) -> Iterator[Problem]:
        if self.positions == "relative" and self.relative_max_distance <= self.relative_buckets // 2:
            yield (
                ("model", "relative_max_distance"),
                "`model.relative_max_distance` must be over half of `model.relative_buckets` "
                f"({self.relative_buckets}). Change either.",
            )
        if self.positions == "learned" and not self.max_positions:
            yield (
                ("model", "positions"),
                "Learned positions need `model.max_positions`, the length of their table. Set it.",
            )
        yield from super().conflicts()
