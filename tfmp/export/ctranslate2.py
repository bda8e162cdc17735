"""Writes a Transformer in CTranslate2's format."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tfmp.checkpoints.trained import Trained
from tfmp.errors import InputError
from tfmp.kernels.sinusoids import UNUSED_POSITIONS, position_table
from tfmp.models import Transformer

_STORED_POSITIONS = 2048
_BANNING_BIAS = -1e4  # CTranslate2's format has no list of banned tokens. This fits float16.


def export_ctranslate2(trained: Trained, folder: Path, quantization: str = "float32") -> None:
    model, tokenizers = trained.config.model, trained.tokenizers
    if type(model) is not Transformer:  # a subclass has other layers
        raise InputError(f"CTranslate2 has no `model.type: {model.type}`. Export it with --format keras.")
    unsupported = ["`model.positions: rotary`"] * (model.positions == "rotary")
    unsupported += ["`model.embedding_norm` with the RMS norm"] * (model.embedding_norm and model.norm_type == "rms")
    unsupported += [f"`model.kv_heads: {model.kv_heads}`"] * (model.key_value_heads != model.heads)
    if unsupported:
        raise InputError(
            f"The export to CTranslate2 cannot express {' or '.join(unsupported)}. "
            "Export with --format saved_model or --format keras."
        )
    try:
        from ctranslate2 import specs
    except ImportError as error:
        raise InputError("Exporting needs CTranslate2. Install it with `pip install ctranslate2`.") from error

    activations = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
    spec = specs.TransformerSpec.from_config(
        (model.encoder_layers, model.decoder_layers),
        model.heads,
        pre_norm=model.norm == "pre",
        activation=specs.Activation[activations[model.activation]],
        layernorm_embedding=model.embedding_norm,
        ffn_glu=model.gated_ffn,
        rms_norm=model.norm_type == "rms",
        relative_attention_bias=model.positions == "relative",
    )
    # CTranslate2 needs PyTorch to convert to bfloat16, and stores such arrays as they are.
    is_bfloat16 = quantization == "bfloat16"
    _copy_weights(spec, trained, ml_dtypes.bfloat16 if is_bfloat16 else np.float32)
    source, target = tokenizers.source, tokenizers.target
    if (source.tokens[source.end_id], source.tokens[source.unknown_id]) != (
        target.tokens[target.end_id],
        target.tokens[target.unknown_id],
    ):
        raise InputError(
            "CTranslate2 needs both tokenizers to spell the end and unknown tokens alike, and these do not. "
            "Export with --format keras."
        )
    spec.register_source_vocabulary(source.tokens)
    spec.register_target_vocabulary(target.tokens)
    spec.config.unk_token = target.tokens[target.unknown_id]
    spec.config.eos_token = target.tokens[target.end_id]
    spec.config.bos_token = spec.config.decoder_start_token = target.tokens[target.start_id]
    # Where a token opens each sentence, the caller gives both ends, as with CTranslate2's own converter.
    spec.config.add_source_eos = tokenizers.source_end_token and not tokenizers.opening_length
    spec.config.layer_norm_epsilon = model.norm_epsilon
    spec.validate()
    spec.optimize(quantization=None if is_bfloat16 else quantization)
    spec.save(str(folder))


def _copy_weights(spec: Any, trained: Trained, dtype: Any) -> None:
    model, vocabulary = trained.config.model, trained.tokenizers.vocabulary
    assert isinstance(model, Transformer)
    weights = {name: value.astype(dtype, copy=False) for name, value in trained.weights.items()}

    def norm(into: Any, name: str) -> None:
        into.gamma = weights[f"{name}.norm.gamma"]
        if model.norm_type == "layer":
            into.beta = weights[f"{name}.norm.beta"]

    def dense(name: str, *linears: Any) -> None:
        """Several of theirs share one of ours evenly."""
        for linear, kernel in zip(linears, np.split(weights[f"{name}.kernel"].T, len(linears)), strict=True):
            linear.weight = np.ascontiguousarray(kernel)
        if model.bias:
            for linear, bias in zip(linears, np.split(weights[f"{name}.bias"], len(linears)), strict=True):
                linear.bias = bias

    def attention(into: Any, name: str, parts: tuple[str, ...]) -> None:
        norm(into.layer_norm, name)
        if not model.scale_attention or model.attention_size != model.hidden_size:
            into.queries_scale = model.attention_scale
        for linear, part in zip(into.linear, (*parts, "output"), strict=True):
            dense(f"{name}.{part}", linear)

    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.scale_embeddings = model.scale_embeddings
        if model.norm == "pre":
            norm(stack.layer_norm, side)
        if model.embedding_norm:
            norm(stack.layernorm_embedding, f"{side}.embedding")
        if model.position_limit:
            stack.position_encodings.encodings = weights[f"{side}.positions.table"][UNUSED_POSITIONS:]
        elif model.positions not in (
            "concatenated",
            "relative",
        ):  # the first is the table that CTranslate2 makes itself
            table = position_table(_STORED_POSITIONS, model.hidden_size, model.positions)
            stack.position_encodings.encodings = table.astype(dtype)
        for index, layer in enumerate(stack.layer):
            name = f"{side}.{index}"
            attention(layer.self_attention, f"{name}.self_attention", ("qkv",))
            if model.positions == "relative":
                layer.self_attention.relative_attention_bias = weights[f"{side}.position_bias.table"]
                layer.self_attention.relative_attention_max_distance = np.int32(model.relative_max_distance)
            if side == "decoder":
                attention(layer.attention, f"{name}.cross_attention", ("query", "key_value"))
            norm(layer.ffn.layer_norm, f"{name}.ffn")
            dense(f"{name}.ffn.inner", layer.ffn.linear_0, *([layer.ffn.linear_0_noact] if model.gated_ffn else []))
            dense(f"{name}.ffn.output", layer.ffn.linear_1)

    target = weights["target_embedding.table"]
    spec.encoder.embeddings[0].weight = weights.get("source_embedding.table", target)[: vocabulary.source_size]
    spec.decoder.embeddings.weight = target[: vocabulary.target_size]
    spec.decoder.projection.weight = weights.get("output.table", target)[: vocabulary.target_size]
    if model.scale_output:
        spec.decoder.scale_outputs = model.hidden_size**-0.5
    banned = trained.tokenizers.target.banned_ids
    if model.output_bias or banned:
        bias = weights.get("output.bias", np.zeros(vocabulary.target_size, dtype))[: vocabulary.target_size].copy()
        bias[banned] = _BANNING_BIAS
        spec.decoder.projection.bias = bias
