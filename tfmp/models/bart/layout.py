"""The settings and the weights' names that Marian, mBART and M2M-100 all have from BART."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from tfmp.config.keys import Size
from tfmp.data.tokenizer import Tokenizers, Vocabulary
from tfmp.errors import InputError
from tfmp.kernels.sinusoids import UNUSED_POSITIONS
from tfmp.logs import log
from tfmp.models.huggingface import (
    ACTIVATIONS,
    ActivationName,
    Converter,
    HuggingFaceFile,
    Stored,
    Weight,
    attention,
    dense,
    norm,
    read_json,
    tables,
)
from tfmp.models.transformer.config import Transformer

STACKS = ("encoder", "decoder")
ALL_FIX = {
    "type": "transformer",
    "norm_type": "layer",
    "norm_epsilon": 1e-5,
    "gated_ffn": False,
    "bias": True,
    "scale_attention": True,
    "scale_output": False,
}
_OUTSIDE_THE_MODEL = ("lm_head.weight", "final_logits_bias")


class BartConfig(HuggingFaceFile):
    """The defaults are those of `transformers`, whose older releases save only what differs from them."""

    vocab_size: Size = 50265
    max_position_embeddings: int = 1024
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    activation_function: ActivationName = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    encoder_layerdrop: float = 0.0
    decoder_layerdrop: float = 0.0
    scale_embedding: bool = False
    share_encoder_decoder_embeddings: bool = True  # only Marian may say otherwise
    tie_word_embeddings: bool = True
    decoder_start_token_id: int | None = 2
    eos_token_id: int = 2
    tokenizer_class: str | None = None


class BartLayout(Converter[Transformer]):
    config_class: ClassVar[type[BartConfig]] = BartConfig

    def read_config(self, folder: Path) -> BartConfig:
        return read_json(folder / "config.json", self.config_class)

    def full_name(self, name: str) -> str:
        """The pretrained BARTs were saved without the class that holds the output layer."""
        return name if name.startswith("model.") or name in _OUTSIDE_THE_MODEL else f"model.{name}"

    def read_settings(self, folder: Path, weights: Stored) -> dict[str, Any]:
        hf = self.read_config(folder)
        for key in ("attention_heads", "ffn_dim"):
            if getattr(hf, f"encoder_{key}") != getattr(hf, f"decoder_{key}"):
                raise InputError(
                    f"{folder / 'config.json'}: `encoder_{key}` and `decoder_{key}` differ, and tfmp has one setting "
                    "for both. Choose a model in which they agree."
                )
        if rate := hf.encoder_layerdrop or hf.decoder_layerdrop:
            log.warning(f"The model asks for a LayerDrop of {rate:g} in training. tfmp always runs every layer.")
        ties = {(True, True): "all", (True, False): "inputs", (False, True): "target", (False, False): "none"}
        # Where the output is not tied, `transformers` 5 does not share the inputs' table either.
        source, target = (weights.get(f"model.{stack}.embed_tokens.weight") for stack in STACKS)
        if not hf.tie_word_embeddings and source and target and not source.equals(target):
            ties[True, False] = "none"
        return {
            "encoder_layers": hf.encoder_layers,
            "decoder_layers": hf.decoder_layers,
            "hidden_size": hf.d_model,
            "ffn_size": hf.encoder_ffn_dim,
            "heads": hf.encoder_attention_heads,
            "activation": ACTIVATIONS[hf.activation_function],
            "max_positions": hf.max_position_embeddings,
            "scale_embeddings": hf.scale_embedding,
            "tie_embeddings": ties[hf.share_encoder_decoder_embeddings, hf.tie_word_embeddings],
            "output_bias": "final_logits_bias" in weights,
            "dropout": hf.dropout,
            "attention_dropout": hf.attention_dropout,
            "ffn_dropout": hf.activation_dropout,
        }

    def hf_settings(self, model: Transformer, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        return {
            "vocab_size": len(tokenizers.source),
            "d_model": model.hidden_size,
            "encoder_layers": model.encoder_layers,
            "decoder_layers": model.decoder_layers,
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), model.heads),
            **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), model.ffn_size),
            **dict.fromkeys(("encoder_layerdrop", "decoder_layerdrop"), 0.0),
            "activation_function": {ours: hf for hf, ours in ACTIVATIONS.items()}[model.activation],
            "dropout": model.dropout,
            "attention_dropout": model.attention_dropout,
            "activation_dropout": model.ffn_dropout,
            "scale_embedding": model.scale_embeddings,
            "tie_word_embeddings": not model.has_output_table,
            "max_position_embeddings": max_length,
        }

    def weights(self, model: Transformer, vocabulary: Vocabulary) -> Iterator[Weight]:
        source = ["model.shared.weight"] * (not model.has_source_table) + ["model.encoder.embed_tokens.weight"]
        names = {"source": source, "target": ["model.decoder.embed_tokens.weight"], "output": ["lm_head.weight"]}
        yield from tables(names, model, vocabulary)
        if model.output_bias:
            yield Weight("output.bias", ("final_logits_bias",), (1, vocabulary.target_size), token_axis=1)
        for stack, depth in zip(STACKS, (model.encoder_layers, model.decoder_layers), strict=True):
            if model.position_limit:
                shape = (UNUSED_POSITIONS + model.position_limit, model.hidden_size)
                yield Weight(f"{stack}.positions.table", (f"model.{stack}.embed_positions.weight",), shape)
            if model.embedding_norm:
                yield from norm(f"{stack}.embedding", f"model.{stack}.layernorm_embedding", model)
            if model.is_pre_norm:
                yield from norm(stack, f"model.{stack}.layer_norm", model)
            blocks = {"self_attention": "self_attn"} | (
                {"cross_attention": "encoder_attn"} if stack == "decoder" else {}
            )
            for index in range(depth):
                ours, hf = f"{stack}.{index}", f"model.{stack}.layers.{index}"
                for block, name in blocks.items():
                    layers = [f"{hf}.{name}.{part}_proj" for part in ("q", "k", "v", "out")]
                    yield from attention(f"{ours}.{block}", layers, model)
                    yield from norm(f"{ours}.{block}", f"{hf}.{name}_layer_norm", model)
                yield from dense(f"{ours}.ffn.inner", [f"{hf}.fc1"], model.hidden_size, model.ffn_size, model.bias)
                yield from dense(f"{ours}.ffn.output", [f"{hf}.fc2"], model.ffn_size, model.hidden_size, model.bias)
                yield from norm(f"{ours}.ffn", f"{hf}.final_layer_norm", model)

    def unused(self, model: Transformer, weights: Stored) -> list[str]:
        """fairseq left its version in some, and M2M-100's `weights` are its sinusoids."""
        names = [f"model.{stack}.{name}" for stack in STACKS for name in ("version", "embed_positions.weights")]
        return [name for name in (*names, *["model.shared.weight"] * model.has_source_table) if name in weights]

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        if model.attention_size != model.hidden_size:
            yield f"`model.head_size: {model.head_size}`"
