"""The settings and the weights' names of Llama and its kin in `transformers`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from tfmp.data.tokenizer import Tokenizers, Vocabulary
from tfmp.errors import InputError
from tfmp.models.causal_lm import tokenizer
from tfmp.models.causal_lm.config import CausalLM
from tfmp.models.causal_lm.settings import FULL, SLIDING, EndTokens, HuggingFaceConfig
from tfmp.models.huggingface import (
    ACTIVATIONS,
    Converter,
    Stored,
    TheirTokenizer,
    Weight,
    dense,
    norm,
    read_json,
    tables,
)

_LLAMA = {"type": "causal_lm", "scale_attention": True, "scale_output": False, "output_bias": False}
_LLAMA |= dict.fromkeys(
    ("embedding_norm", "scale_embeddings", "qkv_bias", "qk_norm", "output_norm", "norm_offset"), False
)
_LLAMA |= {"query_scalar": None, "window_rotary_base": None}


class Llama(Converter[CausalLM]):
    model_type, title, architecture = "llama", "Llama", "LlamaForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _LLAMA | {"window": None}
    defaults: ClassVar[dict[str, Any]] = {}  # those of `transformers` that are not its Llama's

    def read_config(self, folder: Path) -> HuggingFaceConfig:
        return HuggingFaceConfig.of(folder, self.defaults)

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        stated = [
            read_json(folder / name, EndTokens, EndTokens()) for name in ("generation_config.json", "config.json")
        ]
        return tokenizer.read_tokenizer(folder, self.read_config(folder).vocab_size, stated[0].ids or stated[1].ids)

    def read_settings(self, folder: Path, weights: Stored) -> dict[str, Any]:
        hf = self.read_config(folder)
        if hf.attention_bias != hf.mlp_bias:
            raise InputError(
                f"{folder / 'config.json'}: `attention_bias` and `mlp_bias` differ, and tfmp has one setting for both. "
                "Choose a model in which they agree."
            )
        return {
            "decoder_layers": hf.num_hidden_layers,
            "hidden_size": hf.hidden_size,
            "ffn_size": hf.intermediate_size,
            "heads": hf.num_attention_heads,
            "kv_heads": hf.num_key_value_heads,
            "head_size": hf.head_dim,
            "activation": ACTIVATIONS[hf.hidden_act],
            "norm_epsilon": hf.rms_norm_eps,
            "max_positions": hf.max_position_embeddings,
            "tie_embeddings": "all" if hf.tie_word_embeddings else "inputs",
            "bias": hf.attention_bias,
            "attention_dropout": hf.attention_dropout or 0.0,
            "exported_as": self.model_type,
            **hf.rotary(FULL).ours(folder, hf.max_position_embeddings),
            **self.own_settings(hf, folder),
        }

    def own_settings(self, hf: HuggingFaceConfig, folder: Path) -> dict[str, Any]:
        return {}

    def hf_settings(self, model: CausalLM, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        """The rotary positions are in the older form, which `transformers` 4 and 5 both read."""
        scaling, rope = model.rotary_scaling, None
        if scaling.original_positions:
            rope = {"rope_type": "llama3", "original_max_position_embeddings": scaling.original_positions}
            rope |= scaling.model_dump(exclude={"original_positions"})
        elif scaling.factor != 1:
            rope = {"rope_type": "linear", "factor": scaling.factor}
        return {
            "vocab_size": len(tokenizers.target),
            "num_hidden_layers": model.decoder_layers,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.ffn_size,
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.key_value_heads,
            "head_dim": model.head_width,
            "hidden_act": {ours: hf for hf, ours in reversed(ACTIVATIONS.items())}[model.activation],
            "rms_norm_eps": model.norm_epsilon,
            "max_position_embeddings": max_length,
            "tie_word_embeddings": not model.has_output_table,
            "attention_bias": model.bias,
            "mlp_bias": model.bias,
            "attention_dropout": model.attention_dropout,
            "rope_theta": model.rotary_base,
            "rope_scaling": rope,
        }

    def weights(self, model: CausalLM, vocabulary: Vocabulary) -> Iterator[Weight]:
        names = {"source": [], "target": ["model.embed_tokens.weight"], "output": ["lm_head.weight"]}
        yield from tables(names, model, vocabulary)
        yield from norm("decoder", "model.norm", model)
        hidden, sizes = model.hidden_size, (model.attention_size, model.key_size, model.key_size)
        norms = {"self_attention": "input", "ffn": "pre_feedforward" if model.output_norm else "post_attention"}
        norms |= (
            {"self_attention.output": "post_attention", "ffn.output": "post_feedforward"} if model.output_norm else {}
        )
        for index in range(model.decoder_layers):
            ours, hf = f"decoder.{index}", f"model.layers.{index}"
            for block, name in norms.items():
                yield from norm(f"{ours}.{block}", f"{hf}.{name}_layernorm", model)
            attention, qkv = f"{ours}.self_attention", [f"{hf}.self_attn.{part}_proj" for part in "qkv"]
            yield from dense(f"{attention}.qkv", qkv, hidden, sizes, model.bias or model.qkv_bias)
            yield from dense(f"{attention}.output", [f"{hf}.self_attn.o_proj"], sizes[0], hidden, model.bias)
            for role in ("query", "key") if model.qk_norm else ():
                theirs = (f"{hf}.self_attn.{role[0]}_norm.weight",)
                yield Weight(f"{attention}.{role}.norm.gamma", theirs, (model.head_width,))
            inner = [f"{hf}.mlp.gate_proj", f"{hf}.mlp.up_proj"]
            yield from dense(f"{ours}.ffn.inner", inner, hidden, model.ffn_size, model.bias)
            yield from dense(f"{ours}.ffn.output", [f"{hf}.mlp.down_proj"], model.ffn_size, hidden, model.bias)

    def unused(self, model: CausalLM, weights: Stored) -> list[str]:
        return [name for name in weights if name.endswith("rotary_emb.inv_freq")]

    def obstacles(self, model: CausalLM, tokenizers: Tokenizers) -> Iterator[str]:
        if not tokenizers.target.chat:
            yield "a tokenizer that is not a language model's"

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        return tokenizer.write_tokenizer(tokenizers, folder)


def _windows(hf: HuggingFaceConfig, is_sliding: list[bool]) -> dict[str, Any]:
    """`is_sliding` holds unless the layers' types are listed."""
    is_sliding = [kind == SLIDING for kind in hf.layer_types] if hf.layer_types else is_sliding
    full = [index for index, slides in enumerate(is_sliding) if not slides]
    return {"window": hf.sliding_window, "full_attention_layers": full} if any(is_sliding) else {}


