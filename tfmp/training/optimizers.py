"""One update, as a pure function: unscale, test, clip, and AdamW or Muon.

Keras's optimizers are not used because under MirroredStrategy they clip before the sum and look for
overflow on one replica only. Keras's AdamW and Muon are the oracles in the tests.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.config import OptimizerConfig
from tfmp.engines.base import Group, State, Tensor
from tfmp.kernels.bridges import bridge
from tfmp.layers.weights import WeightSpec
from tfmp.training.step.loss_scale import StaticScale
from tfmp.training.step.muon import next_momenta_and_steps

_MUON_MOMENTUM = "muon_momentum"


class StepMetrics(NamedTuple):
    loss: Tensor
    grad_norm: Tensor  # before clipping
    loss_scale: Tensor
    is_finite: Tensor


def complete_state(
    stored: dict[str, Arrays],
    specs: Mapping[str, WeightSpec],
    optimizer: OptimizerConfig,
    scaler: StaticScale,
    frozen: Collection[str] = (),
) -> State:
    """Keeps what `stored` has of the state that these settings need, and starts the rest afresh."""
    weights = stored["weights"]
    state = {"weights": weights}
    trained = [name for name in weights if name not in frozen]
    by_muon = [name for name in trained if optimizer.name == "muon" and specs[name].is_dense_matrix]
    by_adam = [name for name in trained if name not in by_muon]
    for moment, names in {"adam_mean": by_adam, "adam_square": by_adam, _MUON_MOMENTUM: by_muon}.items():
        kept = stored.get(moment, {})
        if names:
            state[moment] = {
                name: kept[name] if name in kept else np.zeros(weights[name].shape, np.float32) for name in names
            }
    if optimizer.ema_decay:
        state["ema"] = stored.get("ema") or {name: w.copy() for name, w in weights.items()}
    scalars = stored.get("scalars", {})
    state["scalars"] = {
        name: np.asarray(scalars.get(name, initial), np.float32)
        for name, initial in ({"updates": 0.0} | scaler.initial_state).items()
    }
    return state


def update(
    state: State,
    gradients: Group,
    loss: Tensor,
    rate: Tensor,
    specs: Mapping[str, WeightSpec],
    optimizer: OptimizerConfig,
    scaler: StaticScale,
    matmul_dtype: str = "float32",
) -> tuple[State, StepMetrics]:
    """`gradients` and `loss` are scaled, and summed over replicas. If not finite, only the scale changes.

    A weight that has no gradient is frozen, and stays as it is.
    """
    scalars = state["scalars"]
    scale = scaler.scale(scalars)
    unscale = 1 / scale
    gradients = {name: gradient * unscale for name, gradient in gradients.items()}
    norm = _global_norm([gradients[name] for name in sorted(gradients)])  # one order, however the state was made
    is_finite = ops.logical_and(ops.isfinite(norm), ops.isfinite(loss))
    shrink = optimizer.clip_norm / ops.maximum(norm, optimizer.clip_norm) if optimizer.clip_norm else 1.0

    updates = scalars["updates"] + 1
    step_size = rate * ops.sqrt(_one_less_power(optimizer.beta2, updates)) / _one_less_power(optimizer.beta1, updates)
    # Early on the average follows closely, so that it does not remember the random start.
    ema_rate = 1 - ops.minimum(optimizer.ema_decay, (1 + updates) / (10 + updates))
    clipped = {name: gradient * shrink for name, gradient in gradients.items()}
    momenta, muon_steps = next_momenta_and_steps(state.get(_MUON_MOMENTUM, {}), clipped, matmul_dtype)
    new: State = {group: {} for group in state}
    for name, weight in state["weights"].items():
        if name not in gradients:
            for group in {"weights", "ema"} & state.keys():
                new[group][name] = state[group][name]
            continue
        if name in momenta:
            step, values = muon_steps[name] * (rate * optimizer.muon_rate_factor), {_MUON_MOMENTUM: momenta[name]}
        else:
            gradient, mean, square = clipped[name], state["adam_mean"][name], state["adam_square"][name]
            mean = mean + (gradient - mean) * (1 - optimizer.beta1)
            square = square + (gradient * gradient - square) * (1 - optimizer.beta2)
            step = mean * step_size / (ops.sqrt(square) + optimizer.epsilon)
            values = {"adam_mean": mean, "adam_square": square}
        if optimizer.weight_decay and specs[name].is_decayed:
            weight = weight - weight * (optimizer.weight_decay * rate)
        values["weights"] = weight = weight - step
        if "ema" in state:
            values["ema"] = state["ema"][name] + (weight - state["ema"][name]) * ema_rate
        for group, value in values.items():
            new[group][name] = ops.where(is_finite, value, state[group][name])
    new["scalars"] = scaler.adjust(scalars, is_finite, gradients)
    new["scalars"]["updates"] = ops.where(is_finite, updates, scalars["updates"])
    return new, StepMetrics(loss * unscale, norm, scale, ops.cast(is_finite, "float32"))


def _global_norm(gradients: list[Tensor]) -> Tensor:
    """The vectors and the matrices' row sums are summed as one, since a kernel for each costs more than its work."""
    squares = [g * g if len(g.shape) == 1 else ops.reshape(ops.sum(g * g, axis=-1), (-1,)) for g in gradients]
    (joined,) = bridge.optimization_barrier(ops.concatenate(squares))
    return ops.sqrt(ops.sum(joined))


def _one_less_power(base: float, exponent: Tensor) -> Tensor:
    return 1 - ops.power(ops.convert_to_tensor(base, "float32"), exponent)
