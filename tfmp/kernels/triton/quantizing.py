"""Casts a matrix to fp8 in both layouts in one pass, and measures its range on the way.

fp8 tensor cores need both operands contiguous along the summed dimension, so each tensor is needed as it
is for one matmul and transposed for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tfmp.kernels.interface import GRADIENT, INPUT, WEIGHT, Tensor
from tfmp.kernels.triton.activation import bits_for, grid_of, note_active, rectify, tile_of, where_active
from tfmp.kernels.triton.fp8_scales import HEADROOM, LARGEST, dtype_of, scale_of
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, integers

TILING = {"TILE": 64, "COLUMNS": 128, "num_warps": 4}
TRANSPOSE_TILING = {"TILE": 128, "COLUMNS": 128, "num_warps": 4}
_HEADROOM = tl.constexpr(HEADROOM)
_PAST_SATURATION = tl.constexpr(4.0)  # a saturated tensor's true size is lost, so it is taken to be this much larger
_PARTNERS = {INPUT: WEIGHT, WEIGHT: GRADIENT, GRADIENT: INPUT}  # a layer's three matmuls


@triton.jit
def quantize_both_ways(
    source: tl.tensor, ranges: tl.tensor, slots: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor,
    was_active: tl.tensor, plain: tl.tensor, transposed: tl.tensor, unscale: tl.tensor,
    partial_largest: tl.tensor, partial_sums: tl.tensor, is_active: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr, PARTNER_LIMIT: tl.constexpr, RECTIFY: tl.constexpr, GATE: tl.constexpr, SUM: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    expected = tl.load(ranges + tl.load(slots))  # early, so that these two loads overlap with x's
    if RECTIFY:
        x = rectify(x, bias, row_keys, site, tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
        x = tl.where(inside, x, 0.0)
        note_active(is_active, x, tokens, TOKENS, SIZE)
    if GATE:
        x = where_active(was_active, x * KEEP_SCALE, tokens, TOKENS, SIZE)
    if SUM:
        tl.store(partial_sums + band * SIZE + columns, tl.sum(x, 0)[None, :], columns < SIZE)
    tl.store(partial_largest + tl.program_id(0), tl.max(tl.max(tl.abs(x), 1)))

    scale, inverse = scale_of(expected, LIMIT)
    if tl.program_id(0) == 0:
        tl.store(unscale, inverse * scale_of(tl.load(ranges + tl.load(slots + 1)), PARTNER_LIMIT)[1])
    narrow = (x * scale).to(plain.dtype.element_ty)  # which saturates
    tl.store(plain + at, narrow, inside)
    tl.store(transposed + columns.to(tl.int64) * TOKENS + tokens, narrow, inside)


@triton.jit
def transpose_fp8(
    plain: tl.tensor, ranges: tl.tensor, slots: tl.tensor, transposed: tl.tensor, unscale: tl.tensor,
    partial_largest: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, LIMIT: tl.constexpr,
    PARTNER_LIMIT: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    """The rest of `quantize_both_ways`, for a tensor that its own kernel wrote in fp8.

    The norm and the loss hold one token a program, and could write the other layout only a byte at a time.
    """
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    narrow = tl.load(plain + at, inside, 0.0)
    _, inverse = scale_of(tl.load(ranges + tl.load(slots)), LIMIT)
    tl.store(transposed + columns.to(tl.int64) * TOKENS + tokens, narrow, inside)
    x = narrow.to(tl.float16)
    if SUM:
        tl.store(partial_sums + band * SIZE + columns, tl.sum(x.to(tl.float32), 0)[None, :] * inverse, columns < SIZE)
    largest = tl.max(tl.max(tl.abs(x), 1)).to(tl.float32)
    largest = tl.where(largest < LIMIT * _HEADROOM, largest, largest * _PAST_SATURATION)
    tl.store(partial_largest + tl.program_id(0), largest * inverse)
    if tl.program_id(0) == 0:
        tl.store(unscale, inverse * scale_of(tl.load(ranges + tl.load(slots + 1)), PARTNER_LIMIT)[1])


class Quantized(NamedTuple):
    plain: Tensor
    transposed: Tensor
    unscale: Tensor  # for this tensor's product with its partner: worked out here, it needs no kernel of its own
    partial_largest: Tensor
    partial_sums: Tensor
    is_active: Tensor = None  # a bit for each element


class Relu(NamedTuple):
    """The feed-forward activation, applied on the way: its value given `bias`, its gradient given `was_active`."""

    noise: Noise
    row_keys: Tensor
    bias: Tensor | None = None
    was_active: Tensor | None = None


def quantize(x: Tensor, role: int, ranges: Tensor, slot: int, sums: bool = False, relu: Relu | None = None) -> Launch:
    """Gives the fields of `Quantized`, with sums of x's rows only if asked.

    `ranges[slot + role]` is the largest magnitude expected in x.
    """
    tokens, size = x.shape
    rest = _launch_without_cast(x, role, ranges, slot, sums, TILING)
    noise, row_keys, bias, was_active = relu or Relu(Noise(), ranges)
    # An input that the kernel will not read still needs some buffer.
    others = [ranges if other is None else other for other in (bias, row_keys, integers(noise.site), was_active)]
    bits = bits_for(1, 1) if bias is None else bits_for(tokens, size)
    outputs = (Shaped((tokens, size), dtype_of(role)), *rest.outputs, bits)
    constants = rest.constants | noise.constants() | {"RECTIFY": bias is not None, "GATE": was_active is not None}
    constants["WIDTH"] = tokens // row_keys.shape[0] if relu else 1
    return Launch(quantize_both_ways, rest.programs, (*rest.inputs, *others), outputs, constants)


def transpose(x: Tensor, role: int, ranges: Tensor, slot: int, sums: bool = False) -> Launch:
    """As `quantize`, for an x that is scaled and in fp8 already. Gives the fields that follow `plain`."""
    return _launch_without_cast(x, role, ranges, slot, sums, TRANSPOSE_TILING)


def _launch_without_cast(x: Tensor, role: int, ranges: Tensor, slot: int, sums: bool, tiling: dict[str, int]) -> Launch:
    (tokens, size), partner = x.shape, _PARTNERS[role]
    bands, across = grid_of(tokens, size, tiling)
    outputs = (
        Shaped((size, tokens), dtype_of(role)),
        Shaped((), "float32"),
        Shaped((bands * across,), "float32"),
        Shaped((bands, size) if sums else (1,), "float32"),
    )
    limit, partner_limit = (LARGEST[dtype_of(each)] / HEADROOM for each in (role, partner))
    constants = {"TOKENS": tokens, "SIZE": size, "LIMIT": limit, "PARTNER_LIMIT": partner_limit, "SUM": sums, **tiling}
    inputs = (x, ranges, integers(slot + role, slot + partner))
    return Launch(transpose_fp8, bands * across, inputs, outputs, constants)
