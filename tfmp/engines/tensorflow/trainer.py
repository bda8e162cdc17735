"""A training step in TensorFlow, under a distribution strategy when there are several replicas.

The host must run ahead of the device, so a step takes nothing that TensorFlow keeps on the host, as it does int32.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from tfmp.engines.base import WORKING_COPIES, Group, Program, State, Tensor, Trainer, batch_tokens_of
from tfmp.engines.buckets import Buckets
from tfmp.engines.facts import Inspection
from tfmp.engines.tensorflow.inspection import inspect_function
from tfmp.engines.tensorflow.summing import BFLOAT16_SUM, ReplicaSum, unscaled
from tfmp.engines.tensorflow.xla_options import as_flags, compiling_with
from tfmp.logs import log

_FETCH_SECONDS = 0.001  # fetching the metrics of a step that has ended takes less


class TensorFlowTrainer(Trainer):
    """One replica runs as one XLA program. Several run two, with the all-reduce between them."""

    def __init__(self, devices: Sequence[str], strategy: Any, xla: bool, program: Program, state: State) -> None:
        """`devices` are this machine's. `strategy` is None for a single replica."""
        self._devices = list(devices)
        self._xla = xla
        self._program = program
        self._strategy = strategy
        self._takes_options = xla and "GPU" in devices[0]
        self._buckets = Buckets(program, state)
        with self._strategy.scope() if self._strategy else tf.device(devices[0]):
            self._variables = tf.nest.map_structure(lambda value: tf.Variable(value, trainable=False), state)
        self.whole_step, self._compiled_gradients, self._compiled_update = (
            self._compile(function, self._variables)
            for function in (self._whole_step, self._gradients_in_buckets, self._update_from_buckets)
        )
        self._sum_over_replicas = ReplicaSum(xla)
        self._step = tf.function(self._distributed_step, autograph=False)
        self._all_reduce = tf.function(self._distributed_all_reduce, autograph=False)
        self._compiled_shapes: set[Any] = set()
        self._threads = ThreadPoolExecutor(2 * len(devices) + 1, "tfmp-copy")
        self._last_metrics: Tensor | None = None
        self._fetching: Future[Any] | None = None

    def _compile(self, function: Callable[..., Any], variables: State) -> Any:
        return tf.function(functools.partial(function, variables), jit_compile=self._xla, autograph=False)

    def _gradients(self, state: State, row_bits: Tensor, scalars: Tensor) -> tuple[Tensor, Group]:
        micro_batches, weights = tf.bitcast(row_bits, tf.int32), self._program.differentiated(state)

        def differentiate(weights: Group, rows: Tensor) -> tuple[Tensor, Group]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                loss = self._program.loss(weights, state, rows, scalars)
            # Dense, because an embedding's sparse gradient grows with every replica that is added to it.
            return loss, tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(loss, weights))

        def accumulate(index: Tensor, total: Any) -> tuple[Tensor, Any]:
            # A gather's gradient is placed with its table by name, and all replicas' loops name an outer tensor alike.
            own = tf.nest.map_structure(tf.identity, weights)
            return index + 1, tf.nest.map_structure(tf.add, total, differentiate(own, micro_batches[index]))

        count = micro_batches.shape[0]
        if count == 1:
            return differentiate(weights, micro_batches[0])
        nothing = (tf.zeros(()), tf.nest.map_structure(tf.zeros_like, weights))
        # With one condition XLA knows the number of rounds. With two, the host would wait to be told after each.
        return tf.while_loop(
            lambda *_: True, accumulate, (0, nothing), parallel_iterations=1, maximum_iterations=count
        )[1]

    def _update(self, variables: State, loss: Tensor, gradients: Group, scalars: Tensor) -> Tensor:
        """Assigns here, since assigning outside XLA would hold the state twice."""
        state, metrics = self._program.update(_read(variables), gradients, loss, scalars)
        tf.nest.map_structure(lambda old, new: old.assign(new, read_value=False), variables, state)
        return metrics

    def _whole_step(self, variables: State, row_bits: Tensor, scalars: Tensor) -> Tensor:
        return self._update(variables, *self._gradients(_read(variables), row_bits, scalars), scalars)

    def _gradients_in_buckets(self, variables: State, row_bits: Tensor, scalars: Tensor) -> list[Tensor]:
        return self._buckets.join(*self._gradients(_read(variables), row_bits, scalars))

    def _update_from_buckets(self, variables: State, sums: Any, scalars: Tensor) -> Tensor:
        return self._update(variables, *self._buckets.split(unscaled(*sums)), scalars)

    def _replica_step(self, row_bits: Tensor, scalars: Tensor) -> Tensor:
        return self._compiled_update(self._sum_over_replicas(self._compiled_gradients(row_bits, scalars)), scalars)

    def _distributed_step(self, rows: list[Tensor], scalars: list[Tensor]) -> Tensor:
        if self._strategy is None:
            with tf.device(self._devices[0]):
                return self.whole_step(rows[0], scalars[0])
        inputs = self._strategy.experimental_distribute_values_from_function(
            lambda context: (
                rows[context.replica_id_in_sync_group % len(rows)],
                scalars[context.replica_id_in_sync_group % len(rows)],
            )
        )
        return self._strategy.experimental_local_results(self._strategy.run(self._replica_step, inputs))[0]

    def _distributed_all_reduce(self) -> Tensor:
        assert self._strategy is not None

        def replica() -> Tensor:
            buckets = self._buckets.join(tf.zeros(()), self._program.differentiated(_read(self._variables)))
            return tf.add_n([tf.cast(summed[0], tf.float32) for summed in self._sum_over_replicas(buckets)[0]])

        return self._strategy.experimental_local_results(self._strategy.run(replica))[0]

    def stage(self, batches: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Any]:
        """Each copy to a GPU waits for all the steps that are queued, so there are few, and they wait together."""

        def send(device: str, stacked: np.ndarray) -> list[Tensor]:
            with tf.device(device):
                return tf.unstack(tf.identity(stacked))

        rows, scalars = (np.stack(parts) for parts in zip(*batches, strict=True))
        row_bits = rows.view(np.float32).swapaxes(0, 1)
        sent = [self._threads.map(send, self._devices, parts) for parts in (row_bits, [scalars] * len(row_bits))]
        by_step = (map(list, zip(*by_device, strict=True)) for by_device in sent)
        return list(zip(*by_step, strict=True))

    def _entry(self, staged: Any) -> tuple[Any, Sequence[Any]]:
        """The function to call, and its arguments. One replica skips the outer one, which costs the host time."""
        return (self._step, staged) if self._strategy else (self.whole_step, (staged[0][0], staged[1][0]))

    def prepare(self, staged: Any) -> None:
        function, arguments = self._entry(staged)
        with self._placed():
            function.get_concrete_function(*arguments)

    def step(self, staged: Any) -> Tensor:
        (function, arguments), shape = self._entry(staged), tuple(staged[0][0].shape)
        with self._placed(), nullcontext() if shape in self._compiled_shapes else self._compiling(staged):
            self._last_metrics, self._fetching = function(*arguments), None
        self._compiled_shapes.add(shape)
        return self._last_metrics

    def _placed(self) -> AbstractContextManager[None]:
        return nullcontext() if self._strategy else tf.device(self._devices[0])

    @contextmanager
    def _compiling(self, staged: Any) -> Iterator[None]:
        options = self._program.compiler_options(batch_tokens_of(staged[0][0])) if self._takes_options else {}
        with compiling_with(options) as are_in_force:
            if not are_in_force:
                log.warning(
                    "This TensorFlow cannot take compiler options for one program, so the step may be slower. "
                    f"Upgrade to TensorFlow 2.22, or set XLA_FLAGS='{as_flags(options)}'."
                )
            yield

    def is_busy(self) -> bool:
        """TensorFlow cannot say without waiting, so another thread waits."""
        if self._last_metrics is None:
            return False
        if self._fetching is None:
            self._fetching = self._threads.submit(self._last_metrics.numpy)
            wait([self._fetching], _FETCH_SECONDS)
        return not self._fetching.done()

    def _on_replica(self, variables: Any, replica: int) -> Any:
        return tf.nest.map_structure(lambda v: v.values[replica], variables) if self._strategy else variables

    def group(self, name: str, replica: int = 0) -> Group:
        with tf.device(self._devices[replica]):
            return {key: part.read_value() for key, part in self._on_replica(self._variables[name], replica).items()}

    def read_state(self) -> dict[str, dict[str, np.ndarray]]:
        stored = (name for name in self._variables if name != WORKING_COPIES)
        return {name: {key: np.array(value) for key, value in self.group(name).items()} for name in stored}

    def compilations(self) -> int:
        return (self._step if self._strategy else self.whole_step).experimental_get_tracing_count()

    def inspect(self, staged: Any) -> Inspection:
        with self._compiling(staged):
            return inspect_function(self._step, staged)

    def optimized_hlo(self, staged: Any) -> str:
        if not self._xla:
            return ""
        row_bits, scalars = staged[0][0], staged[1][0]
        with tf.device(self._devices[0]), self._compiling(staged):
            calls = (
                self._first_replica_calls(row_bits, scalars)
                if self._strategy
                else [(self.whole_step, row_bits, scalars)]
            )
            compilers = (function.experimental_get_compiler_ir(*arguments) for function, *arguments in calls)
            return "\n".join(compiler("optimized_hlo") for compiler in compilers)

    def _first_replica_calls(self, row_bits: Tensor, scalars: Tensor) -> list[tuple[Any, ...]]:
        """Its programs and their arguments. TensorFlow gives no HLO for a function over mirrored variables."""
        variables = self._on_replica(self._variables, 0)
        gradients, update = (
            self._compile(function, variables) for function in (self._gradients_in_buckets, self._update_from_buckets)
        )
        buckets = self._buckets.join(tf.zeros(()), self._program.differentiated(_read(variables)))
        calls, sums = self._sum_over_replicas.calls_for(buckets)
        return [(gradients, row_bits, scalars), *calls, (update, sums, scalars)]

    def all_reduce_gradients(self) -> Tensor:
        return self._all_reduce()

    def describe_sum(self, dtype: str) -> str:
        return BFLOAT16_SUM if dtype == "bfloat16" else super().describe_sum(dtype)


def _read(variables: State) -> State:
    return tf.nest.map_structure(tf.convert_to_tensor, variables)
