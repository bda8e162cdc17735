"""A training step in TensorFlow, under a distribution strategy when there are several replicas.

The host must run ahead of the device, so a step takes nothing that TensorFlow keeps on the host, as it does int32.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf
from keras import tree

from tfmp.engines.base import (
    FROZEN,
    LOSS,
    SHARDED,
    UNSTORED,
    Exchanging,
    Group,
    Program,
    Stacks,
    State,
    Tensor,
    Trainer,
)
from tfmp.engines.facts import Inspection
from tfmp.engines.summing import OVERLAPPING, Buckets, added, over_micro_batches, overlapped_sums, shapes_of
from tfmp.engines.tensorflow.inspection import inspect_function, inspect_xla_program
from tfmp.engines.tensorflow.internals import tensor_sharing
from tfmp.engines.tensorflow.strategies import ONLY_NCCL, has_own_gpus, sum_between_programs, sum_in_xla
from tfmp.engines.tensorflow.xla_options import compiling_with

_FETCH_SECONDS = 0.001  # fetching the metrics of a step that has ended takes less
_MOST_COPIES = 256  # at once
warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")  # a large table's gradient, which is meant to be


class _Int32(NamedTuple):
    bits: Tensor  # as float32


class TensorFlowTrainer(Trainer):
    """Each replica's step is one XLA program. Where XLA cannot sum, it is cut at each of the strategy's sums."""

    def __init__(self, devices: Sequence[str], strategy: Any, xla: bool, program: Program, state: State) -> None:
        """`devices` are this machine's. `strategy` is None for a single replica."""
        self._devices = list(devices)
        self._xla = xla
        self._program = program
        self._strategy = strategy
        self._takes_options = xla and "GPU" in devices[0]
        self._overlaps = bool(strategy) and xla and has_own_gpus(devices)
        self._threads = ThreadPoolExecutor(_MOST_COPIES, "tfmp-copy")
        self._buckets = [Buckets(program.summed())]  # for each round of sums
        self._buckets += [Buckets(cast(Exchanging, program).exchanged())] if SHARDED in state else []
        # Not mirrored variables, over which TensorFlow would trace the step again for each replica.
        self._variables = list(self._threads.map(functools.partial(_variables_on, state), devices, itertools.count()))
        self.whole_step = self._compile(functools.partial(self._whole_step, self._variables[0]))
        parts: list[Any] = [self._sums_in_buckets, *[self._share] * (SHARDED in state), self._update_from_buckets]
        parts = [self._whole_step] if self._overlaps else parts
        self._parts = list(map(self._compile, parts))
        self._step = tf.function(self._distributed_step, autograph=False)
        self._compiled_shapes: set[Any] = set()
        self._last_metrics: Tensor | None = None
        self._fetching: Future[Any] | None = None

    def _compile(self, function: Callable[..., Any]) -> Any:
        return tf.function(function, jit_compile=self._xla, autograph=False)

    def _sums(self, state: State, sent: Stacks, scalars: Tensor) -> Group:
        stacks = tree.traverse(lambda x: tf.bitcast(x.bits, tf.int32) if isinstance(x, _Int32) else None, sent)
        weights = self._program.differentiated(state)

        def part_of(weights: Group, micro_batch: Any) -> Group:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                loss, tallies = self._program.loss(weights, state, micro_batch, scalars)
            gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
            # Dense, because an embedding's sparse gradient grows with every replica that is added to it.
            return {LOSS: loss} | tallies | tf.nest.map_structure(tf.convert_to_tensor, gradients)

        def loop(total: Group, stack: Any, count: int) -> Group:
            def add(index: Tensor, total: Group) -> tuple[Tensor, Group]:
                # A gather's gradient is placed with its table by name, and all replicas name an outer tensor alike.
                own = tf.nest.map_structure(tf.identity, weights)
                return index + 1, added(total, part_of(own, tf.nest.map_structure(lambda x: x[index], stack)))

            # With one condition XLA knows the number of rounds. With two, the host would wait to be told after each.
            return tf.while_loop(lambda *_: True, add, (0, total), parallel_iterations=1, maximum_iterations=count)[1]

        layout = self._program.summed()
        return over_micro_batches(stacks, layout, functools.partial(part_of, weights), loop, self._overlaps)

    def _update(self, variables: State, sums: Group, scalars: Tensor) -> Tensor:
        """Assigns here, since assigning outside XLA would hold the state twice."""
        state, metrics = self._program.update(_read(variables), sums, scalars)
        changing = ({name: group for name, group in each.items() if name != FROZEN} for each in (variables, state))
        tf.nest.map_structure(lambda old, new: old.assign(new, read_value=False), *changing)
        return metrics

    def _whole_step(self, variables: State, stacks: Stacks, scalars: Tensor) -> Tensor:
        if not self._overlaps:
            return self._update(variables, self._sums(_read(variables), stacks, scalars), scalars)
        all_reduce = functools.partial(sum_in_xla, self._strategy)
        sums, waited = overlapped_sums(self._sums_in_buckets(variables, stacks, scalars), all_reduce)
        rounds = [sums]
        if SHARDED in variables:
            sums, longer = overlapped_sums(self._share(variables, rounds, scalars), all_reduce)
            rounds, waited = [*rounds, sums], waited + longer
        return tf.concat([self._update_from_buckets(variables, rounds, scalars), waited], 0)

    def _sums_in_buckets(self, variables: State, stacks: Stacks, scalars: Tensor) -> list[Tensor]:
        return self._buckets[0].join(self._sums(_read(variables), stacks, scalars))

    def _share(self, variables: State, rounds: list[list[Tensor]], scalars: Tensor) -> list[Tensor]:
        return self._buckets[1].join(
            cast(Exchanging, self._program).share(_read(variables), self._split(rounds), scalars)
        )

    def _update_from_buckets(self, variables: State, rounds: list[list[Tensor]], scalars: Tensor) -> Tensor:
        return self._update(variables, self._split(rounds), scalars)

    def _split(self, rounds: list[list[Tensor]]) -> Group:
        return {
            name: x for each, sums in zip(self._buckets, rounds, strict=False) for name, x in each.split(sums).items()
        }

    def _calls(self, stacks: Stacks, scalars: Tensor, make: Callable[..., Tensor]) -> Iterator[tuple[Any, Any]]:
        """A replica's programs and their arguments. `make` gives a stand-in for a sum, from its shape and dtype."""
        variables, rounds = self._variables[0], list[list[Tensor]]()
        yield self._parts[0], (variables, stacks, scalars)
        for part, buckets in zip(self._parts[1:], self._buckets, strict=False):
            rounds = [*rounds, [make([length], dtype) for dtype, length in buckets.sizes()]]
            yield part, (variables, rounds, scalars)

    def _distributed_step(self, stacks: list[Stacks], scalars: list[Tensor]) -> Tensor:
        if self._strategy is None:
            with tf.device(self._devices[0]):
                return self.whole_step(stacks[0], scalars[0])
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), (stacks[0], scalars[0]))
        first, *rest = (
            part.get_concrete_function(*given) for part, given in self._calls(specs[0], specs[1], tf.TensorSpec)
        )

        def replica_step(replica: int) -> Tensor:
            variables = self._variables[replica]
            result = first(variables, stacks[replica], scalars[replica])
            rounds: list[list[Tensor]] = []
            for part in rest:
                rounds = [*rounds, list(map(sum_between_programs, result))]  # singly, or all would be copied into one
                result = part(variables, rounds, scalars[replica])
            return result

        replicas = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group % len(stacks)
        )
        return self._strategy.experimental_local_results(self._strategy.run(replica_step, (replicas,)))[0]

    def pack(self, steps: Sequence[tuple[Stacks, np.ndarray]]) -> Callable[[], list[Any]]:
        """Each copy to a GPU waits for all the steps that are queued, so there are few, and they wait together."""

        def on_host(arrays: Sequence[np.ndarray]) -> Tensor:
            stacked = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
            with tf.device("CPU:0"):
                return tensor_sharing(stacked.view(np.float32) if stacked.dtype == np.int32 else stacked)

        def send_one(device: str, stacked: Tensor) -> list[Tensor]:
            with tf.device(device):
                return tf.unstack(tf.identity(stacked))

        by_leaf = list(zip(*(tree.flatten(stacks) for stacks, _ in steps), strict=True))
        scalars = on_host([each for _, each in steps])
        packed = [
            [*(on_host([array[replica] for array in arrays]) for arrays in by_leaf), scalars]
            for replica in range(len(self._devices))
        ]
        example, is_int32 = steps[0][0], [arrays[0].dtype == np.int32 for arrays in by_leaf]

        def restored(*leaves: Tensor) -> tuple[Stacks, Tensor]:
            marked = [_Int32(leaf) if mark else leaf for leaf, mark in zip(leaves[:-1], is_int32, strict=True)]
            return tree.pack_sequence_as(example, marked), leaves[-1]

        def send() -> list[Any]:
            copies = [
                self._threads.map(functools.partial(send_one, device), tensors)
                for device, tensors in zip(self._devices, packed, strict=True)
            ]
            by_step = zip(*(map(restored, *leaves) for leaves in copies), strict=True)
            return [tuple(map(list, zip(*by_device, strict=True))) for by_device in by_step]

        return send

    def _entry(self, staged: Any) -> tuple[Any, Sequence[Any]]:
        """The function to call, and its arguments. One replica skips the outer one, which costs the host time."""
        return (self._step, staged) if self._strategy else (self.whole_step, (staged[0][0], staged[1][0]))

    def prepare(self, staged: Any) -> None:
        function, arguments = self._entry(staged)
        with self._placed():
            function.get_concrete_function(*arguments)

    def step(self, staged: Any) -> Tensor:
        (function, arguments), shape = self._entry(staged), shapes_of(staged[0][0])
        with self._placed(), nullcontext() if shape in self._compiled_shapes else self._compiling(staged):
            self._last_metrics, self._fetching = function(*arguments), None
        self._compiled_shapes.add(shape)
        return self._last_metrics

    def _placed(self) -> AbstractContextManager[None]:
        return nullcontext() if self._strategy else tf.device(self._devices[0])

    def _compiling(self, staged: Any) -> AbstractContextManager[None]:
        options = self._program.compiler_options(shapes_of(staged[0][0])) if self._takes_options else {}
        return compiling_with(options | (OVERLAPPING | ONLY_NCCL if self._overlaps else {}))

    def is_busy(self) -> bool:
        """TensorFlow cannot say without waiting, so another thread waits."""
        if self._last_metrics is None:
            return False
        if self._fetching is None:
            self._fetching = self._threads.submit(self._last_metrics.numpy)
            wait([self._fetching], _FETCH_SECONDS)
        return not self._fetching.done()

    def group(self, name: str, replica: int = 0) -> Group:
        with tf.device(self._devices[replica]):
            return {key: variable.read_value() for key, variable in self._variables[replica][name].items()}

    def assign(self, state: State) -> None:
        for device, variables in zip(self._devices, self._variables, strict=True):
            with tf.device(device):
                for group, values in state.items():
                    for name, value in values.items():
                        variables[group][name].assign(value, read_value=False)

    def read_state(self) -> dict[str, dict[str, np.ndarray]]:
        stored = (name for name in self._variables[0] if name not in UNSTORED)
        return {name: {key: np.array(value) for key, value in self.group(name).items()} for name in stored}

    def read_shards(self) -> dict[str, np.ndarray]:
        groups = [self.group(SHARDED, replica) for replica in range(len(self._devices))]
        return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}

    def compilations(self) -> int:
        return (self._step if self._strategy else self.whole_step).experimental_get_tracing_count()

    def inspect(self, staged: Any) -> Inspection:
        if self._xla and not self._strategy:
            result = self.step(staged)
            with self._placed():
                return inspect_xla_program(*self._entry(staged), result)
        with self._compiling(staged):
            return inspect_function(self._step, staged)

    def optimized_hlo(self, staged: Any) -> str:
        if not self._xla:
            return ""
        stacks, scalars = staged[0][0], staged[1][0]
        with tf.device(self._devices[0]), self._compiling(staged):
            alone = [(self.whole_step, (stacks, scalars))]
            calls = self._calls(stacks, scalars, tf.zeros) if self._strategy else alone
            return "\n".join(part.experimental_get_compiler_ir(*given)("optimized_hlo") for part, given in calls)


def _variables_on(state: State, device: str, replica: int) -> State:
    def variable(value: np.ndarray) -> tf.Variable:
        with tf.device("CPU:0"):  # a GPU's variable is a copy anyway
            initial = tensor_sharing(np.asarray(value)) if "GPU" in device else value
        with tf.device(device):
            return tf.Variable(initial, trainable=False)

    own = {SHARDED: {name: x[replica : replica + 1] for name, x in state[SHARDED].items()}} if SHARDED in state else {}
    return tf.nest.map_structure(variable, state | own)


def _read(variables: State) -> State:
    return tf.nest.map_structure(tf.convert_to_tensor, variables)
