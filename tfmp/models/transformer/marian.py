"""Marian, the architecture of the OPUS-MT models."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from tfmp.config.keys import Size
from tfmp.data.token_table import TokenTable
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizer, Tokenizers, Vocabulary
from tfmp.errors import InputError
from tfmp.kernels.sinusoids import position_table
from tfmp.models.huggingface import (
    Arrays,
    Converter,
    HuggingFaceFile,
    TheirTokenizer,
    TokenizerConfig,
    Weight,
    added_token,
    attention,
    dense,
    norm,
    read_json,
    read_piece_model,
    tables,
    token_table,
    write_json,
)
from tfmp.models.transformer.config import Transformer

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "silu": "swish",
    "swish": "swish",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_SIDES = ("source", "target")


class _Config(HuggingFaceFile):
    """The defaults are those of `transformers`, whose older releases save only what differs from them."""

    vocab_size: Size = 58101
    decoder_vocab_size: Size | None = None
    max_position_embeddings: int = 1024
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    activation_function: Literal["relu", "gelu", "silu", "swish", "gelu_pytorch_tanh", "gelu_new"] = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    scale_embedding: bool = False
    share_encoder_decoder_embeddings: bool = True
    tie_word_embeddings: bool = True
    decoder_start_token_id: int = 58100
    eos_token_id: int = 0


class Marian(Converter[Transformer]):
    model_type, title, architecture = "marian", "Marian", "MarianMTModel"
    fixed: ClassVar[dict[str, Any]] = {
        "type": "transformer",
        "positions": "marian",
        "norm": "post",
        "norm_type": "layer",
        "norm_epsilon": 1e-5,
        "gated_ffn": False,
        "bias": True,
        "scale_attention": True,
        "scale_output": False,
    }

    def read_settings(self, folder: Path, weights: Arrays) -> dict[str, Any]:
        hf = read_json(path := folder / "config.json", _Config)
        for key in ("attention_heads", "ffn_dim"):
            if getattr(hf, f"encoder_{key}") != getattr(hf, f"decoder_{key}"):
                raise InputError(
                    f"{path}: `encoder_{key}` and `decoder_{key}` differ, and tfmp has one setting for both. "
                    "Choose a model in which they agree."
                )
        ties = {(True, True): "all", (True, False): "inputs", (False, True): "target", (False, False): "none"}
        # Where the output is not tied, `transformers` 5 does not share the inputs' table either.
        inputs = [weights.get(f"model.{stack}.embed_tokens.weight") for stack in ("encoder", "decoder")]
        if inputs[0] is not None and inputs[1] is not None and not np.array_equal(inputs[0], inputs[1]):
            ties[True, False] = "none"
        return {
            "encoder_layers": hf.encoder_layers,
            "decoder_layers": hf.decoder_layers,
            "hidden_size": hf.d_model,
            "ffn_size": hf.encoder_ffn_dim,
            "heads": hf.encoder_attention_heads,
            "activation": _ACTIVATIONS[hf.activation_function],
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
            "decoder_vocab_size": len(tokenizers.target),
            "d_model": model.hidden_size,
            "encoder_layers": model.encoder_layers,
            "decoder_layers": model.decoder_layers,
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), model.heads),
            **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), model.ffn_size),
            "activation_function": {ours: hf for hf, ours in _ACTIVATIONS.items()}[model.activation],
            "dropout": model.dropout,
            "attention_dropout": model.attention_dropout,
            "activation_dropout": model.ffn_dropout,
            "scale_embedding": model.scale_embeddings,
            "share_encoder_decoder_embeddings": not model.has_source_table,
            "tie_word_embeddings": not model.has_output_table,
            "max_position_embeddings": max_length,
            "forced_eos_token_id": tokenizers.target.end_id,
        }

    def weights(self, model: Transformer, vocabulary: Vocabulary) -> Iterator[Weight]:
        source = ["model.shared.weight"] * (not model.has_source_table) + ["model.encoder.embed_tokens.weight"]
        names = {"source": source, "target": ["model.decoder.embed_tokens.weight"], "output": ["lm_head.weight"]}
        yield from tables(names, model, vocabulary)
        if model.output_bias:
            yield Weight("output.bias", ("final_logits_bias",), (1, vocabulary.target_size), token_axis=1)
        for stack, depth in (("encoder", model.encoder_layers), ("decoder", model.decoder_layers)):
            blocks = {"self_attention": "self_attn"} | (
                {"cross_attention": "encoder_attn"} if stack == "decoder" else {}
            )
            for index in range(depth):
                ours, hf = f"{stack}.{index}", f"model.{stack}.layers.{index}"
                for block, name in blocks.items():
                    layers = [f"{hf}.{name}.{part}_proj" for part in ("q", "k", "v", "out")]
                    yield from attention(f"{ours}.{block}", layers, model)
                    yield from norm(f"{ours}.{block}", f"{hf}.{name}_layer_norm", model)
                yield from dense(f"{ours}.ffn.inner", [f"{hf}.fc1"], model.hidden_size, model.ffn_size, model)
                yield from dense(f"{ours}.ffn.output", [f"{hf}.fc2"], model.ffn_size, model.hidden_size, model)
                yield from norm(f"{ours}.ffn", f"{hf}.final_layer_norm", model)

    def unused(self, model: Transformer, weights: Arrays) -> list[str]:
        """A position table counts only if it is the usual one, to within the rounding of 16 bits."""

        def is_usual(table: np.ndarray) -> bool:
            usual = position_table(len(table), model.hidden_size, "marian") if table.ndim == 2 else None
            return usual is not None and table.shape == usual.shape and np.allclose(table, usual, atol=2**-8)

        positions = (f"model.{stack}.embed_positions.weight" for stack in ("encoder", "decoder"))
        shared = ["model.shared.weight"] if model.has_source_table and "model.shared.weight" in weights else []
        return [name for name in positions if name in weights and is_usual(weights[name])] + shared

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        if model.attention_size != model.hidden_size:
            yield f"`model.head_size: {model.head_size}`"
        source, target = tokenizers.source, tokenizers.target
        if source.end_id != target.end_id or source.tokens[source.unknown_id] != target.tokens[target.unknown_id]:
            yield "an end or unknown token that differs between the sides"
        for tag in _tags_of(source):
            if not _is_language_code(tag) and not _has_one_id(tag, tokenizers):
                yield f"the special token {tag}, whose id differs between the sides"
        if source.table is None and (code := next(filter(_is_language_code, source.tokens), None)):
            yield f"the special token {code}, which it would split as a language code"

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        hf, options = read_json(folder / "config.json", _Config), TokenizerConfig.of(folder)
        signs, added = options.signs(), options.added_tokens(folder)
        target_size = hf.vocab_size if hf.share_encoder_decoder_embeddings else hf.decoder_vocab_size
        sides: list[TokenTable] = []
        for name, size in (
            ("vocab.json", hf.vocab_size),
            ("target_vocab.json" if options.separate_vocabs else "vocab.json", target_size or hf.vocab_size),
        ):
            ids = read_json(folder / name, dict[str, int])
            tokens = {index: token for token, index in ids.items()}
            if len(tokens) < len(ids):
                raise InputError(f"{folder / name} gives two tokens the same id. Download it again.")
            tokens |= {index: token for index, token in added.items() if token not in ids and index not in tokens}
            known = set(tokens.values())
            tags = [token for token in ids if _is_language_code(token)]
            tags += [token for token in added.values() if token in known and token not in (*signs, *tags)]
            # A source has no start token. With a vocabulary of its own, the target's id would name an ordinary token.
            is_own = not sides and (options.separate_vocabs or size != (target_size or size))
            start_id = hf.eos_token_id if is_own else hf.decoder_start_token_id
            sides.append(token_table(tokens, size, start_id, hf.eos_token_id, signs[0], tags, folder))
        models = {f"{side}.{SHARED_MODEL}": read_piece_model(folder / f"{side}.spm") for side in _SIDES}
        return TheirTokenizer(models, *sides)

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        source, target = tokenizers.source, tokenizers.target
        for name, side in zip(_SIDES, (source, target), strict=True):
            assert side.model is not None
            (folder / f"{name}.spm").write_bytes(side.model)
        write_json(folder / "vocab.json", _ids_of(source))
        if are_separate := source.tokens != target.tokens:
            write_json(folder / "target_vocab.json", _ids_of(target))
        tags = [tag for tag in _tags_of(source) if _has_one_id(tag, tokenizers)]
        return {
            "tokenizer_class": "MarianTokenizer",
            "separate_vocabs": are_separate,
            "added_tokens_decoder": {source.tokens.index(tag): added_token(tag, False) for tag in tags},
        }


def _is_language_code(token: str) -> bool:
    """Such as >>deu<<, with which a source tells a multilingual model its target language."""
    return len(token) > 4 and token.startswith(">>") and token.endswith("<<")


def _ids_of(side: Tokenizer) -> dict[str, int]:
    return {token: index for index, token in enumerate(side.tokens)}


def _tags_of(side: Tokenizer) -> tuple[str, ...]:
    return side.table.tags if side.table else ()


def _has_one_id(tag: str, tokenizers: Tokenizers) -> bool:
    """`transformers` gives an added token the same id on both sides."""
    index = tokenizers.source.tokens.index(tag)
    return tokenizers.target.tokens[index : index + 1] == [tag]
