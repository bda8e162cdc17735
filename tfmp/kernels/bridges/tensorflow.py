"""The bridge to TensorFlow. `Bridge` says what each function does."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

from tfmp.kernels.bridges import PTX_CALL
from tfmp.kernels.interface import Tensor


def call_ptx(config: str, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> list[Tensor]:
    results = [tf.TensorSpec(shape, dtype) for shape, dtype in outputs]
    return list(xla.custom_call_v2(PTX_CALL, list(inputs), results, backend_config=config))


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    def function(*inputs: Tensor | None) -> tuple[Tensor, ...]:
        present = [index for index, tensor in enumerate(inputs) if tensor is not None]  # TensorFlow refuses None

        @tf.custom_gradient
        def differentiable(*tensors: Tensor) -> Any:
            given = dict(zip(present, tensors, strict=True))
            outputs, saved = forward(*map(given.get, range(len(inputs))))

            def gradient(*upstream: Tensor) -> list[Tensor]:
                gradients = backward(saved, *upstream)
                return [gradients[index] for index in present]

            return outputs, gradient

        return tuple(differentiable(*(tf.convert_to_tensor(inputs[index]) for index in present)))

    return function


def dot(left: Tensor, right: Tensor, summed_axis: int, dtype: str, exact: bool = False) -> Tensor:
    # TensorFlow's dot refuses fp8. XLA takes these casts back into it, and multiplies in fp8.
    left, right = (tf.cast(x, tf.bfloat16) if x.dtype.size == 1 else x for x in (left, right))
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[summed_axis], rhs_contracting_dimensions=[summed_axis]
    )
    precision = xla_data_pb2.PrecisionConfig(operand_precision=["HIGHEST" if exact else "DEFAULT"] * 2)
    return xla.dot_general(left, right, axes, precision, tf.as_dtype(dtype))


def optimization_barrier(*tensors: Tensor) -> tuple[Tensor, ...]:
    if not _is_in_xla():
        return tensors

    @tf.custom_gradient
    def hidden(*tensors: Tensor) -> Any:
        return xla.optimization_barrier(*tensors), lambda *upstream: xla.optimization_barrier(*upstream)

    return tuple(hidden(*tensors))


def while_loop(goes_on: Callable[[Any], Tensor], advance: Callable[[Any], Any], carried: Any) -> Any:
    def with_shape(new: Tensor, old: Tensor) -> Tensor:
        new.set_shape(old.shape)  # where some sizes are left open, TensorFlow loses track of the others too
        return new

    def body(before: Any) -> list[Any]:
        return [tf.nest.map_structure(with_shape, advance(before), before)]

    return tf.while_loop(goes_on, body, [carried], parallel_iterations=1)[0]


def get_rows(x: Tensor, rows: Tensor) -> Tensor:
    return tf.gather(x, rows)


def set_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_update(x, rows[:, None], values)


def new_cache(shape: Sequence[Any], dtype: str) -> Tensor:
    if _is_in_xla():
        return tf.zeros(shape, dtype)
    return tf.raw_ops.Empty(shape=shape, dtype=tf.as_dtype(dtype), init=True)  # equal zeros would be merged into one


def write_cache(cache: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Outside XLA, TensorFlow's scatter copies the whole tensor."""
    return set_rows(cache, rows, values) if _is_in_xla() else tf.raw_ops.InplaceUpdate(x=cache, i=rows, v=values)


def _is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None
