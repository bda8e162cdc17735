"""Writes a Transformer in CTranslate2's format."""

from pathlib import Path
from typing import Any

import numpy as np

from tfmp.checkpoints.trained import Trained
from tfmp.errors import InputError
from tfmp.models.layers import position_table

_STORED_POSITIONS = 2048


def export_ctranslate2(trained: Trained, folder: Path, quantization: str = "float32") -> None:
    model, tokenizers = trained.config.model, trained.tokenizers
    if model.type != "transformer":
        raise InputError(f"CTranslate2 has no `model.type: {model.type}`. Export it with --format keras.")
    try:
        from ctranslate2 import specs
    except ImportError as error:
        raise InputError("Exporting needs CTranslate2. Install it with `pip install ctranslate2`.") from error

    spec = specs.TransformerSpec.from_config(
        (model.encoder_layers, model.decoder_layers),
        model.heads,
        pre_norm=model.norm == "pre",
        activation={"relu": specs.Activation.RELU, "gelu": specs.Activation.GELU}[model.activation],
    )
    _copy_weights(spec, trained)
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
    spec.config.add_source_eos = tokenizers.source_end_token
    spec.config.layer_norm_epsilon = model.norm_epsilon
    spec.validate()
    spec.optimize(quantization=quantization)
    spec.save(str(folder))


def _copy_weights(spec: Any, trained: Trained) -> None:
    model, weights, vocabulary = trained.config.model, trained.weights, trained.tokenizers.vocabulary

    def norm(into: Any, name: str) -> None:
        into.gamma, into.beta = weights[f"{name}.norm.gamma"], weights[f"{name}.norm.beta"]

    def block(into: Any, linears: list[Any], name: str, parts: tuple[str, ...]) -> None:
        norm(into.layer_norm, name)
        for linear, part in zip(linears, (*parts, "output"), strict=True):
            linear.weight = np.ascontiguousarray(weights[f"{name}.{part}.kernel"].T)
            linear.bias = weights[f"{name}.{part}.bias"]

    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        if model.norm == "pre":
            norm(stack.layer_norm, side)
        if model.positions != "concatenated":  # which is the table that CTranslate2 makes itself
            stack.position_encodings.encodings = position_table(_STORED_POSITIONS, model.hidden_size, model.positions)
        for index, layer in enumerate(stack.layer):
            name = f"{side}.{index}"
            block(layer.self_attention, layer.self_attention.linear, f"{name}.self_attention", ("qkv",))
            block(layer.ffn, [layer.ffn.linear_0, layer.ffn.linear_1], f"{name}.ffn", ("inner",))
            if side == "decoder":
                block(layer.attention, layer.attention.linear, f"{name}.cross_attention", ("query", "key_value"))

    target = weights["target_embedding.table"]
    spec.encoder.embeddings[0].weight = weights.get("source_embedding.table", target)[: vocabulary.source_size]
    spec.decoder.embeddings.weight = target[: vocabulary.target_size]
    spec.decoder.projection.weight = weights.get("output.table", target)[: vocabulary.target_size]
    if model.output_bias:
        spec.decoder.projection.bias = weights["output.bias"][: vocabulary.target_size]
