"""Bias, GELU or swish, a gate and dropout in one pass each way, the bias's gradient included.

Unlike a plain ReLU's, their slope needs the input, so the way back reads that again and repeats the dropout's hash.
"""

import math
from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.interface import Activation, Tensor
from tfmp.kernels.triton.activation import grid_of, tile_of
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, integers, is_kept, like

FORWARD_TILING = {"TILE": 8, "COLUMNS": 512, "num_warps": 4}
BACKWARD_TILING = {"TILE": 32, "COLUMNS": 128, "num_warps": 8}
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
def _biased(source: tl.tensor, bias: tl.tensor, at: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    return x + tl.load(tl.broadcast_to(bias + columns, x.shape), inside, 0.0)  # broadcast as in `rectify`


@triton.jit
def _dropped(
    x: tl.tensor, row_keys: tl.tensor, site: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if THRESHOLD:
        row_key = tl.load(row_keys + tokens // WIDTH, tokens < TOKENS, 0)
        x = tl.where(is_kept(row_key, tl.load(site), tokens % WIDTH * SIZE, columns, THRESHOLD), x * KEEP_SCALE, 0.0)
    return x


@triton.jit
def smooth_forward(
    source: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, output: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr, FUNCTION: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    _, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    at_source = tokens.to(tl.int64) * (PARTS * SIZE) + columns
    x = _value_and_slope(_biased(source, bias, at_source, columns, inside), FUNCTION)[0]
    if PARTS == 2:
        x *= _biased(source + SIZE, bias + SIZE, at_source, columns, inside)
    x = _dropped(x, row_keys, site, tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
    tl.store(output + at, x.to(output.dtype.element_ty), inside)


@triton.jit
def smooth_backward(
    source: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, upstream: tl.tensor,
    d_source: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr, FUNCTION: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    at_source, sums = tokens.to(tl.int64) * (PARTS * SIZE) + columns, partial_sums + band * (PARTS * SIZE) + columns
    d_x = tl.load(upstream + at, inside, 0.0).to(tl.float32)
    d_x = _dropped(d_x, row_keys, site, tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
    value, slope = _value_and_slope(_biased(source, bias, at_source, columns, inside), FUNCTION)
    if PARTS == 2:
        d_linear = d_x * value
        tl.store(d_source + SIZE + at_source, d_linear.to(d_source.dtype.element_ty), inside)
        tl.store(sums + SIZE, tl.sum(d_linear, 0)[None, :], columns < SIZE)
        d_x *= _biased(source + SIZE, bias + SIZE, at_source, columns, inside)
    d_x *= slope
    tl.store(d_source + at_source, d_x.to(d_source.dtype.element_ty), inside)
    tl.store(sums, tl.sum(d_x, 0)[None, :], columns < SIZE)


def forward(x: Tensor, bias: Tensor, row_keys: Tensor, activation: Activation, noise: Noise) -> Launch:
    constants = _constants(x, activation, noise) | FORWARD_TILING
    bands, across = grid_of(constants["TOKENS"], constants["SIZE"], FORWARD_TILING)
    output = Shaped((*x.shape[:2], constants["SIZE"]), x.dtype.name)
    return Launch(smooth_forward, bands * across, (x, bias, row_keys, integers(noise.site)), (output,), constants)


def backward(
    x: Tensor, bias: Tensor, row_keys: Tensor, upstream: Tensor, activation: Activation, noise: Noise
) -> Launch:
    """Gives the input's gradient, and partial sums of the bias's."""
    constants = _constants(x, activation, noise) | BACKWARD_TILING
    bands, across = grid_of(constants["TOKENS"], constants["SIZE"], BACKWARD_TILING)
    inputs, outputs = (
        (x, bias, row_keys, integers(noise.site), upstream),
        (like(x), Shaped((bands, x.shape[2]), "float32")),
    )
    return Launch(smooth_backward, bands * across, inputs, outputs, constants)


def _constants(x: Tensor, activation: Activation, noise: Noise) -> dict[str, Any]:
    (rows, width, size), parts = x.shape, 1 + activation.is_gated
    sizes = {"TOKENS": rows * width, "WIDTH": width, "SIZE": size // parts, "PARTS": parts}
    return {**sizes, "FUNCTION": activation.function, **noise.constants()}
