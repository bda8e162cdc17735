"""Bias, GELU or swish, a gate and dropout in one pass each way, the bias's gradient included.

Unlike a plain ReLU's, their slope needs the input, so the way back reads that again and repeats the dropout's hash.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, store_tile, tile_inputs, tile_outputs
from tfmp.kernels.interface import Activation, Tensor
from tfmp.kernels.triton.activation import biased
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, dropped, grid_of, integers, like, tile_of

TILING = {"TILE": 8, "COLUMNS": 512, "num_warps": 4}
SUMMING_TILING = {"TILE": 32, "COLUMNS": 128, "num_warps": 8}
FP8_TILING = {"TILE": 64, "COLUMNS": 64, "num_warps": 4}
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# GELU's approximation by tanh is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR, _CUBIC = (tl.constexpr(factor * math.sqrt(8 / math.pi)) for factor in (1, 0.044715))


@triton.jit
def _value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> Any:
    """Each function is x times a share that rises from 0 to 1."""
    if FUNCTION == "relu":
        share = tl.where(x > 0, 1.0, 0.0)
        rise = 0.0
    elif FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * _ROOT_HALF)
        rise = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
    elif FUNCTION == "gelu_tanh":
        share = tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
        rise = share * (1 - share) * (_LINEAR + 3 * _CUBIC * x * x)
    else:
        tl.static_assert(FUNCTION == "swish")
        share = tl.sigmoid(x)
        rise = share * (1 - share)
    return x * share, share + x * rise


@triton.jit
def _input(
    source: tl.tensor, bias: tl.tensor, at: tl.tensor, columns: tl.tensor, inside: tl.tensor, BIASED: tl.constexpr
) -> tl.tensor:
    return biased(source, bias, at, columns, inside) if BIASED else tl.load(source + at, inside, 0.0).to(tl.float32)


@triton.jit
def smooth_forward(
    source: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, amax: tl.tensor, entries: tl.tensor,
    output: tl.tensor, transposed: tl.tensor, unscale: tl.tensor, largest: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr, FUNCTION: tl.constexpr, PARTS: tl.constexpr,
    BIASED: tl.constexpr,
) -> None:  # fmt: skip
    _, tokens, columns, _, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    at_source, scale = tokens.to(tl.int64) * (PARTS * SIZE) + columns, scale_for(output, amax, entries)
    x = _value_and_slope(_input(source, bias, at_source, columns, inside, BIASED), FUNCTION)[0]
    if PARTS == 2:
        x *= _input(source + SIZE, bias + SIZE, at_source, columns, inside, BIASED)
    x = dropped(x, row_keys, tl.load(site), tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
    store_tile(x, tokens, columns, inside, 0, scale, amax, entries, output, transposed, unscale, largest, TOKENS, SIZE)


@triton.jit
def smooth_backward(
    source: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, upstream: tl.tensor, amax: tl.tensor,
    entries: tl.tensor, output: tl.tensor, transposed: tl.tensor, unscale: tl.tensor, largest: tl.tensor,
    partial_sums: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr, FUNCTION: tl.constexpr, PARTS: tl.constexpr,
    BIASED: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    at_source, scale = tokens.to(tl.int64) * (PARTS * SIZE) + columns, scale_for(output, amax, entries)
    d_x = tl.load(upstream + at, inside, 0.0).to(tl.float32)
    d_x = dropped(d_x, row_keys, tl.load(site), tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
    value, slope = _value_and_slope(_input(source, bias, at_source, columns, inside, BIASED), FUNCTION)
    if PARTS == 2:
        slope *= _input(source + SIZE, bias + SIZE, at_source, columns, inside, BIASED)
    for part in tl.static_range(PARTS):
        d_part, in_part = d_x * (value if part else slope), columns + part * SIZE
        if BIASED:
            tl.store(partial_sums + band * (PARTS * SIZE) + in_part, tl.sum(d_part, 0)[None, :], columns < SIZE)
        store_tile(
            d_part, tokens, in_part, inside, part, scale, amax, entries, output, transposed, unscale, largest,
            TOKENS, PARTS * SIZE,
        )  # fmt: skip


@dataclass(frozen=True)
class Smooth:
    noise: Noise
    activation: Activation
    is_biased: bool
    keeps_input = True

    def forward(self, x: Tensor, bias: Tensor, row_keys: Tensor, fp8: Fp8Outputs | None) -> Launch:
        constants = self._constants(x) | (FP8_TILING if fp8 else TILING)
        bands, across = grid_of(constants["TOKENS"], constants["SIZE"], constants)
        inputs = (x, bias, row_keys, integers(self.noise.site), *tile_inputs(fp8))
        outputs = tile_outputs(Shaped((*x.shape[:2], constants["SIZE"]), x.dtype.name), bands * across, fp8)
        return Launch(smooth_forward, bands * across, inputs, outputs, constants)

    def backward(self, x: Tensor, bias: Tensor, row_keys: Tensor, upstream: Tensor, fp8: Fp8Outputs | None) -> Launch:
        constants = self._constants(x) | (FP8_TILING if fp8 else SUMMING_TILING if self.is_biased else TILING)
        bands, across = grid_of(constants["TOKENS"], constants["SIZE"], constants)
        inputs = (x, bias, row_keys, integers(self.noise.site), upstream, *tile_inputs(fp8))
        sums = Shaped((bands if self.is_biased else 1, x.shape[2]), "float32")
        outputs = (*tile_outputs(like(x), bands * across * constants["PARTS"], fp8), sums)
        return Launch(smooth_backward, bands * across, inputs, outputs, constants)

    def _constants(self, x: Tensor) -> dict[str, Any]:
        (rows, width, size), parts = x.shape, 1 + self.activation.is_gated
        sizes = {"TOKENS": rows * width, "WIDTH": width, "SIZE": size // parts, "PARTS": parts}
        return {**sizes, "FUNCTION": self.activation.function, "BIASED": self.is_biased, **self.noise.constants()}
