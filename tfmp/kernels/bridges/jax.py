"""The bridge to JAX. `Bridge` says what each function does."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tfmp.kernels.bridges import PTX_CALL
from tfmp.kernels.interface import Tensor


def call_ptx(config: str, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> list[Tensor]:
    results = [jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype)) for shape, dtype in outputs]
    return list(jax.ffi.ffi_call(PTX_CALL, results, custom_call_api_version=2, legacy_backend_config=config)(*inputs))


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    function.defvjp(forward, lambda saved, upstream: tuple(backward(saved, *upstream)))
    return function


def dot(left: Tensor, right: Tensor, summed_axis: int, dtype: str, exact: bool = False) -> Tensor:
    precision = jax.lax.Precision.HIGHEST if exact else jax.lax.Precision.DEFAULT
    axes = (((summed_axis,), (summed_axis,)), ((), ()))
    return jax.lax.dot_general(left, right, axes, precision, preferred_element_type=jax.numpy.dtype(dtype))


def optimization_barrier(*tensors: Tensor) -> tuple[Tensor, ...]:
    return jax.lax.optimization_barrier(tensors)


def while_loop(goes_on: Callable[[Any], Tensor], advance: Callable[[Any], Any], carried: Any) -> Any:
    return jax.lax.while_loop(goes_on, advance, carried)


def get_rows(x: Tensor, rows: Tensor) -> Tensor:
    return jax.numpy.take(x, rows, axis=0, mode="clip")


def set_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return x.at[rows].set(values, mode="promise_in_bounds")


def new_cache(shape: Sequence[Any], dtype: str) -> Tensor:
    return jax.numpy.zeros(shape, dtype)


write_cache = set_rows
