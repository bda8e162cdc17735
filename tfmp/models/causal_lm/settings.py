"""A language model's config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field

from tfmp.config.keys import Few, Size
from tfmp.errors import InputError
from tfmp.models.huggingface import ActivationName, HuggingFaceFile, read_json, validated

FULL, SLIDING = "full_attention", "sliding_attention"
_PARTIAL = "partial_rotary_factor"
# Each with the value that changes nothing.
_UNSUPPORTED: dict[str, Any] = dict.fromkeys(
    ("attn_logit_softcapping", "final_logit_softcapping", "quantization_config")
)
_UNSUPPORTED |= {"use_bidirectional_attention": False, "is_causal": True, _PARTIAL: 1}


class EndTokens(HuggingFaceFile):
    eos_token_id: int | list[int] | None = None

    @property
    def ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class Rope(HuggingFaceFile):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int | None = None
    partial_rotary_factor: float | None = None
    full_attention: "Rope | None" = None  # these two are Gemma's
    sliding_attention: "Rope | None" = None

    def ours(self, folder: Path, positions: int) -> dict[str, Any]:
        if self.rope_type not in ("default", "linear", "llama3"):
            raise InputError(
                f"{folder / 'config.json'}: `rope_type` is {self.rope_type!r}, and tfmp has only default, linear and "
                "llama3. Choose a model with one of those."
            )
        scaling: dict[str, Any] = {} if self.rope_type == "default" else {"factor": self.factor}
        if self.rope_type == "llama3":
            scaling |= self.model_dump(include={"low_freq_factor", "high_freq_factor"})
            scaling["original_positions"] = self.original_max_position_embeddings or positions
        return {"rotary_base": self.rope_theta, "rotary_scaling": scaling}


class HuggingFaceConfig(HuggingFaceFile):
    """The defaults are those of `transformers`, whose older releases save only what differs from them."""

    vocab_size: Size = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: Few = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: ActivationName = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float | None = None
    rope_theta: float = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # where `transformers` 5 has those two
    sliding_window: int | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_sliding_window: bool = False  # these two are Qwen's
    max_window_layers: int = 28
    hidden_activation: ActivationName = "gelu_pytorch_tanh"  # and these four are Gemma's
    query_pre_attn_scalar: float = 256
    rope_local_base_freq: float = 10_000.0
    sliding_window_pattern: Few = 6

    @classmethod
    def of(cls, folder: Path, defaults: Mapping[str, Any], section: str | None = None) -> "HuggingFaceConfig":
        keys = read_json(path := folder / "config.json", dict[str, Any])
        own = validated(keys.get(section) or {}, dict[str, Any], path) if section else keys
        hf = validated({**defaults, **own}, cls, path)
        stated = keys | own | {_PARTIAL: hf.rotary(FULL).partial_rotary_factor or own.get(_PARTIAL)}
        for key, neutral in _UNSUPPORTED.items():
            if stated.get(key) not in (None, neutral):
                raise InputError(
                    f"{path}: `{key}` is {stated[key]!r:.60}, which tfmp cannot honour. Choose a model without it."
                )
        return hf

    def rotary(self, kind: str) -> Rope:
        both = self.rope_scaling or self.rope_parameters or Rope()
        rope = getattr(both, kind) or (both if kind == FULL else Rope())
        base = rope.rope_theta or (self.rope_theta if kind == FULL else self.rope_local_base_freq)
        return rope.model_copy(update={"rope_theta": base})
