"""Asks a family for its blocks, or only for their sizes. For a built-in family the sizes need no framework."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfmp.config.families import BUILT_IN, code_digest
from tfmp.config.model import BlockSize, ModelConfig
from tfmp.config.schema import TrainConfig
from tfmp.errors import InputError
from tfmp.foreign_code import quoting

if TYPE_CHECKING:
    from tfmp.layers.stack import Block

STACKS = ("encoder", "decoder")

_measured: dict[tuple[str | None, str], dict[str, Sequence[BlockSize]]] = {}


def build_layers(model: ModelConfig, stack: str, policy: str) -> dict[str, list["Block"]]:
    """Each layer's blocks, by the layer's name."""
    from tfmp.layers.stack import Block

    build = model.encoder_layer if stack == "encoder" else model.decoder_layer
    layers = {}
    for index, name in enumerate(_layer_names(model, stack)):
        with quoting(f"The model {model.type!r} cannot build {name}"):
            blocks = layers[name] = list(build(name, policy, index))
        if not blocks or not all(isinstance(block, Block) for block in blocks):
            raise InputError(f"`{stack}_layer` of the model {model.type!r} must return a list of tfmp.layers.Block.")
        names = [block.name for block in blocks]
        if len(set(names)) < len(names) or not all(each.startswith(f"{name}.") for each in names):
            raise InputError(
                f"The model {model.type!r} names the blocks of {name} {', '.join(names)}. These become the keys of a "
                'checkpoint, so give each its own, as in f"{name}.ffn".'
            )
        for block in blocks:
            _require_usable(model, block, stack)
    return layers


def layer_sizes(model: ModelConfig) -> dict[str, Sequence[BlockSize]]:
    """The sizes of each layer's blocks, by the layer's name."""
    if model.type in BUILT_IN:
        return {name: model.block_sizes(stack) for stack in STACKS for name in _layer_names(model, stack)}
    key = code_digest(model), model.model_dump_json()
    if key not in _measured:
        _measured[key] = measured_sizes(model)
    return _measured[key]


def adapted_blocks(model: ModelConfig, train: TrainConfig) -> dict[str, BlockSize]:
    """Those that get LoRA's adapters, by their names. `train.freeze` keeps a block from them."""
    if train.lora is None:
        return {}
    blocks = {f"{name}.{size.names[0]}": size for name, layer in layer_sizes(model).items() for size in layer}
    known = sorted({name for size in blocks.values() for name in size.names if name})
    targets = {target.lower() for target in train.lora.targets} or set(known)
    chosen = {name: size for name, size in blocks.items() if targets & set(size.names)}
    if (unknown := sorted(targets - {*known, "attention", "feed_forward"})) or not chosen:
        raise InputError(
            f"`train.lora.targets` has {(unknown or sorted(targets))[0]!r}, and the model has no such block. "
            f"Use any of: {', '.join(known)}."
        )
    if not (chosen := {name: size for name, size in chosen.items() if not train.freezes(f"{name}.")}):
        raise InputError("`train.freeze` leaves no block for `train.lora` to adapt. Remove one of its prefixes.")
    return chosen


def measured_sizes(model: ModelConfig) -> dict[str, Sequence[BlockSize]]:
    """It allocates nothing and starts no device, so it may come before an engine is opened."""
    import keras

    with keras.StatelessScope(initialize_variables=False):
        layers = [each for stack in STACKS for each in build_layers(model, stack, "float32").items()]
    return {name: [block.size() for block in blocks] for name, blocks in layers}


def _layer_names(model: ModelConfig, stack: str) -> list[str]:
    return [f"{stack}.{index}" for index in range(model.encoder_layers if stack == "encoder" else model.decoder_layers)]


def _require_usable(model: ModelConfig, block: "Block", stack: str) -> None:
    """What would otherwise show only after training, or never."""
    from tfmp.layers.stack import Block

    start = f"{type(block).__name__}, the block {block.name} of the model {model.type!r},"
    if stack == "decoder" and type(block).decode is Block.decode:
        raise InputError(f"{start} has no `decode`, so it could not translate. Add that method.")
    names = [weight.name for weight in block.weights]
    # One of Keras's own layers makes its weights only when it is first called.
    foreign = [layer.name for layer in block._flatten_layers() if not layer.built]
    if foreign := foreign + [weight.name for weight in block.weights if not hasattr(weight, "spec")]:
        raise InputError(
            f"{start} holds {foreign[0]}, which tfmp can neither initialise nor store. Make weights with "
            "`self.new_dense` and `self.new_weight`, and compute with `keras.ops`."
        )
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{start} has two weights named {twice[0]}. Rename one: `output` and `norm` are taken.")
