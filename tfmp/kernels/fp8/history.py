"""Keeps the amax history up to date. What a step measures of its fp8 tensors leaves as the history's "gradient".

A kernel gives a maximum for each of its tiles. Those of all layers are reduced together at the end of the backward
pass, since a kernel for each layer costs more than its work.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.fp8 import NORM_POWER
from tfmp.kernels.interface import Tensor

_DECAY = 0.97  # an amax rises at once, and takes about 23 steps to halve
_FIRST_GUESS = (16.0, 1.0, 2.0**-8)  # input, weight, gradient
_MAXIMA = 512  # kept for each tensor until the end of the backward pass


def initial_history(layers: int, stored: dict[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """A checkpoint's group "fp8", in which "ranges" is `AmaxHistory.values`.

    A stored one is for other layers if `train.fp8_output_layer` has changed. All are then measured anew.
    """
    if stored and len(stored["ranges"]) == layers * len(_FIRST_GUESS):
        return stored
    return {"ranges": np.tile(np.array(_FIRST_GUESS, np.float32), layers), "measured": np.zeros((), np.float32)}


def next_history(state: Mapping[str, Tensor], measured: Tensor) -> dict[str, Tensor]:
    amax = state["ranges"]
    seen = amax * ops.power(measured, 1 / NORM_POWER)
    is_usable = ops.logical_and(ops.isfinite(seen), seen > 0)
    amax = ops.where(is_usable, ops.maximum(seen, amax * _DECAY * state["measured"]), amax)
    return {"ranges": ops.maximum(amax, 2.0**-80), "measured": ops.ones((), "float32")}


def padded_for_measurements(amax: Tensor) -> Tensor:
    """To the length of what `measurements_of` gives, since a gradient has its tensor's shape."""

    def forward(amax: Tensor) -> Any:
        return (ops.pad(amax, [(0, amax.shape[0] * (_MAXIMA - 1))]),), amax

    def backward(amax: Tensor, maxima: Tensor) -> Any:
        return ((ops.max(ops.reshape(maxima, (-1, _MAXIMA)), axis=1) / amax) ** NORM_POWER,)

    return bridge.with_gradient(forward, backward)(amax)[0]


def measurements_of(tile_maxima: Sequence[Tensor], padded_amax: Tensor, entry: int) -> Tensor:
    """A layer's part of the gradient of `padded_amax`, from the maxima of its input, weight and gradient."""
    parts = [ops.pad(each, [(0, -each.shape[0] % _MAXIMA)]) for each in tile_maxima]
    maxima = ops.concatenate([ops.max(ops.reshape(part, (-1, _MAXIMA)), axis=0) for part in parts])
    return ops.pad(maxima, [(entry * _MAXIMA, padded_amax.shape[0] - (entry + len(parts)) * _MAXIMA)])
