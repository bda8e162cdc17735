"""Divides the optimizer's moments among the replicas, as the first stage of ZeRO does (Rajbhandari et al., 2020).

Each replica holds an equal stretch of every moment, and works out that stretch of the weights' steps. A second sum
over the replicas, in which all others give zeros, then hands each the whole steps.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import SHARDED, Group, Layout, State, Tensor
from tfmp.engines.runtime import Runtime
from tfmp.kernels.interface import Kernels
from tfmp.training.optimizers import MOMENTS
from tfmp.training.program import TrainingProgram
from tfmp.training.task import Task

_INDEX = "index"  # the replica's, in `SHARDED`; the other keys are a moment and a weight
_STEP = "step of "


class ShardedProgram(TrainingProgram):
    def __init__(self, task: Task, runtime: Runtime, kernels: Kernels) -> None:
        super().__init__(task, runtime, kernels)
        self._count, first = runtime.all_replicas, runtime.replicas * (runtime.peers.index if runtime.peers else 0)
        self._own = slice(first, first + runtime.replicas)
        self._sizes = {name: math.prod(shape) for name, shape in task.gradient_shapes.items()}

    def initial_state(self, stored: dict[str, Arrays] | None = None) -> State:
        state = super().initial_state(stored)
        shards = {_INDEX: np.arange(self._count, dtype=np.float32)[self._own]}
        for moment in MOMENTS:
            for name, whole in state.pop(moment, {}).items():
                padded = np.pad(np.ravel(whole), (0, -whole.size % self._count))
                shards[f"{moment} {name}"] = padded.reshape(self._count, -1)[self._own].copy()
        return state | {SHARDED: shards}

    def whole_moments(self, by_worker: Sequence[Arrays]) -> State:
        """From each worker's `SHARDED`, as a checkpoint holds them."""
        state: State = {}
        for key in by_worker[0].keys() - {_INDEX}:
            moment, name = key.split(" ", 1)
            whole = np.concatenate([shards[key] for shards in by_worker]).ravel()[: self._sizes[name]]
            state.setdefault(moment, {})[name] = whole.reshape(self.task.gradient_shapes[name])
        return state

    def exchanged(self) -> Layout:
        return {_STEP + name: ((size + -size % self._count,), "float32") for name, size in self._sizes.items()}

    def share(self, state: State, sums: Group, scalars: Tensor) -> Group:
        gradients, norm, _ = self.unscaled(state, sums)
        is_own = ops.equal(ops.arange(self._count, dtype="float32"), state[SHARDED][_INDEX])[:, None]
        _, steps = self._own_moments_and_steps(state, gradients, norm, scalars)
        return {_STEP + name: ops.where(is_own, step, 0.0) for name, step in steps.items()}

    def changes(self, state: State, sums: Group, gradients: Group, norm: Tensor, scalars: Tensor) -> State:
        moments, _ = self._own_moments_and_steps(state, gradients, norm, scalars)
        shards = {f"{moment} {name}": x for moment, group in moments.items() for name, x in group.items()}
        shapes = self.task.gradient_shapes
        steps = {name: ops.reshape(sums[_STEP + name][:size], shapes[name]) for name, size in self._sizes.items()}
        return self.task.take_steps(state, steps, scalars) | {SHARDED: shards}

    def _own_moments_and_steps(
        self, state: State, gradients: Group, norm: Tensor, scalars: Tensor
    ) -> tuple[State, Group]:
        moments: State = {}
        for key in sorted(state[SHARDED].keys() - {_INDEX}):
            moment, name = key.split(" ", 1)
            moments.setdefault(moment, {})[name] = state[SHARDED][key]

        def own(gradient: Tensor) -> Tensor:
            flat = ops.reshape(gradient, (-1,))
            stretches = ops.reshape(ops.pad(flat, [(0, -flat.shape[0] % self._count)]), (self._count, -1))
            return ops.take(stretches, ops.cast(state[SHARDED][_INDEX], "int32"), axis=0)

        return self.task.moments_and_steps(state | moments, {n: own(g) for n, g in gradients.items()}, norm, scalars)
