"""A Keras model's forward pass, losses, metrics and optimizer, as the pure functions that the trainer takes."""

import importlib.util
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from tfmp.checkpoints.store import Arrays
from tfmp.config import Config
from tfmp.data.stream import BatchShape, Cursor
from tfmp.engines import keras_internals
from tfmp.engines.base import CompilerOptions, Engine, Group, Shape, State, Tensor, Trainer
from tfmp.engines.facts import ValueRanges
from tfmp.engines.layers import in_named_scopes, layers_of
from tfmp.engines.opening import load_quietly
from tfmp.engines.value_ranges import measure_ranges
from tfmp.errors import InputError
from tfmp.kernels.interface import Kernels
from tfmp.tasks.keras_model import fp8
from tfmp.tasks.keras_model.callbacks import Callbacks
from tfmp.tasks.keras_model.data import Loader, Split, digest_of_batch, examples_in, stacked, unpacked
from tfmp.tasks.keras_model.model import KerasModel
from tfmp.tasks.keras_model.plan import KerasCode
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.task import NORMALIZER, Batch, Remedies, Task, frozen_weights

Key = tuple[str, str]  # a variable's group and name
_SEED_STRIDE = 1_000_003


class KerasTask(Task):
    """Each of an update's batches starts from the same state, so the update is the same however it is split.

    What a batch changes besides (moving statistics, seeds, metrics) leaves as tallies.
    """

    hooks: Callbacks | None

    def __init__(self, engine: Engine, config: Config, code: KerasCode, kernels: KernelChoice, cursor: Cursor) -> None:
        _keep_tensorflow_off_the_gpus(engine)
        modules: dict[Any, Any] = {}
        self.model = own = KerasModel(engine, code.model, config.seed, modules)
        self._engine, self._code, self._data_function, train = engine, code, code.data.load(modules), config.train
        self.config = config
        self._split = self.split("train")
        self._loader = Loader(self._split, cursor, train.max_epochs)
        size, replicas = examples_in(self._loader.example), engine.runtime.all_replicas
        if train.batch_size not in (None, size) and not self._split.is_arrays:
            raise InputError(f"`train.batch_size` cuts arrays, and {self._split} gives batches of {size}. Remove it.")
        shape = BatchShape(-(-(train.effective_batch_size or 1) // (size * replicas)), replicas, size, 1)
        self._parts = shape.micro_batches * replicas
        own.build(unpacked(self._loader.example))
        weights = own.variables["weights"]
        for name in (
            frozen_weights(train, [name for name in weights if weights[name].trainable]) if train.freeze else ()
        ):
            weights[name].trainable = False
        own.refuse_what_would_be_wrong(self._parts)
        self._widened = own.widen_cudnn_layers()
        own.build_optimizer()
        self._xla_note = _follow_jit_compile(engine, config, own.model)
        self.layers = layers_of(own.model)
        trained, self._changed = self._trace()
        policy = keras.config.dtype_policy()
        super().__init__(config, shape, kernels, policy, {name: tuple(weights[name].shape) for name in trained})
        self.tally_shapes = {_tally(key): tuple(own.variables[key[0]][key[1]].shape) for key in self._changed}
        self.tally_shapes |= {NORMALIZER: ()} if self._parts > 1 else {}
        self.batch_bytes = shape.micro_batches * sum(array.nbytes for array in tree.flatten(self._loader.example))
        self.flops_an_example, self._no_metrics = 0.0, own.read("metrics")
        self.start_extras: dict[str, Any] = {}
        if engine.runtime.precision == "fp8":
            self._require_xla()
            self.fp8_layers = self._choose_fp8_layers()
        if code.callbacks:
            if self._split.is_endless:
                raise InputError(f"Callbacks run between epochs, and {self._split} never ends. Give it a `.take(n)`.")
            params = {"epochs": train.max_epochs, "steps": self._steps_an_epoch()}
            self.hooks = Callbacks(own, code.callbacks, code.callbacks.load(modules), params)
        self.evaluates_each_epoch = bool(self.hooks) or "eval_every" not in train.model_fields_set

    def split(self, name: str) -> Split:
        return Split(self._engine, self._code.data, self._data_function, name, self.config, self.model.model)

    def data_facts(self) -> dict[str, Any]:
        """What all workers must find the same, as each reads all the batches and takes its own."""
        return {"the first batch's digest": digest_of_batch(self._loader.example), "the batches": self._split.length}

    def _trace(self) -> tuple[list[str], list[Key]]:
        """Finds the weights that get a gradient, and the other variables that a batch changes."""
        variables, trained, changed = self.model.variables, list[str](), list[Key]()
        names = [name for name, variable in variables["weights"].items() if variable.trainable]

        def both_ways(state: State, batch: Any) -> None:
            def loss_of(*weights: Tensor) -> Tensor:
                own = state | {"weights": state["weights"] | dict(zip(names, weights, strict=True))}
                loss, _, changes = self._forward(own, batch)
                changed[:] = changes
                return loss

            weights = (state["weights"][name] for name in names)
            _, gradients = self._engine.with_gradients(loss_of)(ops.ones(()), *weights)
            trained[:] = (name for name, gradient in zip(names, gradients, strict=True) if gradient is not None)

        state = {group: self.model.read(group) for group in ("weights", "metrics")}
        with self.model.quoting("gives a model that cannot train on its data"):
            foreign = self._engine.trace(both_ways, state, self._loader.example)
        if foreign:
            raise InputError(
                f"The model of {self._code.model} uses the variable {foreign[0]} past Keras, so tfmp could neither "
                "train nor save it. Make it with `add_weight`, and draw random numbers from a layer's SeedGenerator."
            )
        if rewritten := [name for group, name in changed if group == "weights" and name in names]:
            raise InputError(
                f"The model of {self._code.model} assigns to its trainable weight {rewritten[0]} as it runs, as "
                "SpectralNormalization does, which would undo the optimizer's step. Give that weight a `constraint`."
            )
        if not trained or not (keras_internals.has_a_loss(self.model.model) or self._has_added_losses):
            raise InputError(f"The model of {self._code.model} has no loss to train on. Give `model.compile` one.")
        return trained, changed

    def _forward(
        self, state: State, batch: Any, kernels: Kernels | None = None
    ) -> tuple[Tensor, Tensor, dict[Key, tuple[Tensor, Tensor]]]:
        """The loss, the share of the batch's values that it is the mean of, and each changed variable's two values."""
        model, (x, y, sample_weight) = self.model.model, unpacked(batch)
        variables = {(g, name): v for g in ("weights", "metrics") for name, v in self.model.variables[g].items()}
        mapping = [(variable, state[group][name]) for (group, name), variable in variables.items()]
        scope = keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)
        before = {key: scope.get_current_value(variable) for key, variable in variables.items()}
        in_fp8 = {name: self.layers[name] for name in self.fp8_layers} if kernels else {}
        with (
            scope,
            fp8.multiplying_in_fp8(in_fp8, kernels, scope.get_current_value) if kernels else nullcontext(),
            in_named_scopes(self._engine, self.layers),
        ):
            y_pred = model(x, training=True) if keras_internals.takes_training(model) else model(x)
            loss = ops.cast(keras_internals.tracked_loss(model, x, y, y_pred, sample_weight, examples_in(x)), "float32")
            self._has_added_losses = bool(scope.losses)
            model.compute_metrics(x, y, y_pred, sample_weight)
            counted = _counted_share(model, y, y_pred, sample_weight) if self._parts > 1 else 1.0
        if len(scope.state_mapping) > len(variables):
            raise InputError(
                f"The model of {self._code.model} changes a variable that is not its own, which tfmp could not save. "
                "Make it with `add_weight`, and give each call of `keras.random` a SeedGenerator of its layer's."
            )
        after = {key: scope.get_current_value(variable) for key, variable in variables.items()}
        return loss, counted, {key: (before[key], value) for key, value in after.items() if value is not before[key]}

    def initial_state(self, stored: dict[str, Arrays] | None) -> State:
        """From the model's variables, which have been restored by now."""
        state = {group: self.model.read(group) for group in self.model.variables}
        return state | {"scalars": {"learning_rate": np.zeros((), np.float32)}}

    def batches(self, cursor: Cursor, steps: range) -> Iterator[Batch]:
        """From the cursor that the task was made with."""
        return (self._batch_of(*update) for _, update in zip(steps, self._loader.updates(self._parts), strict=False))

    def example_batch(self) -> Batch:
        return self._batch_of([self._loader.example] * self._parts, Cursor())

    def _batch_of(self, batches: list[Any], cursor: Cursor) -> Batch:
        runtime, examples = self._engine.runtime, sum(map(examples_in, batches))
        first = runtime.replicas * (runtime.peers.index if runtime.peers else 0)
        stacks = stacked(batches, runtime.all_replicas, range(first, first + runtime.replicas))
        flops, size = examples * self.flops_an_example, examples / self.shape.total_rows
        return Batch(stacks, np.zeros(1, np.float32), cursor, {"examples": examples}, examples, flops, size=size)

    def loss(
        self, state: State, micro_batch: Any, scalars: Tensor, scale: Tensor, kernels: Kernels
    ) -> tuple[Tensor, Group]:
        share, number = micro_batch["share"][0], micro_batch["share"][1]
        if self._parts > 1:  # each batch draws its own random numbers, and the first draws those of `fit`
            seeds = keras_internals.seed_states(self.model.model)
            offset = ops.stack([ops.cast(number, "int32") * _SEED_STRIDE, 0])
            moved = {
                name: state["weights"][name] + ops.cast(offset, state["weights"][name].dtype)
                for name, variable in self.model.variables["weights"].items()
                if id(variable) in seeds
            }
            state = state | {"weights": state["weights"] | moved}
        loss, counted, changes = self._forward(state, micro_batch["data"], kernels if self.fp8_layers else None)
        tallies = {NORMALIZER: share * counted} if self._parts > 1 else {}
        for key, (before, after) in changes.items():
            # Metrics add up, statistics are averaged, and a counter moves as it does for one batch.
            weight = share > 0 if key[0] == "metrics" else share if _is_float(before) else ops.equal(number, 0)
            change = after if self._is_replaced(before) else after - before
            tallies[_tally(key)] = ops.stop_gradient(ops.cast(change, "float32") * ops.cast(weight, "float32"))
        return loss * (scale * ops.stop_gradient(share * counted)), tallies

    def _is_replaced(self, value: Tensor) -> bool:
        """With one batch an update, the tally is the new value itself, which is exact for any kind of state."""
        return self._parts == 1 and _is_float(value)

    def update(self, state: State, gradients: Group, norm: Tensor, tallies: Group, scalars: Tensor) -> State:
        variables, optimizer = self.model.variables, self.model.optimizer
        mapping = [
            (v, state[group][name]) for group in ("weights", "optimizer") for name, v in variables[group].items()
        ]
        scope = keras.StatelessScope(mapping, initialize_variables=False)
        with keras_internals.stateless_updates(optimizer, self.model.model.trainable_variables), scope:
            rate = ops.cast(ops.convert_to_tensor(self.model.optimizers[0].learning_rate), "float32")
            optimizer.apply(list(gradients.values()), [variables["weights"][name] for name in gradients])
        new: State = {"weights": {}, "optimizer": {}, "metrics": {}}
        for group, name in (*(("weights", n) for n in gradients), *(("optimizer", n) for n in variables["optimizer"])):
            new[group][name] = ops.cast(scope.get_current_value(variables[group][name]), state[group][name].dtype)
        for group, name in self._changed:
            before = (state[group] | new[group])[name]
            tally = ops.cast(tallies[_tally((group, name))], before.dtype)
            new[group][name] = tally if self._is_replaced(before) else before + tally
        return new | {"scalars": {"learning_rate": rate}}

    def compiler_options(self, shapes: Sequence[Shape], kernels: Kernels) -> CompilerOptions:
        """XLA's own matmul kernels are slow to compile, and gain only on tensor cores."""
        return {"xla_gpu_enable_triton_gemm": False} if self._engine.runtime.precision == "fp32" else {}

    def logged(self, trainer: Trainer, step: int) -> dict[str, Any]:
        self.model.write("metrics", trainer.group("metrics"))
        if not self.hooks:  # callbacks need them over the whole epoch
            trainer.assign({"metrics": self._no_metrics})
        metrics = {name: value for name, value in self.model.metrics().items() if name != "loss"}
        return {
            "learning_rate": float(self._engine.fetch(trainer.group("scalars")["learning_rate"])),
            "metrics": metrics,
        }

    def _require_xla(self) -> None:
        if not self._engine.runtime.trains_with_xla:
            raise InputError(f"fp8 needs XLA, which is off, as {self._xla_note}. Use --precision bf16.")

    def _choose_fp8_layers(self) -> list[str]:
        if chosen := [name for name, layer in self.layers.items() if fp8.summed_axes(layer)]:
            return chosen
        raise InputError(
            f"fp8 applies to Dense and EinsumDense layers whose inputs and outputs are multiples of 16, and the model "
            f"of {self._code.model} has none. Use --precision bf16."
        )

    def _describe_model(self) -> str:
        model, trained = self.model.model, sum(map(math.prod, self.gradient_shapes.values()))
        optimizer = type(self.model.optimizer).__name__
        return f"{model.name}, {model.count_params():,} weights, {trained:,} trained by {optimizer}"

    def describe(self) -> Iterator[str]:
        shape, length = self.shape, self._split.length
        yield f"Model:     {self._describe_model()}, from {self._code.model}"
        if self._xla_note:
            yield f"XLA:       off, as {self._xla_note}"
        if self._widened:
            yield f"Float32:   {', '.join(self._widened)}, as TensorFlow's cuDNN layers can lose their gradient in bf16"
        if self.fp8_layers:
            dense = [name for name, layer in self.layers.items() if isinstance(layer, fp8.DENSE_LAYERS)]
            left = ", ".join(name for name in dense if name not in self.fp8_layers)
            yield f"fp8:       {len(self.fp8_layers)} dense layers" + (
                f"; in bf16 for their shape or kind: {left}" * bool(left)
            )
        if self.hooks:
            yield f"Callbacks: {self.hooks}"
        yield f"Data:      {self._split.kind}" + (f", {length:,} batches an epoch" if length else "")
        yield (
            f"Batch:     {shape.total_rows:,} examples a step = {shape.replicas} replica(s) x "
            f"{shape.micro_batches} micro-batch(es) x {shape.rows:,}"
        )

    def start_fields(self) -> dict[str, Any]:
        shape = self.shape
        batch = {"micro_batches": shape.micro_batches, "replicas": shape.replicas, "examples": shape.total_rows}
        return {"task": "keras", "model": self._describe_model(), "batch": batch} | self.start_extras

    def _steps_an_epoch(self) -> int | None:
        return self._split.length and -(-self._split.length // self._parts)

    def steps_to_last_epoch(self, cursor: Cursor) -> float | None:
        epochs, steps = self.config.train.max_epochs, self._steps_an_epoch()
        return (epochs - cursor.epoch) * steps - cursor.row // self._parts if epochs and steps else None

    def value_ranges(
        self, engine: Engine, weights: Group, micro_batch: Any, scalars: np.ndarray, loss_scale: float
    ) -> ValueRanges:
        self.model.write("weights", weights)
        return ranges_of_keras_model(engine, self.model.model, unpacked(micro_batch["data"]), loss_scale)

    def remedies(self) -> Remedies:
        batch = "`train.batch_size`" if self._split.is_arrays else "the data's batch size"
        return Remedies(
            out_of_memory=f"Lower {batch} ({self.shape.rows:,} now); `train.effective_batch_size` keeps the update's.",
            diverged="the optimizer's learning rate, or give it a `global_clipnorm`; and look for NaN in the data",
            slow_input="Give `.map` a `num_parallel_calls` or a PyDataset `workers`, cache what is slow to read",
            batch_key=batch,
            update_key="`train.effective_batch_size`",
            learning_rate="learning rate",
            check_command="tfmp check --model ...",
        )


def ranges_of_keras_model(engine: Engine, model: Any, batch: Any, loss_scale: float | None) -> ValueRanges:
    def loss_of(batch: Any) -> Tensor:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=True) if keras_internals.takes_training(model) else model(x)
        return model.compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight)

    return measure_ranges(
        engine, model, [weight.numpy() for weight in model.trainable_weights], loss_of, batch, loss_scale
    )