def _layer_types(model: CausalLM) -> dict[str, Any]:
    kinds = [SLIDING if model.window_of(index) else FULL for index in range(model.decoder_layers)]
    return {"layer_types": kinds} | ({"sliding_window": model.window} if model.window else {})


class Mistral(Llama):
    model_type, title, architecture = "mistral", "Mistral", "MistralForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _LLAMA | {"bias": False, "full_attention_layers": ()}
    defaults: ClassVar[dict[str, Any]] = {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}

    def own_settings(self, hf: HuggingFaceConfig, folder: Path) -> dict[str, Any]:
        return _windows(hf, [True])

    def hf_settings(self, model: CausalLM, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        return super().hf_settings(model, tokenizers, max_length) | {"sliding_window": model.window}


class Qwen2(Llama):
    model_type, title, architecture = "qwen2", "Qwen2", "Qwen2ForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _LLAMA | {"bias": False, "qkv_bias": True}
    defaults: ClassVar[dict[str, Any]] = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
    defaults["sliding_window"] = 4096

    def own_settings(self, hf: HuggingFaceConfig, folder: Path) -> dict[str, Any]:
        is_sliding = [index >= hf.max_window_layers for index in range(hf.num_hidden_layers)]
        return _windows(hf, is_sliding) if hf.use_sliding_window else {}

    def hf_settings(self, model: CausalLM, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        own = _layer_types(model) | {"use_sliding_window": bool(model.window)}
        return super().hf_settings(model, tokenizers, max_length) | own


class Qwen3(Qwen2):
    model_type, title, architecture = "qwen3", "Qwen3", "Qwen3ForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _LLAMA | {"bias": False, "qk_norm": True}
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}


class Gemma3(Llama):
    model_type, title, architecture = "gemma3_text", "Gemma 3", "Gemma3ForCausalLM"
    fixed: ClassVar[dict[str, Any]] = {key: value for key, value in _LLAMA.items() if value is not None} | {
        "bias": False
    }
    fixed.update(dict.fromkeys(("scale_embeddings", "qk_norm", "output_norm", "norm_offset"), True))
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 2**17,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    }

    def own_settings(self, hf: HuggingFaceConfig, folder: Path) -> dict[str, Any]:
        if (local := hf.rotary(SLIDING)).rope_type != "default":
            raise InputError(
                f"{folder / 'config.json'}: `rope_parameters` scales the layers of `{SLIDING}`, and tfmp scales only "
                "the others. Choose a model that does not."
            )
        is_sliding = [bool((index + 1) % hf.sliding_window_pattern) for index in range(hf.num_hidden_layers)]
        own = {"query_scalar": hf.query_pre_attn_scalar, "window_rotary_base": local.rope_theta}
        return own | {"activation": ACTIVATIONS[hf.hidden_activation]} | _windows(hf, is_sliding)

    def hf_settings(self, model: CausalLM, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        settings = super().hf_settings(model, tokenizers, max_length) | _layer_types(model)
        scalar = model.query_scalar or model.head_width
        return settings | {
            "hidden_activation": settings["hidden_act"],
            "query_pre_attn_scalar": int(scalar) if scalar == int(scalar) else scalar,
            "rope_local_base_freq": model.window_rotary_base or model.rotary_base,
        }

    def obstacles(self, model: CausalLM, tokenizers: Tokenizers) -> Iterator[str]:
        yield from super().obstacles(model, tokenizers)
        if model.window and model.rotary_scaling.factor != 1 and not model.window_rotary_base:
            yield "`model.rotary_scaling` in the layers with a window"


class Gemma3WithVision(Gemma3):
    """Only its text model is taken, and an export is of that. An adapter is for the whole model."""

    model_type = "gemma3"

    def read_config(self, folder: Path) -> HuggingFaceConfig:
        return HuggingFaceConfig.of(folder, self.defaults, section="text_config")

    def hf_settings(self, model: CausalLM, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        return super().hf_settings(model, tokenizers, max_length) | {"model_type": Gemma3.model_type}

    def module_of(self, weight: str) -> str:
        return super().module_of(weight).replace("model.", "model.language_model.", 1)

    def full_name(self, name: str) -> str:
        return name.removeprefix("language_model.").replace("model.language_model.", "model.")

    def unused(self, model: CausalLM, weights: Stored) -> list[str]:
        parts = ("vision_tower.", "multi_modal_projector.")
        return [name for name in weights if name.removeprefix("model.").startswith(parts)]
