"""Every use of Keras's private API, so that a new release breaks one file."""

from collections.abc import Callable
from typing import Any


def children_of(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def draws_random_numbers(layer: Any) -> bool:
    return bool(layer._seed_generators)


def takes_training(layer: Any) -> bool:
    return bool(layer._call_has_training_arg)


def build_for_training(model: Any, batch: Any) -> None:
    """The weights, the optimizer's state, the loss and the metrics, without running a step."""
    model._symbolic_build(data_batch=batch)


def mapped_with_attributes(function: Callable[[Any], Any], tensor: Any) -> Any:
    """Keras hangs a mask on a tensor, and on TensorFlow the logits that a loss prefers to their softmax."""
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask  # here, so training never needs it

    logits = function(tensor._keras_logits) if hasattr(tensor, "_keras_logits") else None
    result = function(tensor)
    if logits is not None:
        result._keras_logits = logits
    if (mask := get_keras_mask(tensor)) is not None:
        set_keras_mask(result, mask)
    return result
