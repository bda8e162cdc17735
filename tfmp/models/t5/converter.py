"""T5, and its later forms with a gated feed-forward block, such as Flan-T5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from tfmp.config.keys import Size
from tfmp.data.tokenizer import Tokenizers, Vocabulary
from tfmp.models.huggingface import (
    Converter,
    HuggingFaceFile,
    Stored,
    TheirTokenizer,
    Weight,
    attention,
    dense,
    norm,
    read_json,
    tables,
)
from tfmp.models.t5 import tokenizer
from tfmp.models.transformer.config import Transformer

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "swish": "swish", "silu": "swish"}
_SHARED = ("shared.weight", "encoder.embed_tokens.weight")
_TARGET = "decoder.embed_tokens.weight"
_OUTPUT = "lm_head.weight"


class _Config(HuggingFaceFile):
    """The defaults are those of `transformers`, whose older releases save only what differs from them."""

    vocab_size: Size = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    dropout_rate: float = 0.1
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: Annotated[str, Field(pattern=f"^(gated-)?({'|'.join(_ACTIVATIONS)})$")] = "relu"
    dense_act_fn: Annotated[str, Field(pattern=f"^({'|'.join(_ACTIVATIONS)})$")] | None = None
    # `transformers` 4 scales the output if the table is tied. Release 5 saves the scaling under a key of its own.
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    decoder_start_token_id: int | None = None
    eos_token_id: int = 1


class T5(Converter[Transformer]):
    model_type, title, architecture = "t5", "T5", "T5ForConditionalGeneration"
    fixed: ClassVar[dict[str, Any]] = {
        "type": "transformer",
        "positions": "relative",
        "embedding_norm": False,
        "norm": "pre",
        "norm_type": "rms",
        "bias": False,
        "scale_attention": False,
        "scale_embeddings": False,
        "output_bias": False,
    }

    def read_settings(self, folder: Path, weights: Stored) -> dict[str, Any]:
        hf = read_json(folder / "config.json", _Config)
        function = "gelu_new" if hf.feed_forward_proj == "gated-gelu" else hf.feed_forward_proj.split("-")[-1]
        shared = next((weights[name] for name in (*_SHARED, _TARGET) if name in weights), None)
        has_own_output = _OUTPUT in weights and shared is not None and not weights[_OUTPUT].equals(shared)
        is_tied = not has_own_output and (hf.tie_word_embeddings or (_OUTPUT in weights and shared is not None))
        return {
            "encoder_layers": hf.num_layers,
            "decoder_layers": hf.num_decoder_layers or hf.num_layers,
            "hidden_size": hf.d_model,
            "ffn_size": hf.d_ff,
            "heads": hf.num_heads,
            "head_size": hf.d_kv,
            "norm_epsilon": hf.layer_norm_epsilon,
            "activation": _ACTIVATIONS[hf.dense_act_fn or function],
            "gated_ffn": hf.feed_forward_proj.startswith("gated-"),
            "relative_buckets": hf.relative_attention_num_buckets,
            "relative_max_distance": hf.relative_attention_max_distance,
            "scale_output": hf.tie_word_embeddings if hf.scale_decoder_outputs is None else hf.scale_decoder_outputs,
            "tie_embeddings": "all" if is_tied else "inputs",
            **dict.fromkeys(("dropout", "attention_dropout", "ffn_dropout"), hf.dropout_rate),
        }

    def hf_settings(self, model: Transformer, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        function = {ours: hf for hf, ours in _ACTIVATIONS.items()}[model.activation]
        return {
            "vocab_size": len(tokenizers.target),
            "d_model": model.hidden_size,
            "d_kv": model.head_width,
            "d_ff": model.ffn_size,
            "num_layers": model.encoder_layers,
            "num_decoder_layers": model.decoder_layers,
            "num_heads": model.heads,
            "relative_attention_num_buckets": model.relative_buckets,
            "relative_attention_max_distance": model.relative_max_distance,
            "dropout_rate": model.dropout,
            "layer_norm_epsilon": model.norm_epsilon,
            "feed_forward_proj": f"gated-{function.removesuffix('_new')}" if model.gated_ffn else function,
            "dense_act_fn": function,
            "tie_word_embeddings": model.scale_output,
        }

    def weights(self, model: Transformer, vocabulary: Vocabulary) -> Iterator[Weight]:
        yield from tables({"source": _SHARED, "target": [_TARGET], "output": [_OUTPUT]}, model, vocabulary)
        for stack, depth in (("encoder", model.encoder_layers), ("decoder", model.decoder_layers)):
            bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            yield Weight(f"{stack}.position_bias.table", (bias,), (model.relative_buckets, model.heads))
            yield from norm(stack, f"{stack}.final_layer_norm", model)
            blocks = {"self_attention": "SelfAttention"} | (
                {"cross_attention": "EncDecAttention"} if stack == "decoder" else {}
            )
            for index in range(depth):
                ours, hf = f"{stack}.{index}", f"{stack}.block.{index}.layer"
                for place, (block, name) in enumerate(blocks.items()):
                    yield from attention(f"{ours}.{block}", [f"{hf}.{place}.{name}.{part}" for part in "qkvo"], model)
                    yield from norm(f"{ours}.{block}", f"{hf}.{place}.layer_norm", model)
                ffn = f"{hf}.{len(blocks)}.DenseReluDense"
                inner = [f"{ffn}.wi_0", f"{ffn}.wi_1"] if model.gated_ffn else [f"{ffn}.wi"]
                yield from dense(f"{ours}.ffn.inner", inner, model.hidden_size, model.ffn_size, model.bias)
                yield from dense(f"{ours}.ffn.output", [f"{ffn}.wo"], model.ffn_size, model.hidden_size, model.bias)
                yield from norm(f"{ours}.ffn", f"{hf}.{len(blocks)}.layer_norm", model)

    def unused(self, model: Transformer, weights: Stored) -> list[str]:
        return list(weights.keys() & {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"})

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        if model.has_source_table:
            yield f"`model.tie_embeddings: {model.tie_embeddings}`"
        elif model.scale_output and model.has_output_table:
            yield "`model.scale_output` with an output table of its own"
        yield from tokenizer.obstacles(tokenizers)

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        hf = read_json(folder / "config.json", _Config)
        return tokenizer.read(folder, hf.vocab_size, hf.decoder_start_token_id or 0, hf.eos_token_id)

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        return tokenizer.write(tokenizers.target, folder)
