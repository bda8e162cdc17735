"""A training step in JAX: the batch sharded over replicas, the state copied on each."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfmp.engines.base import (
    LOSS,
    SHARDED,
    UNSTORED,
    CompilerOptions,
    Exchanging,
    Group,
    Layout,
    Program,
    Stacks,
    State,
    Tensor,
    Trainer,
)
from tfmp.engines.facts import Inspection
from tfmp.engines.jax.inspection import inspect_function
from tfmp.engines.summing import OVERLAPPING, Buckets, added, over_micro_batches, overlapped_sums, shapes_of

_QUEUED_BYTES = 2**29  # of the batches of queued steps, on each device
_AXIS = "replicas"
_EVERYWHERE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)


class JaxTrainer(Trainer):
    def __init__(
        self,
        devices: Sequence[Any],
        program: Program,
        state: State,
        for_devices: Callable[[CompilerOptions], CompilerOptions | None],
    ) -> None:
        """`devices` are those of all machines, and `for_devices` fits the program's compiler options to them."""
        self._program = program
        self._mesh = Mesh(np.array(devices), (_AXIS,))
        self._specs = {name: _SPLIT if name == SHARDED else _EVERYWHERE for name in state}
        self._state = {name: self._place(group, self._specs[name]) for name, group in state.items()}
        self._queued: deque[Tensor] = deque()  # each step's metrics
        self._traces = 0
        self._for_devices = for_devices
        self._steps: dict[Any, Any] = {}
        self._overlaps = len(devices) > 1 and devices[0].platform != "cpu"

    def step_function(self, staged: Any) -> Any:
        """Takes the state and `staged`. Each size of micro-batch has its own, for its compiler options."""
        shapes = shapes_of(staged[0])
        if shapes not in self._steps:
            options = self._program.compiler_options(shapes) | (OVERLAPPING if self._overlaps else {})
            given, results = (self._specs, _SPLIT, _EVERYWHERE), (self._specs, _EVERYWHERE)
            # Unchecked, because the check makes autodiff sum across replicas after every micro-batch.
            step = jax.shard_map(
                self._replica_step, mesh=self._mesh, in_specs=given, out_specs=results, check_vma=False
            )
            self._steps[shapes] = jax.jit(step, donate_argnums=0, compiler_options=self._for_devices(options))
        return self._steps[shapes]

    def _replica_step(self, state: State, stacks: Stacks, scalars: Tensor) -> tuple[State, Tensor]:
        self._traces += 1
        weights, layout = self._program.differentiated(state), self._program.summed()

        def part_of(micro_batch: Any) -> Group:
            differentiate = jax.value_and_grad(self._program.loss, has_aux=True)
            (loss, tallies), gradients = differentiate(weights, state, micro_batch, scalars)
            return {LOSS: loss} | tallies | gradients

        def loop(total: Group, stack: Any, count: int) -> Group:
            first = jax.tree.map(lambda x: x[:count], stack)
            return jax.lax.scan(lambda total, micro_batch: (added(total, part_of(micro_batch)), None), total, first)[0]

        sums = over_micro_batches(jax.tree.map(lambda x: x[0], stacks), layout, part_of, loop, self._overlaps)
        waited: list[Tensor] = []
        if self._mesh.size > 1:
            sums, waited = self._summed(sums, layout)
        if SHARDED in state:
            program = cast(Exchanging, self._program)
            more, longer = self._summed(program.share(state, sums, scalars), program.exchanged())
            sums, waited = sums | more, list(map(jnp.add, waited, longer))
        state, metrics = self._program.update(state, sums, scalars)
        return state, jnp.concatenate([metrics, *waited])

    def _summed(self, terms: Group, layout: Layout) -> tuple[Group, list[Tensor]]:
        """Over the replicas; and the seconds that it waited, where that is measured."""
        buckets, all_reduce = Buckets(layout), functools.partial(jax.lax.psum, axis_name=_AXIS)
        joined = buckets.join(terms)
        joined, *waited = overlapped_sums(joined, all_reduce) if self._overlaps else [all_reduce(joined)]
        return buckets.split(joined), waited

    def _place(self, arrays: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self._mesh, spec)
        if sharding.is_fully_addressable:
            return jax.device_put(arrays, sharding)
        # device_put wants every machine's rows, and compares them over the network.
        return jax.tree.map(lambda local: jax.make_array_from_process_local_data(sharding, local), arrays)

    def pack(self, steps: Sequence[tuple[Stacks, np.ndarray]]) -> Callable[[], list[Any]]:
        return lambda: [(self._place(stacks, _SPLIT), self._place(scalars, _EVERYWHERE)) for stacks, scalars in steps]

    def prepare(self, staged: Any) -> None:
        self._compiled(staged)

    def _compiled(self, staged: Any) -> Any:
        return self.step_function(staged).lower(self._state, *staged).compile()

    def step(self, staged: Any) -> Tensor:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(staged)) // self._mesh.size
        while self._queued and (self._queued[0].is_ready() or len(self._queued) > max(2, _QUEUED_BYTES // size)):
            self._queued.popleft().block_until_ready()
        self._state, metrics = self.step_function(staged)(self._state, *staged)
        self._queued.append(metrics)
        return metrics

    def is_busy(self) -> bool:
        return bool(self._queued) and not self._queued[-1].is_ready()

    def group(self, name: str, replica: int = 0) -> Group:
        return {key: value.addressable_data(replica) for key, value in self._state[name].items()}

    def assign(self, state: State) -> None:
        for name, group in self._place(state, _EVERYWHERE).items():
            self._state[name] |= group

    def read_state(self) -> dict[str, dict[str, np.ndarray]]:
        state = jax.device_get({name: group for name, group in self._state.items() if name not in UNSTORED})
        # On a CPU these are views of buffers that the next step overwrites.
        return jax.tree.map(np.array, state) if self._mesh.devices[0].platform == "cpu" else state

    def read_shards(self) -> dict[str, np.ndarray]:
        def rows(array: Any) -> np.ndarray:
            return np.concatenate(
                [each.data for each in sorted(array.addressable_shards, key=lambda x: x.index[0].start)]
            )

        return {name: rows(array) for name, array in self._state[SHARDED].items()}

    def compilations(self) -> int:
        return self._traces

    def inspect(self, staged: Any) -> Inspection:
        return inspect_function(self.step_function(staged), (self._state, *staged))

    def optimized_hlo(self, staged: Any) -> str:
        return self._compiled(staged).as_text()