def _counted_share(model: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    """Keras divides a batch's loss by its own unmasked values. With this, the update's is divided by all of them."""
    losses = keras_internals.compiled_losses(model)
    if len(losses) != 1 or not all(map(ops.is_tensor, (y, y_pred))) or not isinstance(losses[0], keras.losses.Loss):
        return 1.0
    values = losses[0].call(ops.cast(y, "float32"), ops.cast(y_pred, "float32"))
    factors = [keras_internals.mask_of(y_pred), keras_internals.mask_of(values)]
    factors += [sample_weight] if losses[0].reduction == "mean_with_sample_weight" else []
    counted = ops.ones(())
    for factor in (ops.cast(factor, "float32") for factor in factors if factor is not None):
        counted = counted * ops.transpose(factor)  # so that they meet at their first axes
    return ops.mean(counted)


def _follow_jit_compile(engine: Engine, config: Config, model: Any) -> str | None:
    """Unless `xla` is set, TensorFlow compiles a model with XLA where `fit` would. Returns why it does not."""
    if engine.runtime.backend == "jax":
        return None
    reason = None if model.jit_compile else "the model's `jit_compile` is False, which on a CPU is Keras's default"
    if unfit := [layer.name for layer in keras_internals.all_layers(model) if not layer.supports_jit]:
        reason = f"the layer {unfit[0]} does not support it, as one that runs in cuDNN does not"
        if config.xla:
            raise InputError(f"`xla` is true, and {reason}. Remove the key, or give that layer `use_cudnn=False`.")
    if config.xla is not None:
        reason = None if config.xla else "`xla` is false"
    model.jit_compile = reason is None
    engine.runtime = replace(engine.runtime, xla=reason is None, xla_for_training=False)
    return reason


def _keep_tensorflow_off_the_gpus(engine: Engine) -> None:
    """On JAX it only reads the data, and would take their memory."""
    if engine.runtime.backend == "jax" and engine.runtime.device == "gpu" and importlib.util.find_spec("tensorflow"):
        with suppress(RuntimeError):  # it has started already
            load_quietly("tensorflow", "tensorflow")
            sys.modules["tensorflow"].config.set_visible_devices([], "GPU")


def _tally(key: Key) -> str:
    return f"tally {key[0]} {key[1]}"


def _is_float(tensor: Tensor) -> bool:
    return "float" in keras.backend.standardize_dtype(tensor.dtype)
