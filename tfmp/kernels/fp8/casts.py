"""The Triton kernels that scale a tensor into fp8, and measure its amax on the way.

fp8 tensor cores need both operands contiguous along the summed dimension, so each tensor is needed as it
is for one matmul and transposed for another.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from tfmp.kernels.fp8 import GRADIENT, INPUT, WEIGHT
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Shaped, grid_of, integers, like, tile_of

HEADROOM = 2.0  # a tensor may outgrow its recorded amax this much in one step before values saturate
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
def scale_for(output: tl.tensor, amax: tl.tensor, entry: tl.tensor) -> Any:
    """What multiplies the values that go to `output`. Unless that is fp8, it is 1 and costs nothing."""
    if output.dtype.element_ty == tl.float8e4nv:
        scale, _ = scale_of(tl.load(amax + tl.load(entry)), _E4M3_LIMIT)
    elif output.dtype.element_ty == tl.float8e5:
        scale, _ = scale_of(tl.load(amax + tl.load(entry)), _E5M2_LIMIT)
    else:
        scale = 1.0
    return scale


class Fp8Outputs(NamedTuple):
    """Asks a kernel to write in fp8 what a dense layer takes from it, which saves a pass to cast that."""

    amax: Tensor
    role: int
    layer_entries: tuple[int, ...]  # where each layer's three entries start


def shaped_for(x: Tensor, fp8: Fp8Outputs | None) -> Shaped:
    return like(x) if fp8 is None else Shaped(tuple(x.shape), dtype_of(fp8.role))


def scale_inputs(fp8: Fp8Outputs | None) -> tuple[Tensor, Tensor]:
    """The history and its entries for `scale_for`. A kernel that will not read them still needs some buffers."""
    if fp8 is None:
        return np.ones(1, np.float32), integers(0)
    return fp8.amax, integers(*(entry + fp8.role for entry in fp8.layer_entries))


class Handover(NamedTuple):
    """How a fused kernel hands a dense layer its input, or its gradient, already in fp8.

    A gradient must have its tensor's dtype, so the scaled fp8 values travel cast to 16 bits, and the layer casts them
    back. XLA drops both casts. Such a tensor is off by its scale, so nothing but that layer may read it.

    Layers are named by their entries in `amax`. The methods take `amax` again, since JAX traces it anew.
    """

    amax: Tensor | None
    before: tuple[int, ...]  # the layers whose outputs the kernel reads
    after: tuple[int, ...] = ()  # the layer that reads the kernel's output

    def of_output(self, amax: Tensor) -> Fp8Outputs | None:
        return Fp8Outputs(amax, INPUT, self.after) if self.after else None

    def of_gradients(self, amax: Tensor) -> Fp8Outputs | None:
        return Fp8Outputs(amax, GRADIENT, self.before) if self.before else None


NO_HANDOVER = Handover(None, ())


TILING = {"TILE": 64, "COLUMNS": 128, "num_warps": 4}
TRANSPOSE_TILING = {"TILE": 128, "COLUMNS": 128, "num_warps": 4}
_HEADROOM = tl.constexpr(HEADROOM)
_PAST_SATURATION = tl.constexpr(4.0)  # a saturated tensor's true size is lost, so it is taken to be this much larger
_PARTNERS = {INPUT: WEIGHT, WEIGHT: GRADIENT, GRADIENT: INPUT}  # a layer's three matmuls


class Quantized(NamedTuple):
    """The outputs of a kernel that ends in `store_tile`. Where `plain` is in 16 bits, the next three are unused."""

    plain: Tensor
    transposed: Tensor
    unscale: Tensor  # for this tensor's product with its partner: worked out here, it needs no kernel of its own
    partial_largest: Tensor
    rest: Tensor = None  # partial sums of the rows, or what an activation keeps for the way back


@triton.jit
def partner_unscale(
    amax: tl.tensor, entries: tl.tensor, scale: tl.tensor, PARTNER_LIMIT: tl.constexpr = _E4M3_LIMIT
) -> tl.tensor:
    return scale_of(tl.load(amax + tl.load(entries + 1)), PARTNER_LIMIT)[1] / scale


@triton.jit
def store_tile(
    x: tl.tensor, tokens: tl.tensor, columns: tl.tensor, inside: tl.tensor, part: tl.tensor, scale: tl.tensor,
    amax: tl.tensor, entries: tl.tensor, plain: tl.tensor, transposed: tl.tensor, unscale: tl.tensor,
    partial_largest: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr, PARTNER_LIMIT: tl.constexpr = _E4M3_LIMIT,
) -> None:  # fmt: skip
    """In 16 bits, or in both layouts of fp8. Get `scale_for` first, so that its loads overlap with x's."""
    narrow = (x * scale).to(plain.dtype.element_ty)  # fp8 saturates
    tl.store(plain + tokens.to(tl.int64) * SIZE + columns, narrow, inside)
    if plain.dtype.element_ty.is_fp8():
        tl.store(transposed + columns.to(tl.int64) * TOKENS + tokens, narrow, inside)
        largest = tl.max(tl.max(tl.where(inside, tl.abs(x), 0.0), 1))
        tl.store(partial_largest + part * tl.num_programs(0) + tl.program_id(0), largest)
        if tl.program_id(0) == 0:
            tl.store(unscale, partner_unscale(amax, entries, scale, PARTNER_LIMIT))


