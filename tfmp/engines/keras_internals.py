"""Every use of Keras's private API, so that a new release breaks one file."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock


def children_of(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def all_layers(model: Any) -> list[Any]:
    """Itself first."""
    return list(model._flatten_layers())


def seed_states(model: Any) -> set[int]:
    """The `id` of each variable that is a seed and a count of draws."""
    return {id(generator.state) for layer in all_layers(model) for generator in layer._seed_generators}


def draws_random_numbers(layer: Any) -> bool:
    return bool(layer._seed_generators)


def takes_training(layer: Any) -> bool:
    return bool(layer._call_has_training_arg)


def build_for_training(model: Any, batch: Any) -> None:
    """The weights, the optimizer's state, the loss and the metrics, without running a step."""
    model._symbolic_build(data_batch=batch)


def build_all_but_optimizer(model: Any, batch: Any) -> None:
    optimizer, model.optimizer = model.optimizer, None
    try:
        build_for_training(model, batch)
    finally:
        model.optimizer = optimizer


def compiled_losses(model: Any) -> list[Any]:
    return [each.loss for each in model._compile_loss._flat_losses] if model._compile_loss else []


def has_a_loss(model: Any) -> bool:
    """Besides those that its layers add."""
    import keras

    return bool(model._compile_loss) or type(model).compute_loss is not keras.Model.compute_loss


def tracked_loss(model: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any, examples: int) -> Any:
    """As `train_step` computes it, and adds it to the model's metrics."""
    loss = model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=True)
    model._loss_tracker.update_state(loss, sample_weight=examples)
    return loss


def metric_directions(model: Any) -> dict[str, str | None]:
    metrics = [inner for metric in model.metrics for inner in (metric, *getattr(metric, "metrics", ()))]
    return {metric.name: {"up": "max", "down": "min"}.get(getattr(metric, "_direction", "")) for metric in metrics}


def py_dataset_adapter(dataset: Any, shuffles: bool) -> Any:
    """Runs its workers, as `fit` does."""
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    return PyDatasetAdapter(dataset, shuffle=shuffles)


def stateless_updates(optimizer: Any, variables: Sequence[Any]) -> AbstractContextManager[Any]:
    """TensorFlow's optimizers write to its variables past any `StatelessScope`. In the block they work as JAX's do.

    It changes their base class, which a subclass's `super()` and an optimizer's inner ones reach too.
    """
    from keras.src.optimizers.base_optimizer import BaseOptimizer

    theirs = next((kind for kind in type(optimizer).__mro__ if kind.__name__ == "TFOptimizer"), None)
    if theirs is None:
        return nullcontext()
    keys = {id(variable): optimizer._var_key(variable) for variable in variables}
    names = (name for name, method in vars(theirs).items() if callable(method) and name[:2] != "__")
    plain = {name: getattr(BaseOptimizer, name) for name in names if hasattr(BaseOptimizer, name)}
    plain["_var_key"] = lambda _, variable: keys[id(variable)]
    return mock.patch.multiple(theirs, **plain)


def mask_of(tensor: Any) -> Any:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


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
