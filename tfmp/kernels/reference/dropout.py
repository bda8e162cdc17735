"""Dropout from an integer hash, which the Triton kernels repeat bit for bit."""

import math

import numpy as np
from keras import ops

from tfmp.kernels.interface import MIX_1, MIX_2, SPREAD, Dropout, Tensor
from tfmp.kernels.tensors import to_float32


def keep_mask(dropout: Dropout, shape: tuple[int, ...]) -> Tensor:
    """A row's mask depends neither on the rows beside it nor on `row_axis`."""

    def along(axis: int, values: Tensor) -> Tensor:
        return ops.reshape(ops.cast(values, "uint32"), [-1 if other == axis else 1 for other in range(len(shape))])

    bits = along(dropout.row_axis, dropout.row_keys) + unsigned(dropout.site_key)
    axes = [axis for axis in range(len(shape)) if axis != dropout.row_axis]
    # Adds element * SPREAD an axis at a time, since TensorFlow would store the whole table as a constant.
    for axis in axes:
        stride = math.prod(shape[later] for later in axes if later > axis) * SPREAD % 2**32
        bits = bits + along(axis, ops.arange(shape[axis], dtype="int32")) * unsigned(stride)
    return mixed(bits) >= unsigned(dropout.threshold)


def mixed(bits: Tensor) -> Tensor:
    """Of uint32. The high bits are the well mixed ones."""
    bits = ops.bitwise_xor(bits, ops.right_shift(bits, unsigned(16))) * unsigned(MIX_1)
    return ops.bitwise_xor(bits, ops.right_shift(bits, unsigned(15))) * unsigned(MIX_2)


def drop(x: Tensor, dropout: Dropout | None) -> Tensor:
    if dropout is None:
        return x
    return scaled_where(keep_mask(dropout, tuple(x.shape)), x, dropout.scale)


def scaled_where(kept: Tensor, x: Tensor, scale: float) -> Tensor:
    """Scales in float32, since bf16 would round 1 / 0.9 to 1.109."""
    return ops.cast(ops.where(kept, to_float32(x) * scale, 0.0), x.dtype)


def unsigned(value: int) -> Tensor:
    return ops.convert_to_tensor(np.uint32(value))
