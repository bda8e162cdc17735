"""What a step measures of its fp8 tensors leaves as the "gradient" of their ranges, for `training.step.fp8_ranges`.

A kernel gives a maximum for each of its tiles. Those of all layers are reduced together at the end of the backward
pass, since a kernel for each layer costs more than its work.
"""

from collections.abc import Sequence
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import NORM_POWER, Tensor
from tfmp.kernels.triton.quantizing import Quantized

_MAXIMA = 512  # kept for each tensor until then


def with_room_for_measurements(ranges: Tensor) -> Tensor:
    """The ranges, padded to the length of what `measurements_of` gives, since a gradient has its tensor's shape."""

    def forward(ranges: Tensor) -> Any:
        return (ops.pad(ranges, [(0, ranges.shape[0] * (_MAXIMA - 1))]),), ranges

    def backward(ranges: Tensor, maxima: Tensor) -> Any:
        return ((ops.max(ops.reshape(maxima, (-1, _MAXIMA)), axis=1) / ranges) ** NORM_POWER,)

    return bridge.with_gradient(forward, backward)(ranges)[0]


def measurements_of(tensors: Sequence[Quantized], padded_ranges: Tensor, slot: int) -> Tensor:
    """A layer's part of the gradient of `padded_ranges`."""
    parts = [ops.pad(each.partial_largest, [(0, -each.partial_largest.shape[0] % _MAXIMA)]) for each in tensors]
    maxima = ops.concatenate([ops.max(ops.reshape(part, (-1, _MAXIMA)), axis=0) for part in parts])
    return ops.pad(maxima, [(slot * _MAXIMA, padded_ranges.shape[0] - (slot + len(tensors)) * _MAXIMA)])
