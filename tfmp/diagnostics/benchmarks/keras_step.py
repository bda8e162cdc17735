"""The training step of a user's own Keras model: `train_on_batch`, on the one batch that they give."""

import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfmp.data.stream import BatchShape
from tfmp.diagnostics.benchmarks.subject import Work
from tfmp.engines.base import Engine, Tensor
from tfmp.engines.facts import Inspection, ValueRanges
from tfmp.engines.keras_internals import build_for_training
from tfmp.engines.layers import in_named_scopes, layers_of, with_layer_names
from tfmp.errors import InputError
from tfmp.files import write_atomically
from tfmp.tasks.keras_model.model import call_under_policy, require_compiled
from tfmp.tasks.keras_model.task import ranges_of_keras_model
from tfmp.tasks.keras_model.user_code import UserCode

_RETURN = "Return `model, (x, y)`: a compiled keras.Model, and the arguments of its `train_on_batch` as a tuple."


class KerasStep:
    """The first to be made leaves its weights and batch in `start_file`, and the others start from those."""

    def __init__(self, engine: Engine, function: UserCode, start_file: Path) -> None:
        self._engine, self._function = engine, function
        self._model, self._batch = self._build()
        with self._as_theirs("gives a model that cannot train on its batch"):
            build_for_training(self._model, self._batch)
        if not start_file.exists():
            values = [variable.numpy() for variable in self._model.variables]
            write_atomically(start_file, pickle.dumps((values, _each_array(_as_numpy, self._batch))))
        self._start, batch = pickle.loads(start_file.read_bytes())
        if [value.shape for value in self._start] != [tuple(variable.shape) for variable in self._model.variables]:
            raise InputError(f"{function} builds another model in each precision. Give all of them the same weights.")
        self._batch = keras.tree.map_structure(_like, self._batch, batch)
        self._restore_start()
        self._traced: tuple[Any, Any] | None = None
        self._flops = 0.0

    def _build(self) -> tuple[Any, tuple[Any, ...]]:
        function = self._function
        result = call_under_policy(self._engine, function, seed=0)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], keras.Model)):
            kinds = ", ".join(type(part).__name__ for part in result) if isinstance(result, tuple) else None
            raise InputError(f"{function} returned {f'({kinds})' if kinds else type(result).__name__}. {_RETURN}")
        model, batch = result
        if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
            raise InputError(
                f"{function} returned a batch that is a {type(batch).__name__}, not a tuple of 1 to 3. {_RETURN}"
            )
        require_compiled(model, function)
        return model, tuple(batch)

    def _restore_start(self) -> None:
        for variable, value in zip(self._model.variables, self._start, strict=True):
            variable.assign(value)

    @contextmanager
    def _as_theirs(self, what: str) -> Iterator[None]:
        with self._function.quoting(f"{what} in {self._engine.runtime.precision}", self._engine.is_out_of_memory):
            yield

    def take(self, count: int) -> list[Any]:
        return [self._batch] * count

    def queue(self, batch: Any) -> Tensor:
        with self._as_theirs("gives a model that cannot train on its batch"):
            logs = self._model.train_on_batch(*batch, return_dict=True)
        return np.array([logs.get("loss", next(iter(logs.values()), 0.0))])

    def inspect(self, batch: Any) -> Inspection:
        layers, engine = layers_of(self._model), self._engine
        with self._as_theirs("gives a model whose step cannot be traced"), in_named_scopes(engine, layers):
            self._traced = engine.keras_step(self._model, batch)
            inspection = engine.inspect(*self._traced)
        self._flops = sum(matmul.flops for matmul in inspection.matmuls)
        return with_layer_names(inspection, layers)

    def optimized_hlo(self, batch: Any) -> str:
        assert self._traced is not None
        return self._engine.optimized_hlo(*self._traced)

    def queue_for_trace(self, batch: Any) -> Tensor:
        """The same step as `queue`'s, but the very program whose HLO was read."""
        assert self._traced is not None
        step, arguments = self._traced
        return keras.tree.flatten(step(*arguments))[0]

    def work_in(self, batches: list[Any]) -> Work:
        examples = next((len(leaf) for leaf in keras.tree.flatten(self._batch) if getattr(leaf, "shape", ())), 1)
        kernels = "XLA" if self._model.jit_compile else "the framework's, without XLA"
        return Work(self._model.dtype_policy.name, kernels, BatchShape(1, 1, examples, 1), examples, self._flops)

    def time_all_reduce(self) -> float | None:
        return None

    def value_ranges(self) -> ValueRanges:
        model = self._model
        self._restore_start()
        fixed_scale = None
        if not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):  # which `compile` adds in fp16 alone
            fixed_scale = model.optimizer.loss_scale_factor or (
                1.0 if self._engine.runtime.precision == "fp16" else None
            )
        try:
            with self._engine.explaining_memory_errors("Try a smaller batch."), self._as_theirs("cannot be followed"):
                return ranges_of_keras_model(self._engine, model, self._batch, fixed_scale)
        except InputError as error:  # such as a model with a `train_step` of its own, and no loss
            return ValueRanges(math.nan, 1.0, [], problem=str(error))


def _each_array(function: Any, batch: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), batch)


def _as_numpy(leaf: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else leaf)


def _like(given: Any, values: np.ndarray | None) -> Any:
    """A tensor stays on the device, and a NumPy array is copied there in each step, as in the user's own loop."""
    if values is None:
        return None
    if keras.ops.is_tensor(given):
        return keras.ops.convert_to_tensor(values, keras.backend.standardize_dtype(given.dtype))
    return values.astype(np.asarray(given).dtype)
