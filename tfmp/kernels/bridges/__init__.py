"""The few things that kernels need of a framework and Keras does not offer. Each engine has one small bridge."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import keras

from tfmp.kernels.interface import Tensor

PTX_CALL = "__gpu$xla.gpu.ptx"


class Bridge(Protocol):
    def call_ptx(self, config: str, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> list[Tensor]:
        """XLA's custom call that launches PTX. Each of `outputs` is a shape and a dtype's name."""

    def with_gradient(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
        """A function with its gradient by hand.

        `forward(*inputs)` gives a tuple of outputs and what to save. `backward(saved, *upstream)` gives a gradient
        for each input, or None. Every tensor must be an input, since JAX traces these again when recomputing.
        """

    def dot(self, left: Tensor, right: Tensor, summed_axis: int, dtype: str, exact: bool = False) -> Tensor:
        """Multiplies two matrices, which may be fp8, along one axis of both. `exact` forbids fast accumulation."""

    def optimization_barrier(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The same tensors at no cost, but XLA moves no work past them or past their gradients."""

    def while_loop(self, goes_on: Callable[[Any], Tensor], advance: Callable[[Any], Any], carried: Any) -> Any:
        """A loop on the device over one nest of tensors, which keep their shapes."""

    def get_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, with no care for rows that are negative or out of range."""

    def set_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """`x` with `x[rows] = values`."""

    def new_cache(self, shape: Sequence[Any], dtype: str) -> Tensor:
        """Zeros that share their memory with nothing, for `write_cache`."""

    def write_cache(self, cache: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """As `set_rows`, but in place, so `values` must depend on everything that read the cache before."""


bridge = cast(Bridge, importlib.import_module(f"{__name__}.{keras.backend.backend()}"))
