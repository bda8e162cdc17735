"""How a kernel scales a tensor into fp8, from the range that the tensor had in earlier steps."""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from tfmp.kernels.interface import GRADIENT, Tensor
from tfmp.kernels.triton.launch import Shaped, integers, like

HEADROOM = 2.0  # a tensor may outgrow its range this much in one step before values saturate
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_E4M3_LIMIT, _E5M2_LIMIT = (tl.constexpr(largest / HEADROOM) for largest in LARGEST.values())


def dtype_of(role: int) -> str:
    return "float8_e5m2" if role == GRADIENT else "float8_e4m3fn"


@triton.jit
def scale_of(expected: tl.tensor, LIMIT: tl.constexpr) -> Any:
    """A power of two, so that scaling rounds nothing, and its inverse."""
    exponent = (tl.full((), LIMIT, tl.float32) / expected).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(output: tl.tensor, ranges: tl.tensor, slot: tl.tensor) -> Any:
    """What multiplies the values that go to `output`. Unless that is fp8, it is 1 and costs nothing."""
    if output.dtype.element_ty == tl.float8e4nv:
        scale, _ = scale_of(tl.load(ranges + tl.load(slot)), _E4M3_LIMIT)
    elif output.dtype.element_ty == tl.float8e5:
        scale, _ = scale_of(tl.load(ranges + tl.load(slot)), _E5M2_LIMIT)
    else:
        scale = 1.0
    return scale


class Fp8Outputs(NamedTuple):
    """Asks a kernel to write in fp8 what a dense layer takes from it, which saves a pass to cast that."""

    ranges: Tensor
    role: int
    layer_slots: tuple[int, ...]  # where each layer's three ranges start


def shaped_for(x: Tensor, fp8: Fp8Outputs | None) -> Shaped:
    return like(x) if fp8 is None else Shaped(tuple(x.shape), dtype_of(fp8.role))


def scale_inputs(fp8: Fp8Outputs | None) -> tuple[Tensor, Tensor]:
    """The ranges and slots for `scale_for`. A kernel that will not read them still needs some buffers."""
    if fp8 is None:
        return np.ones(1, np.float32), integers(0)
    return fp8.ranges, integers(*(slot + fp8.role for slot in fp8.layer_slots))
