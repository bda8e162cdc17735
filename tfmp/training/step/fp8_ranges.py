"""Keeps the ranges that fp8 scales come from up to date."""

import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import Group, Tensor
from tfmp.kernels.interface import NORM_POWER

_DECAY = 0.97  # a range rises at once, and takes about 23 steps to halve
_FIRST_GUESS = (16.0, 1.0, 2.0**-8)  # input, weight, gradient


def initial_ranges(layers: int, stored: Arrays | None = None) -> Arrays:
    """Stored ranges are for other layers if `train.fp8_output_layer` has changed. All are then measured anew."""
    if stored and len(stored["ranges"]) == layers * len(_FIRST_GUESS):
        return stored
    return {"ranges": np.tile(np.array(_FIRST_GUESS, np.float32), layers), "measured": np.zeros((), np.float32)}


def next_ranges(state: Group, measured: Tensor) -> Group:
    ranges = state["ranges"]
    seen = ranges * ops.power(measured, 1 / NORM_POWER)
    is_usable = ops.logical_and(ops.isfinite(seen), seen > 0)
    ranges = ops.where(is_usable, ops.maximum(seen, ranges * _DECAY * state["measured"]), ranges)
    return {"ranges": ops.maximum(ranges, 2.0**-80), "measured": ops.ones((), "float32")}