def tile_inputs(fp8: Fp8Outputs | None) -> tuple[Tensor, Tensor]:
    """`amax` and `entries` for `store_tile`."""
    if fp8 is None:
        return scale_inputs(None)
    return fp8.amax, integers(*(fp8.layer_entries[0] + role for role in (fp8.role, _PARTNERS[fp8.role])))


def tile_outputs(wide: Shaped, tiles: int, fp8: Fp8Outputs | None) -> tuple[Shaped, ...]:
    """The first four of `Quantized`. In fp8 the rows are flattened."""
    if fp8 is None:
        return wide, *[Shaped((1,), "float32")] * 3
    shape, dtype = (math.prod(wide.shape[:-1]), wide.shape[-1]), dtype_of(fp8.role)
    return Shaped(shape, dtype), Shaped(shape[::-1], dtype), Shaped((), "float32"), Shaped((tiles,), "float32")


@triton.jit
def quantize_both_ways(
    source: tl.tensor, amax: tl.tensor, entries: tl.tensor, plain: tl.tensor, transposed: tl.tensor,
    unscale: tl.tensor, partial_largest: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, PARTNER_LIMIT: tl.constexpr,
    SUM: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    x, scale = tl.load(source + at, inside, 0.0).to(tl.float32), scale_for(plain, amax, entries)
    if SUM:
        tl.store(partial_sums + band * SIZE + columns, tl.sum(x, 0)[None, :], columns < SIZE)
    store_tile(
        x, tokens, columns, inside, 0, scale, amax, entries, plain, transposed, unscale, partial_largest,
        TOKENS, SIZE, PARTNER_LIMIT,
    )  # fmt: skip


@triton.jit
def transpose_fp8(
    plain: tl.tensor, amax: tl.tensor, entries: tl.tensor, transposed: tl.tensor, unscale: tl.tensor,
    partial_largest: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, LIMIT: tl.constexpr,
    PARTNER_LIMIT: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    """The rest of `quantize_both_ways`, for a tensor that its own kernel wrote in fp8.

    The norm and the loss hold one token a program, and could write the other layout only a byte at a time.
    """
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    narrow = tl.load(plain + at, inside, 0.0)
    _, inverse = scale_of(tl.load(amax + tl.load(entries)), LIMIT)
    tl.store(transposed + columns.to(tl.int64) * TOKENS + tokens, narrow, inside)
    x = narrow.to(tl.float16)
    if SUM:
        tl.store(partial_sums + band * SIZE + columns, tl.sum(x.to(tl.float32), 0)[None, :] * inverse, columns < SIZE)
    largest = tl.max(tl.max(tl.abs(x), 1)).to(tl.float32)
    largest = tl.where(largest < LIMIT * _HEADROOM, largest, largest * _PAST_SATURATION)
    tl.store(partial_largest + tl.program_id(0), largest * inverse)
    if tl.program_id(0) == 0:
        tl.store(unscale, inverse * scale_of(tl.load(amax + tl.load(entries + 1)), PARTNER_LIMIT)[1])


def quantize(x: Tensor, fp8: Fp8Outputs, sums: bool = False) -> Launch:
    """Gives the fields of `Quantized`, with sums of x's rows only if asked."""
    return _launch(quantize_both_ways, x, fp8, sums, TILING)


def transpose(x: Tensor, fp8: Fp8Outputs, sums: bool = False) -> Launch:
    """As `quantize`, for an x that is scaled and in fp8 already. Gives the fields that follow `plain`."""
    launch = _launch(transpose_fp8, x, fp8, sums, TRANSPOSE_TILING | {"LIMIT": _limit(fp8.role)})
    return launch._replace(outputs=launch.outputs[1:])


def _limit(role: int) -> float:
    return LARGEST[dtype_of(role)] / HEADROOM


def _launch(kernel: Any, x: Tensor, fp8: Fp8Outputs, sums: bool, tiling: dict[str, Any]) -> Launch:
    tokens, size = x.shape
    bands, across = grid_of(tokens, size, tiling)
    outputs = (*tile_outputs(like(x), bands * across, fp8), Shaped((bands, size) if sums else (1,), "float32"))
    constants = {"TOKENS": tokens, "SIZE": size, "PARTNER_LIMIT": _limit(_PARTNERS[fp8.role]), "SUM": sums, **tiling}
    return Launch(kernel, bands * across, (x, *tile_inputs(fp8)), outputs, constants)
