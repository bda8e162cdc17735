"""The layers that OpenNMT-tf does not train, as prefixes of our weights' names."""

import re

from tfmp.importers.opennmt.catalog import Keys
from tfmp.importers.opennmt.config import TheirConfig
from tfmp.importers.opennmt.draft import Draft

_KEY = "params.freeze_layers"
_INPUTTERS = {"features_inputter": ["source"], "labels_inputter": ["target"], "": ["source", "target"]}
_BLOCKS = {"self_attention": "self_attention", "attention": "cross_attention", "ffn": "ffn"}
# The other projections share a matrix here, and so freeze only together.
_PARTS = {"inner": "inner", "outer": "output", "linear_output": "output"}
_LAYER = re.compile(
    rf"(encoder|decoder)/layers/(\d+)(?:/({'|'.join(_BLOCKS)})(?:/0)?"
    rf"(?:/(?:(?:input|output)_layer_(norm)|layer/({'|'.join(_PARTS)})))?)?"
)


def carry_frozen_layers(opennmt: TheirConfig, draft: Draft, model: Keys) -> None:
    sides = {side: key for side in _INPUTTERS[""] if opennmt.switch(key := f"data.{side}_embedding.trainable") is False}
    prefixes: list[str] = []
    for entry in opennmt.entries(_KEY):
        path = str(entry).strip("/")
        if path and (inputter := path.removeprefix("examples_inputter").strip("/")) in _INPUTTERS:
            sides |= dict.fromkeys(_INPUTTERS[inputter], _KEY)
        elif (found := _prefixes_of(path, model)) is None:
            opennmt.leave(_KEY, f"tfmp has no weights that match {path} alone. Name the nearest in `train.freeze`.")
        else:
            prefixes += found
    if model["tie_embeddings"] in ("target", "none"):
        prefixes += [f"{side}_embedding" for side in sides]
    elif len(sides) == 2:
        prefixes.append("target_embedding")
    elif sides:
        opennmt.leave(sides.popitem()[1], "both sides share one table, which freezes only for both.")
    draft.set("train.freeze", list(dict.fromkeys(prefixes)) or None, _KEY)


def _prefixes_of(path: str, model: Keys) -> list[str] | None:
    stack, _, rest = path.partition("/")
    if stack not in ("encoder", "decoder"):
        return None
    has_output = model["output_bias"] or model["tie_embeddings"] in ("inputs", "none")
    output = ["output"] if has_output and stack == "decoder" else []
    whole = {
        "": [stack, *output],
        "layers": [f"{stack}.{index}" for index in range(model[f"{stack}_layers"])],
        "layer_norm": [f"{stack}.norm"] if model["norm"] == "pre" else None,
        "output_layer": output or None,
    }
    if rest in whole:
        return whole[rest]
    if not (found := _LAYER.fullmatch(path)) or int(found[2]) >= model[f"{stack}_layers"]:
        return None
    return [".".join(filter(None, (stack, found[2], _BLOCKS.get(found[3]), found[4], _PARTS.get(found[5]))))]
