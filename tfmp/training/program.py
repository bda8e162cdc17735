"""A task's training step, as two pure functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import FROZEN, LOSS, WORKING_COPIES, CompilerOptions, Group, Layout, Shape, State, Tensor
from tfmp.engines.runtime import Runtime
from tfmp.kernels.bridges import bridge
from tfmp.kernels.fp8 import AmaxHistory
from tfmp.kernels.fp8.history import initial_history, next_history
from tfmp.kernels.interface import Kernels
from tfmp.training.precision import choose_scaler, with_values_of, working_copies
from tfmp.training.task import NORMALIZER, Task

_AMAX = "fp8.ranges"


class StepMetrics(NamedTuple):
    loss: Tensor
    grad_norm: Tensor  # before clipping
    loss_scale: Tensor
    is_finite: Tensor


class TrainingProgram:
    """Adds the precision to a task: the loss scale, 16-bit copies, fp8's amax history, and skipping an overflow."""

    def __init__(self, task: Task, runtime: Runtime, kernels: Kernels) -> None:
        self.task, self.kernels = task, kernels
        self.scaler = choose_scaler(runtime.precision, task.config.optimizer.loss_scale)
        # fp16's range is safe only under a loss scale: a sum that overflows skips the step, and lowers the scale.
        self.sum_dtype = "float32"
        if task.config.train.reduce_in_16_bits and (runtime.precision == "fp16" or runtime.can_sum_bfloat16):
            self.sum_dtype = "float16" if runtime.precision == "fp16" else "bfloat16"

    def compiler_options(self, shapes: Sequence[Shape]) -> CompilerOptions:
        return self.task.compiler_options(shapes, self.kernels)

    def initial_state(self, stored: dict[str, Arrays] | None = None) -> State:
        task, state, kept = self.task, self.task.initial_state(stored), (stored or {}).get("scalars", {})
        scale = {name: np.asarray(kept.get(name, x), np.float32) for name, x in self.scaler.initial_state.items()}
        state["scalars"] = state.get("scalars", {}) | scale
        if task.fp8_layers:
            state["fp8"] = initial_history(len(task.fp8_layers), (stored or {}).get("fp8"))
        if task.policy.compute_dtype != "float32":

            def in_16_bits(group: Arrays) -> Arrays:
                return working_copies({n: group[n] for n in task.copied if n in group}, task.policy.compute_dtype)

            if FROZEN in state:
                state[FROZEN] = state[FROZEN] | in_16_bits(state[FROZEN])
            if not task.fp8_layers and (copies := in_16_bits(state["weights"])):
                state[WORKING_COPIES] = copies
        return state

    def differentiated(self, state: State) -> Group:
        amax = {_AMAX: state["fp8"]["ranges"]} if self.task.fp8_layers else {}
        return amax | {name: state["weights"][name] for name in self.task.gradient_shapes}

    def summed(self) -> Layout:
        task = self.task
        amax = {_AMAX: initial_history(len(task.fp8_layers))["ranges"].shape} if task.fp8_layers else {}
        exact = {name: (shape, "float32") for name, shape in ({LOSS: ()} | task.tally_shapes | amax).items()}
        return exact | {name: (shape, self.sum_dtype) for name, shape in task.gradient_shapes.items()}

    def loss(self, weights: Group, state: State, micro_batch: Any, scalars: Tensor) -> tuple[Tensor, Group]:
        task, kernels = self.task, self.kernels
        if task.fp8_layers:
            kernels = kernels.in_fp8(AmaxHistory(weights[_AMAX], task.fp8_layers, task.fp8_neighbours))
        weights = with_values_of(state.get(WORKING_COPIES, {}), state["weights"] | weights)
        state = state | {"weights": state.get(FROZEN, {}) | weights}
        return task.loss(state, micro_batch, scalars, self.scaler.scale(state["scalars"]), kernels)

    def update(self, state: State, sums: Group, scalars: Tensor) -> tuple[State, Tensor]:
        """Unless the loss and the gradients are finite, only the loss scale and the amax history change."""
        task, loss, scale = self.task, sums[LOSS], self.scaler.scale(state["scalars"])
        new = {name: dict(group) for name, group in state.items()}
        if task.fp8_layers:
            new["fp8"] = next_history(state["fp8"], sums[_AMAX])
            loss = ops.where(state["fp8"]["measured"] > 0, loss, np.nan)  # the first step only measures
        gradients, norm, unscale = self.unscaled(state, sums)
        is_finite = ops.logical_and(ops.isfinite(norm), ops.isfinite(loss))
        for group, values in self.changes(state, sums, gradients, norm, scalars).items():
            new[group] |= {name: ops.where(is_finite, value, state[group][name]) for name, value in values.items()}
        new["scalars"] |= self.scaler.adjust(state["scalars"], is_finite, gradients)
        for name, copy in state.get(WORKING_COPIES, {}).items():
            if name in gradients:
                new[WORKING_COPIES][name] = ops.cast(new["weights"][name], copy.dtype)
        return new, ops.stack(list(StepMetrics(loss * unscale, norm, scale, ops.cast(is_finite, "float32"))))

    def unscaled(self, state: State, sums: Group) -> tuple[Group, Tensor, Tensor]:
        """The gradients, their norm, and what the sums were multiplied by."""
        scale = self.scaler.scale(state["scalars"])
        unscale = ops.divide_no_nan(1 / scale, sums[NORMALIZER]) if NORMALIZER in sums else 1 / scale
        gradients = {name: sums[name] * unscale for name in self.task.gradient_shapes}
        return gradients, _global_norm([gradients[name] for name in sorted(gradients)]), unscale

    def changes(self, state: State, sums: Group, gradients: Group, norm: Tensor, scalars: Tensor) -> State:
        return self.task.update(state, gradients, norm, {name: sums[name] for name in self.task.tally_shapes}, scalars)


def _global_norm(gradients: list[Tensor]) -> Tensor:
    """The vectors and the matrices' row sums are summed as one, since a kernel for each costs more than its work."""
    squares = [ops.reshape(g * g if len(g.shape) < 2 else ops.sum(g * g, axis=-1), (-1,)) for g in gradients]
    (joined,) = bridge.optimization_barrier(ops.concatenate(squares))
    return ops.sqrt(ops.sum(joined))
