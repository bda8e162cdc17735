"""Small tensor steps that several kernels share."""

from typing import Any

from keras import ops

from tfmp.kernels.interface import Tensor

# Finite, so that a row with everything masked still has a softmax. For float32 only.
MASKED = -1e30


def to_float32(x: Tensor) -> Tensor:
    return ops.cast(x, "float32")


def shape_of(x: Tensor) -> tuple[Any, ...]:
    """Each size as a number, or as a tensor where TensorFlow traces for any size."""
    return tuple(ops.shape(x))


def flatten_rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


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
