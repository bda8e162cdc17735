"""The keys and methods that all model families share.

A family is one class. Its fields are the `model` section, and its methods list each layer's blocks.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator

from tfmp.config.keys import Count, Few, Length, Positive, Problem, Section, Share, key

DEFAULT_FAMILY = "transformer"


class FeedForwardConfig(NamedTuple):
    size: int
    activation: str = "relu"
    is_gated: bool = False
    dropout: float = 0.0

    def block_size(self, hidden: int) -> "BlockSize":
        matrices, saved = 2 + self.is_gated, self.size * (3 if self.is_gated else 1 + (self.activation != "relu"))
        weights, a_rank = matrices * hidden * self.size, matrices * (hidden + self.size)
        return BlockSize(weights, 2 * hidden + saved, False, (), ("ffn", "feed_forward"), a_rank)


class BlockSize(NamedTuple):
    """What is needed of a block before it is compiled."""

    weights: int  # in its matrices
    saved: int  # the values that a token leaves for the backward pass, less attention's scores
    attends: bool = False
    dense_widths: tuple[int, ...] = ()  # those that no shared key decides
    names: tuple[str, ...] = ()  # by which `train.lora.targets` may pick it: the last part of its own, and its kind
    weights_a_rank: int = 0  # in its adapters


def _allow_switch(value: Any) -> Any:
    return {"true": "all", "false": "none"}.get(str(value).lower(), value)


class ModelConfig(Section):
    """A model of residual blocks. A family adds its own keys, and says which blocks make a layer."""

    unfused: ClassVar[Mapping[str, str]] = {}  # why each of the family's own operations has no fused kernel
    retired_keys: ClassVar[tuple[str, ...]] = ()  # which checkpoints and exports may hold, though they have no effect

    type: str = key(DEFAULT_FAMILY, "`transformer`, `lstm`, `causal_lm`, or what a [plugin](plugins.md) registers.")
    encoder_layers: Few = key(6, "Layers in the encoder.")
    decoder_layers: Few = key(6, "Layers in the decoder.")
    hidden_size: Length = key(512, "The width of embeddings and layers.")
    heads: Count = key(8, "Attention heads.")
    kv_heads: Count | None = key(
        None,
        "Heads of keys and values, each shared by a group of query heads. It must divide `heads`, its default.",
    )
    head_size: Few | None = key(None, "The width of each head. If unset, it is `hidden_size` divided by `heads`.")
    norm_type: Literal["layer", "rms"] = key("layer", "`rms` is T5's norm, which subtracts no mean and adds no bias.")
    norm_epsilon: Positive = key(1e-5, "Added to the variance in layer normalisation.")
    max_positions: Length | None = key(
        None,
        "With `positions: learned`, the most tokens in a sentence. Otherwise only an export to `transformers` uses it.",
    )
    embedding_norm: bool = key(False, "Normalise the sum of each embedding and its position, as BART does.")
    bias: bool = key(True, "Whether the dense layers have biases.")
    scale_attention: bool = key(True, "Divide attention scores by the square root of the head's width.")
    scale_embeddings: bool = key(True, "Multiply embeddings by the square root of `hidden_size`.")
    scale_output: bool = key(False, "Divide the decoder's output by the square root of `hidden_size`, as T5 does.")
    tie_embeddings: Annotated[Literal["all", "target", "inputs", "none"], BeforeValidator(_allow_switch)] = key(
        "all",
        "`all` has one table for the source, the target and the output. `target` shares the target's with the output, "
        "`inputs` shares the source's with the target, and `none` has three.",
    )
    output_bias: bool = key(False, "Add a bias to the logits.")
    dropout: Share = key(0.1, "The dropout rate on embeddings and on each block's output.")
    attention_dropout: Share = key(0.1, "The dropout rate on attention weights.")

    @property
    def is_decoder_only(self) -> bool:
        """It reads a source and its translation as one sequence."""
        return not self.encoder_layers

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.heads

    @property
    def attention_size(self) -> int:
        """The width of all heads together."""
        return self.heads * self.head_width

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_size(self) -> int:
        """The width of all the keys' heads together, and of the values'."""
        return self.key_value_heads * self.head_width

    @property
    def attention_scale(self) -> float:
        return self.head_width**-0.5 if self.scale_attention else 1.0

    @property
    def has_source_table(self) -> bool:
        return self.tie_embeddings in ("target", "none")

    @property
    def has_output_table(self) -> bool:
        return self.tie_embeddings in ("inputs", "none")

    def attention_block_size(self, name: str) -> BlockSize:
        """It saves its input, the residual sum, the query, the key, the value and the context."""
        hidden, widths = self.hidden_size, 2 * (self.attention_size + self.key_size)
        return BlockSize(hidden * widths, 2 * hidden + widths, True, (), (name, "attention"), 4 * hidden + widths)

    def encoder_layer(self, name: str, policy: str, index: int) -> Sequence[Any]:
        """One layer's `tfmp.layers.Block`s, whose names begin with `name` and a dot."""
        raise NotImplementedError

    def decoder_layer(self, name: str, policy: str, index: int) -> Sequence[Any]:
        raise NotImplementedError

    def position_bias(self, name: str, policy: str, looks_ahead: bool) -> Any:
        """A stack's `tfmp.layers.PositionBias`, or None."""
        return None

    @property
    def position_encoding(self) -> str | None:
        """A value of the Transformer's `positions`, or None where the blocks know the order themselves."""
        return None

    @property
    def position_limit(self) -> int | None:
        return self.max_positions if self.position_encoding == "learned" else None

    @property
    def rotary_theta(self) -> float | None:
        """The base of the rotary positions in self-attention, if it has them."""
        return None

    @property
    def has_offset_norms(self) -> bool:
        """Whether a norm multiplies by one plus its weight."""
        return False

    @property
    def is_pre_norm(self) -> bool:
        return True

    @property
    def feed_forward(self) -> FeedForwardConfig | None:
        """The settings of `tfmp.layers.FeedForward`, if the family uses it."""
        return None

    def block_sizes(self, stack: str) -> Sequence[BlockSize]:
        """Of one layer, without a framework. Only a built-in family is asked: a plugin's blocks are measured."""
        raise NotImplementedError

    @classmethod
    def converters(cls) -> Sequence[Any]:
        """A `tfmp.models.huggingface.Converter` for each model of `transformers` that this family can express."""
        return ()

    def conflicts(self) -> Iterator[Problem]:
        """Keys that are each valid and cannot hold together: the path of the one to blame, and a message."""
        if self.head_size is None and self.hidden_size % self.heads:
            yield (
                ("model", "heads" if "heads" in self.model_fields_set else "hidden_size"),
                f"`model.heads` ({self.heads}) must divide `model.hidden_size` ({self.hidden_size}). Change either.",
            )
        if self.heads % self.key_value_heads:
            yield (
                ("model", "kv_heads"),
                f"`model.kv_heads` ({self.kv_heads}) must divide `model.heads` ({self.heads}). Change either.",
            )
        if self.rotary_theta and self.head_width % 2:
            yield (
                ("model", "positions" if "positions" in self.model_fields_set else "head_size"),
                f"Rotary positions turn a head's values in pairs, and a head has {self.head_width}. "
                "Set `model.head_size` to an even number.",
            )
        if self.hidden_size % 2 or self.hidden_size < 4:
            yield ("model", "hidden_size"), "`model.hidden_size` is split in halves. Make it even and at least 4."

    @classmethod
    def dropout_keys(cls) -> set[str]:
        """They are no part of the architecture, so a run may change them."""
        return {name for name in cls.model_fields if name.endswith("dropout")}
