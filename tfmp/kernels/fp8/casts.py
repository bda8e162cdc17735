"""The Triton kernels that scale a tensor into fp8, and measure its amax on the way.

fp8 tensor cores need both operands contiguous along the summed dimension, so each tensor is needed as it
is for one matmul and transposed for another.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from tfmp.kernels.fp8 import GRADIENT, INPUT, WEIGHT
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.activation import bits_for, grid_of, note_active, rectify, tile_of, where_active
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, integers, like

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


@triton.jit
def quantize_both_ways(
    source: tl.tensor, amax: tl.tensor, entries: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor,
    was_active: tl.tensor, plain: tl.tensor, transposed: tl.tensor, unscale: tl.tensor,
    partial_largest: tl.tensor, partial_sums: tl.tensor, is_active: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr, PARTNER_LIMIT: tl.constexpr, RECTIFY: tl.constexpr, GATE: tl.constexpr, SUM: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    expected = tl.load(amax + tl.load(entries))  # early, so that these two loads overlap with x's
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
        tl.store(unscale, inverse * scale_of(tl.load(amax + tl.load(entries + 1)), PARTNER_LIMIT)[1])
    narrow = (x * scale).to(plain.dtype.element_ty)  # which saturates
    tl.store(plain + at, narrow, inside)
    tl.store(transposed + columns.to(tl.int64) * TOKENS + tokens, narrow, inside)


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


def quantize(x: Tensor, role: int, amax: Tensor, entry: int, sums: bool = False, relu: Relu | None = None) -> Launch:
    """Gives the fields of `Quantized`, with sums of x's rows only if asked.

    `amax[entry + role]` is the largest magnitude expected in x.
    """
    tokens, size = x.shape
    rest = _launch_without_cast(x, role, amax, entry, sums, TILING)
    noise, row_keys, bias, was_active = relu or Relu(Noise(), amax)
    # An input that the kernel will not read still needs some buffer.
    others = [amax if other is None else other for other in (bias, row_keys, integers(noise.site), was_active)]
    bits = bits_for(1, 1) if bias is None else bits_for(tokens, size)
    outputs = (Shaped((tokens, size), dtype_of(role)), *rest.outputs, bits)
    constants = rest.constants | noise.constants() | {"RECTIFY": bias is not None, "GATE": was_active is not None}
    constants["WIDTH"] = tokens // row_keys.shape[0] if relu else 1
    return Launch(quantize_both_ways, rest.programs, (*rest.inputs, *others), outputs, constants)


def transpose(x: Tensor, role: int, amax: Tensor, entry: int, sums: bool = False) -> Launch:
    """As `quantize`, for an x that is scaled and in fp8 already. Gives the fields that follow `plain`."""
    return _launch_without_cast(x, role, amax, entry, sums, TRANSPOSE_TILING)


def _launch_without_cast(x: Tensor, role: int, amax: Tensor, entry: int, sums: bool, tiling: dict[str, int]) -> Launch:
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
    inputs = (x, amax, integers(entry + role, entry + partner))
    return Launch(transpose_fp8, bands * across, inputs, outputs, constants)
