"""Small tensor steps that several kernels share, and dropout from a hash that the Triton kernels repeat bit for bit."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from keras import ops

from tfmp.kernels.interface import MIX_1, MIX_2, SPREAD, WIDEST_HASHED_ROW, Dropout, Tensor

# Finite, so that a row with everything masked still has a softmax. For float32 only.
MASKED = -1e30


def to_float32(x: Tensor) -> Tensor:
    return ops.cast(x, "float32")


def shape_of(x: Tensor) -> tuple[Any, ...]:
    """Each size as a number, or as a tensor where TensorFlow traces for any size."""
    return tuple(ops.shape(x))


def flatten_rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def split_columns(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return list(ops.split(x, len(sizes) if len(set(sizes)) == 1 else list(accumulate(sizes[:-1])), axis=-1))


def project(x: Tensor, kernel: Tensor) -> Tensor:
    """`x @ kernel` as one 2-D matmul: for more dimensions TensorFlow makes a gradient for each row."""
    product = ops.matmul(flatten_rows(x), ops.cast(kernel, x.dtype))
    return ops.reshape(product, (*shape_of(x)[:-1], kernel.shape[-1]))


def sum_over_rows(x: Tensor) -> Tensor:
    return ops.sum(flatten_rows(to_float32(x)), axis=0)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """The sum in x's dtype, and the bias's gradient in float32, where it cannot overflow."""
    if bias is None:
        return x

    @ops.custom_gradient
    def added(x: Tensor, bias: Tensor) -> Any:
        return x + ops.cast(bias, x.dtype), lambda upstream: (upstream, sum_over_rows(upstream))

    return added(x, ops.convert_to_tensor(bias))


def bias_or_zeros(bias: Tensor | None, size: int) -> Tensor:
    """For a fused kernel, which always adds one."""
    return ops.zeros((size,), "float32") if bias is None else bias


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


def pair_terms(dropout: Dropout, heads: int, width: int) -> Tensor:
    """uint32 [rows, heads, 2, width]: a term for each query, and one for each key, from which `pair_mask` follows."""
    start = ops.cast(dropout.row_keys, "uint32")[:, None, None, None] + unsigned(dropout.site_key)
    head, side, position = (
        ops.reshape(ops.cast(ops.arange(size, dtype="int32"), "uint32"), (-1, *[1] * later))
        for size, later in ((heads, 2), (2, 1), (width, 0))
    )
    if width > WIDEST_HASHED_ROW:
        element = (head * unsigned(2) + side) * unsigned(width) + position
        return ops.bitwise_or(mixed(start + element * unsigned(SPREAD)), unsigned(1))
    of_query = start + (head * unsigned(width) + position) * unsigned(width * SPREAD % 2**32)
    return ops.where(side > unsigned(0), position * unsigned(SPREAD), of_query)


def pair_mask(dropout: Dropout, shape: tuple[int, ...]) -> Tensor:
    """Attention's, [rows, heads, queries, keys]. A product of two odd hashes has well mixed high bits."""
    _, heads, queries, keys = shape
    if max(queries, keys) <= WIDEST_HASHED_ROW:
        return keep_mask(dropout, shape)
    terms = pair_terms(dropout, heads, max(queries, keys))
    return terms[:, :, 0, :queries, None] * terms[:, :, 1, None, :keys] >= unsigned(dropout.threshold)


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
