"""An OpenNMT-tf Transformer's variables, under our names and in our layout."""

import re
from collections.abc import Iterator

import numpy as np

from tfmp.checkpoints.store import Arrays
from tfmp.config import ModelConfig
from tfmp.data.tokenizer import Vocabulary
from tfmp.errors import InputError
from tfmp.importers.opennmt.catalog import Keys
from tfmp.importers.opennmt.checkpoint import TheirCheckpoint

# A shared table is stored once, under the first of these names that it has.
_SOURCE = "examples_inputter/features_inputter/embedding"
_TARGET = "examples_inputter/labels_inputter/embedding"
_OUTPUT = "decoder/output_layer/kernel"
_OUTPUT_BIAS = "decoder/output_layer/bias"
_TIES = {(False, False): "all", (True, False): "target", (False, True): "inputs", (True, True): "none"}
_FIRST_FFN = "encoder/layers/0/ffn/layer/inner/kernel"
_BLOCKS = {"self_attention": "self_attention", "cross_attention": "attention/0", "ffn": "ffn"}
_PROJECTIONS = {
    "qkv": ("linear_queries", "linear_keys", "linear_values"),
    "query": ("linear_queries",),
    "key_value": ("linear_keys", "linear_values"),
    "inner": ("inner",),
}


def stored_architecture(checkpoint: TheirCheckpoint) -> Keys:
    """The keys of our `model` section that the variables' names and shapes decide."""
    variables = checkpoint.variables
    for name in (_SOURCE, _FIRST_FFN):
        if name not in variables:
            raise _not_plain(checkpoint, f"it has no {name}")

    def depth(stack: str) -> int:
        return len({found[1] for name in variables if (found := re.match(rf"{stack}/layers/(\d+)/", name))})

    return {
        "encoder_layers": depth("encoder"),
        "decoder_layers": depth("decoder"),
        "hidden_size": variables[_FIRST_FFN].shape[0],
        "ffn_size": variables[_FIRST_FFN].shape[-1],
        "norm": "pre" if "encoder/layer_norm/gamma" in variables else "post",
        "tie_embeddings": _TIES[_TARGET in variables, _OUTPUT in variables],
        "output_bias": _OUTPUT_BIAS in variables,
    }


def converted_weights(checkpoint: TheirCheckpoint, settings: ModelConfig, vocabulary: Vocabulary) -> Arrays:
    """Every weight of ours has to be filled, and every variable of theirs has to be used."""
    from tfmp.models.model import build_model  # imports Keras, so after the checkpoint is open

    variables = checkpoint.variables
    target = _TARGET if _TARGET in variables else _SOURCE
    for side, table, size in (("source", _SOURCE, vocabulary.source_size), ("target", target, vocabulary.target_size)):
        if len(variables[table]) != size:
            raise InputError(
                f"{checkpoint.prefix} has {len(variables[table]):,} {side} tokens, and `data.{side}_vocabulary` "
                f"gives {size:,} with <unk>. Give the file that it was trained with."
            )
    by_token = {
        "source_embedding.table": _SOURCE,
        "target_embedding.table": target,
        "output.table": _OUTPUT,
        "output.bias": _OUTPUT_BIAS,
    }
    weights, unused = {}, set(variables)
    for name, shape in build_model(settings, vocabulary, "fp32").weight_shapes().items():
        parts = (
            [by_token[name]]
            if name in by_token
            else list(_opennmt_names(name, "pre" if settings.is_pre_norm else "post"))
        )
        if missing := [part for part in parts if part not in variables]:
            raise _not_plain(checkpoint, f"it has no {missing[0]}")
        unused -= set(parts)
        array = np.concatenate([variables[part] for part in parts], axis=-1)
        if name in by_token:
            array = array.T if parts == [_OUTPUT] else array
            array = np.pad(array, [(0, max(0, shape[0] - len(array)))] + [(0, 0)] * (array.ndim - 1))
        if array.shape != shape:
            raise _not_plain(checkpoint, f"{parts[0]} has the shape {variables[parts[0]].shape}")
        weights[name] = array
    if unused:
        raise _not_plain(checkpoint, f"tfmp has no place for {min(unused)}")
    return weights


def _opennmt_names(name: str, norm: str) -> Iterator[str]:
    """Several, to be joined side by side, where we fuse projections."""
    stack, *middle, role = name.split(".")
    if middle == ["norm"]:
        yield f"{stack}/layer_norm/{role}"
        return
    layer, block, part = middle
    prefix = f"{stack}/layers/{layer}/{_BLOCKS[block]}"
    if part == "norm":
        yield f"{prefix}/{'input' if norm == 'pre' else 'output'}_layer_norm/{role}"
    elif part == "output":
        yield f"{prefix}/layer/{'outer' if block == 'ffn' else 'linear_output'}/{role}"
    else:
        yield from (f"{prefix}/layer/{projection}/{role}" for projection in _PROJECTIONS[part])


def _not_plain(checkpoint: TheirCheckpoint, problem: str) -> InputError:
    return InputError(
        f"{checkpoint.prefix} is not a Transformer that tfmp can run: {problem}. "
        "Pass --noweights to import the settings alone."
    )
