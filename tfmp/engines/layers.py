"""The layers of any Keras model, by name, and a way to step in where each is called."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import keras

from tfmp.engines.base import Engine
from tfmp.engines.facts import Inspection, Layer, layer_scope
from tfmp.engines.keras_internals import children_of

Call = Callable[..., Any]
# These call their inner layer in a loop, or not at all where cuDNN takes over, so they count as one.
_INDIVISIBLE = (keras.layers.RNN, keras.layers.TimeDistributed)


def layers_of(model: Any) -> dict[str, Any]:
    """By path, as in `attention/query`, each before those inside it. A shared layer has the first path found."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(parent: Any, prefix: str) -> None:
        for layer in children_of(parent):
            if id(layer) in seen or isinstance(layer, keras.layers.InputLayer):
                continue
            seen.add(id(layer))
            path = layer.name if layer.name.startswith(f"{parent.name}.") else prefix + layer.name
            found[path if path not in found else f"{path} ({len(found)})"] = layer
            if not isinstance(layer, _INDIVISIBLE):
                visit(layer, f"{path}/")

    visit(model, "")
    return found


def hidden_layers(layer: Any) -> list[Any]:
    """Those inside it that `layers_of` does not list."""
    return children_of(layer) if isinstance(layer, _INDIVISIBLE) else []


@contextmanager
def wrapping_calls(layers: Mapping[str, Any], wrap: Callable[[int, Any, Call], Call]) -> Iterator[None]:
    """In the block, each layer's `call` is `wrap(its number, the layer, its own call)`."""
    own_calls = [vars(layer).get("call") for layer in layers.values()]
    for number, layer in enumerate(layers.values()):
        vars(layer)["call"] = wrap(number, layer, layer.call)
    try:
        yield
    finally:
        for layer, call in zip(layers.values(), own_calls, strict=True):
            del vars(layer)["call"]
            if call:
                vars(layer)["call"] = call


def in_named_scopes(engine: Engine, layers: Mapping[str, Any]) -> AbstractContextManager[None]:
    """What is traced in the block says which layer it belongs to, for an inspection."""

    def scoped(number: int, layer: Any, call: Call) -> Call:
        @functools.wraps(call)
        def in_scope(*arguments: Any, **options: Any) -> Any:
            with engine.name_scope(layer_scope(number)):
                return call(*arguments, **options)

        return in_scope

    return wrapping_calls(layers, scoped)


def with_layer_names(inspection: Inspection, layers: Mapping[str, Any]) -> Inspection:
    return replace(inspection, layers=[Layer(name, layer.compute_dtype) for name, layer in layers.items()])
