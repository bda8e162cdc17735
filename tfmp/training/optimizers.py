"""AdamW and Muon, as pure functions of weights that describe themselves. Keras's own are the oracles in the tests."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.config import OptimizerConfig
from tfmp.engines.base import Group, State, Tensor
from tfmp.kernels.bridges import bridge
from tfmp.layers.weights import WeightSpec

_MUON_MOMENTUM = "muon_momentum"
MOMENTS = ("adam_mean", "adam_square", _MUON_MOMENTUM)
MOMENTUM = 0.95
_ROUNDS = 5
# Jordan's quintic, which raises small singular values fastest and leaves them between about 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7
_ADAM_STEP_SIZE = 0.2  # the root mean square of AdamW's steps, which these are scaled to match (Liu et al., 2025)


class Optimizer:
    def __init__(self, settings: OptimizerConfig, specs: Mapping[str, WeightSpec], matmul_dtype: str) -> None:
        self._settings, self._specs, self._matmul_dtype = settings, specs, matmul_dtype

    def uses_muon(self, name: str) -> bool:
        return self._settings.name == "muon" and self._specs[name].is_dense_matrix

    def initial_state(self, weights: Arrays, stored: dict[str, Arrays]) -> State:
        """Keeps what `stored` has of the state that these settings need, and starts the rest afresh."""
        state = {"weights": weights}
        by_muon = list(filter(self.uses_muon, weights))
        by_adam = [name for name in weights if name not in by_muon]
        for moment, names in zip(MOMENTS, (by_adam, by_adam, by_muon), strict=True):
            kept = stored.get(moment, {})
            if names:
                state[moment] = {
                    name: kept[name] if name in kept else np.zeros(weights[name].shape, np.float32) for name in names
                }
        if self._settings.ema_decay:
            kept = stored.get("ema", {})
            state["ema"] = {name: kept[name] if name in kept else w.copy() for name, w in weights.items()}
        return state | {"scalars": {"updates": np.asarray(stored.get("scalars", {}).get("updates", 0), np.float32)}}

    def moments_and_steps(self, state: State, gradients: Group, norm: Tensor, rate: Tensor) -> tuple[State, Group]:
        """A value at a time, so it can be given any part of each. Muon's steps are yet to be orthogonalised."""
        settings, updates = self._settings, state["scalars"]["updates"] + 1
        shrink = settings.clip_norm / ops.maximum(norm, settings.clip_norm) if settings.clip_norm else 1.0
        step_size = rate * ops.sqrt(_one_less_power(settings.beta2, updates)) / _one_less_power(settings.beta1, updates)
        new: State = defaultdict(dict)
        steps = {}
        # XLA updates vectors in one kernel if they share an input, and a kernel for each costs more than its work.
        shared = functools.cache(lambda size: bridge.optimization_barrier(ops.ones(size) * shrink)[0])
        for name, gradient in gradients.items():
            gradient = gradient * (shared(tuple(gradient.shape)) if len(gradient.shape) == 1 else shrink)
            if self.uses_muon(name):
                momentum = new[_MUON_MOMENTUM][name] = MOMENTUM * state[_MUON_MOMENTUM][name] + gradient
                steps[name] = gradient + MOMENTUM * momentum  # Nesterov's
            else:
                mean, square = state["adam_mean"][name], state["adam_square"][name]
                mean = new["adam_mean"][name] = mean + (gradient - mean) * (1 - settings.beta1)
                square = new["adam_square"][name] = square + (gradient * gradient - square) * (1 - settings.beta2)
                steps[name] = mean * step_size / (ops.sqrt(square) + settings.epsilon)
        return new, steps

    def take_steps(self, state: State, steps: Group, rate: Tensor) -> State:
        """The other entries that change."""
        settings, updates = self._settings, state["scalars"]["updates"] + 1
        # Early on the average follows closely, so that it does not remember the random start.
        ema_rate = 1 - ops.minimum(settings.ema_decay, (1 + updates) / (10 + updates))
        by_muon = muon_steps({name: step for name, step in steps.items() if self.uses_muon(name)}, self._matmul_dtype)
        new: State = defaultdict(dict, scalars={"updates": updates})
        for name, step in steps.items():
            weight = state["weights"][name]
            if settings.weight_decay and self._specs[name].is_decayed:
                weight = weight - weight * (settings.weight_decay * rate)
            step = by_muon[name] * (rate * settings.muon_rate_factor) if name in by_muon else step
            weight = new["weights"][name] = weight - step
            if "ema" in state:
                new["ema"][name] = state["ema"][name] + (weight - state["ema"][name]) * ema_rate
        return new


def _one_less_power(base: float, exponent: Tensor) -> Tensor:
    return 1 - ops.power(ops.convert_to_tensor(base, "float32"), exponent)


def muon_steps(momenta: Group, dtype: str) -> Group:
    """Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

    The steps are for a rate of 1. Their matmuls are in `dtype`, one batch for each shape of matrix.
    """
    by_shape, steps = defaultdict(list), {}
    for name in sorted(momenta):
        by_shape[tuple(momenta[name].shape)].append(name)
    for shape, names in by_shape.items():
        ahead = [momenta[name] for name in names]
        # Normalised before the cast, since raw gradients lie below fp16's range.
        batch = ops.stack([ops.cast(x / (ops.sqrt(ops.sum(x * x)) + _SMALLEST_NORM), dtype) for x in ahead])
        for name, direction in zip(names, ops.unstack(_orthogonalized(batch)), strict=True):
            steps[name] = ops.cast(direction, "float32") * (_ADAM_STEP_SIZE * math.sqrt(max(shape)))
    return steps


def _orthogonalized(x: Tensor) -> Tensor:
    """Newton-Schulz on [matrices, rows, columns] of norm at most 1, through the Gram matrix of the shorter side."""
    is_wide = x.shape[1] <= x.shape[2]
    diagonal = _LINEAR * ops.eye(min(x.shape[1:]), dtype="float32")
    for _ in range(_ROUNDS):
        transposed = ops.swapaxes(x, 1, 2)
        gram = ops.matmul(x, transposed) if is_wide else ops.matmul(transposed, x)
        powers = _CUBIC * ops.cast(gram, "float32") + _QUINTIC * ops.cast(ops.matmul(gram, gram), "float32")
        factor = ops.cast(diagonal + powers, x.dtype)
        x = ops.matmul(factor, x) if is_wide else ops.matmul(x, factor)
    return x
