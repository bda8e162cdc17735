"""Builds a user's Keras model, refuses one that tfmp could not train rightly, and names its variables."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import Engine, Group
from tfmp.engines.keras_internals import all_layers, build_all_but_optimizer, compiled_losses, stateless_updates
from tfmp.errors import InputError
from tfmp.precisions import PRECISIONS
from tfmp.tasks.keras_model.user_code import UserCode

# tfmp takes the place of these, so a model's own would never run.
_REPLACED_METHODS = ("train_step", "make_train_function", "compute_loss_and_updates")
_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


def call_under_policy(engine: Engine, code: UserCode, seed: int, modules: dict[Any, Any] | None = None) -> Any:
    policy, precision = PRECISIONS[engine.runtime.precision].policy, engine.runtime.precision
    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(seed)  # the file may draw numbers as it is imported
    build = code.load(modules)
    keras.utils.set_random_seed(seed)
    with code.quoting(f"failed in {precision}", engine.is_out_of_memory):
        result = build()
    if keras.config.dtype_policy().name != policy or engine.tf32_is_on() != engine.runtime.tf32:
        raise InputError(
            f"{code} sets Keras's dtype policy or TF32 itself, so this is not {precision}. "
            "Remove that line: tfmp sets both before it calls the function."
        )
    return result


def require_compiled(model: Any, code: UserCode) -> None:
    if not model.compiled or model.optimizer is None:
        raise InputError(f"{code} returned a model that is not compiled. Call `model.compile` with an optimizer.")
    if model.run_eagerly:
        raise InputError(f"{code} compiles with `run_eagerly=True`, which leaves no graph to read. Remove that.")


class KerasModel:
    """The model's own variables are a copy, which is brought up to date for evaluation, callbacks and saving."""

    def __init__(self, engine: Engine, code: UserCode, seed: int, modules: dict[Any, Any]) -> None:
        self.code, self._engine = code, engine
        keras.utils.clear_session(free_memory=False)  # so that layers get the names that they had before a resume
        result = call_under_policy(engine, code, seed, modules)
        self.model = model = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(model, keras.Model):
            raise InputError(f"{code} returned a {type(model).__name__}. Return a compiled keras.Model.")
        require_compiled(model, code)
        # `compile` wraps the optimizer in fp16, and tfmp scales the loss itself.
        is_wrapped = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self.optimizer = model.optimizer.inner_optimizer if is_wrapped else model.optimizer
        self.variables: dict[str, dict[str, Any]] = {}

    @property
    def optimizers(self) -> list[Any]:
        """A `MultiOptimizer` has several."""
        return getattr(self.optimizer, "optimizers", None) or [self.optimizer]

    def quoting(self, what: str) -> AbstractContextManager[None]:
        """Lets through what is not the model's doing."""
        is_out_of_memory = self._engine.is_out_of_memory
        return self.code.quoting(
            what, lambda error: isinstance(error, OSError | CancelledError) or is_out_of_memory(error)
        )

    def build(self, batch: Any) -> None:
        with self.quoting("gives a model that cannot train on its data"):
            build_all_but_optimizer(self.model, batch)
        self.variables["weights"] = _by_name(self.model.variables, lambda variable: variable.path)
        self.variables["metrics"] = {str(n): variable for n, variable in enumerate(self.model.metrics_variables)}
        self.model.reset_metrics()

    def build_optimizer(self) -> None:
        """On the host, since the trainer holds the state that is used."""
        if not self.model.optimizer.built:
            with self._engine.on_host(), stateless_updates(self.optimizer, self.model.trainable_variables):
                self.model.optimizer.build(self.model.trainable_variables)
        self.variables["optimizer"] = _by_name(self.optimizer.variables, lambda variable: variable.name)

    def refuse_what_would_be_wrong(self, batches_an_update: int) -> None:
        for reason in self._obstacles(batches_an_update):
            raise InputError(f"tfmp cannot train the model of {self.code} rightly: {reason}.")

    def _obstacles(self, batches_an_update: int) -> Iterator[str]:
        model, optimizers, layers = self.model, self.optimizers, all_layers(self.model)
        for name in _REPLACED_METHODS:
            if name in vars(model) or getattr(type(model), name, None) is not getattr(keras.Model, name, None):
                yield (
                    f"it has its own `{name}`, which tfmp's step would not run. Move what it adds to `call`, "
                    "`compute_loss` or `compute_metrics`"
                )
        if not model.trainable_variables:
            yield "it has no weight to train. Set `trainable` on a layer"
        for variable in model.trainable_variables:
            if variable.dtype != "float32" or getattr(variable, "overwrite_with_gradient", False):
                yield f"{variable.path} is not a plain float32 weight. Remove its layer's `dtype` or quantisation"
        wanted = PRECISIONS[self._engine.runtime.precision].policy
        if wanted != "float32" and not any(x.dtype_policy.name == wanted for x in layers[1:] or layers if x.weights):
            yield (
                f"none of its layers has the policy {wanted}, as happens to a model that is loaded from a file or "
                "made outside the function. Make the layers in the function, and then call `load_weights`"
            )
        if any(each.gradient_accumulation_steps for each in optimizers):
            yield "its optimizer has `gradient_accumulation_steps`. Set `train.effective_batch_size` in its place"
        if any(each.use_ema and each.ema_overwrite_frequency for each in optimizers):
            yield "its optimizer has `ema_overwrite_frequency`. Remove that; the average is still taken at the end"
        if any(each.loss_scale_factor for each in optimizers):
            yield "its optimizer has a `loss_scale_factor`. Set `optimizer.loss_scale` in its place"
        if batches_an_update == 1:
            return
        one = "or train on one GPU, without `train.effective_batch_size`"
        for layer in layers:
            if getattr(layer, "stateful", False):
                yield f"{layer.name} carries its state from one batch to the next. Remove `stateful`, {one}"
        for loss in compiled_losses(model):
            if getattr(loss, "reduction", "mean") not in _MEANS:
                yield f"its loss {loss.name} is no mean, and an update averages its batches. Change `reduction`, {one}"

    def widen_cudnn_layers(self) -> list[str]:
        """TensorFlow's cuDNN LSTM gave no gradient in bf16 on Hopper, and no error. Returns the layers' names."""
        recurrent = (layer for layer in all_layers(self.model) if isinstance(layer, keras.layers.RNN))
        chosen = [x for x in recurrent if not x.supports_jit and x.compute_dtype == "bfloat16"]
        for layer in chosen if self._engine.runtime.backend == "tensorflow" else ():
            layer.dtype_policy = layer.cell.dtype_policy = "float32"
        return [layer.name for layer in chosen if layer.compute_dtype == "float32"]

    def read(self, group: str) -> Arrays:
        """TensorFlow would keep an int32 on the host, and JAX narrows an int64 again."""
        arrays = {name: np.array(ops.convert_to_numpy(variable)) for name, variable in self.variables[group].items()}
        return {name: x.astype(np.int64) if x.dtype == np.int32 else x for name, x in arrays.items()}

    def write(self, group: str, values: Group) -> None:
        for name, variable in self.variables[group].items():
            value = np.array(self._engine.fetch(values[name]), variable.dtype)  # a copy, as a step reuses its buffers
            if group == "optimizer":
                with self._engine.on_host():
                    variable.assign(value)
            else:
                variable.assign(value)

    def restore(self, stored: dict[str, Arrays], origin: str) -> None:
        for group in filter(stored.__contains__, ("weights", "optimizer")):
            ours = {name: tuple(variable.shape) for name, variable in self.variables[group].items()}
            theirs = {name: array.shape for name, array in stored[group].items()}
            for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
                here, there = (f"of shape {each[name]}" if name in each else "missing" for each in (ours, theirs))
                raise InputError(
                    f"{self.code} does not fit the checkpoint in {origin}: in the {group}, {name} is {here} here and "
                    f"{there} there. Undo the change, or train in a new --model_dir."
                )
            self.write(group, stored[group])
        shapes = [tuple(variable.shape) for variable in self.variables["metrics"].values()]
        kept = stored.get("metrics", {})
        if [kept[name].shape for name in sorted(kept, key=int)] == shapes:  # else other metrics are compiled now
            self.write("metrics", kept)

    def metrics(self) -> dict[str, float]:
        return flat_metrics(self.model.get_metrics_result())


def flat_metrics(results: dict[str, Any]) -> dict[str, float]:
    """A metric with a value for each class gets a name for each."""
    flat: dict[str, float] = {}
    for name, result in results.items():
        values = np.ravel(ops.convert_to_numpy(result)).tolist()
        flat |= {name: values[0]} if len(values) == 1 else {f"{name}_{n}": value for n, value in enumerate(values)}
    return flat


def _by_name(variables: list[Any], name_of: Callable[[Any], str]) -> dict[str, Any]:
    """Keras's names need not be unique."""
    named: dict[str, Any] = {}
    for variable in variables:
        name = name_of(variable)
        named[f"{name} ({len(named)})" if name in named else name] = variable
    return named
