"""The RMS norm of each head of queries and keys, and their rotary positions, in one pass each way.

The queries, the keys and the values stay side by side in one buffer, which is how attention reads them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, scale_inputs, shaped_for
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Shaped, like

TILING = {"elements": 1024, "num_warps": 4, "stages": 3}


@triton.jit
def _halves(start: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> Any:
    return tl.load(start, inside, 0.0).to(tl.float32), tl.load(start + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(start: tl.tensor, low: tl.tensor, high: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(start, low.to(start.dtype.element_ty), inside)
    tl.store(start + HALF, high.to(start.dtype.element_ty), inside)


@triton.jit
def _inverse_size(low: tl.tensor, high: tl.tensor, HALF: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPSILON)[:, None]


@triton.jit
def rotary_forward(
    source: tl.tensor, gammas: tl.tensor, waves: tl.tensor, output: tl.tensor,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr,
    STAGES: tl.constexpr, NORMED: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    tokens, columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None], tl.arange(0, HALF)[None, :]
    inside, start = tokens < TOKENS, tokens.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * 2 * HALF) + columns
    cos, sin = _halves(waves + tokens * 2 * HALF + columns, inside, HALF)
    for part in tl.static_range(2):
        if NORMED:
            low_gain, high_gain = _halves(gammas + part * 2 * HALF + columns, columns < HALF, HALF)
        for head in tl.range(part * HEADS, HEADS + part * KV_HEADS, num_stages=STAGES):
            low, high = _halves(source + start + head * 2 * HALF, inside, HALF)
            if NORMED:
                inverse_size = _inverse_size(low, high, HALF, EPSILON)
                low, high = low * inverse_size * low_gain, high * inverse_size * high_gain
            _store_halves(
                output + start + head * 2 * HALF, low * cos - high * sin, high * cos + low * sin, inside, HALF
            )
    for head in tl.range(HEADS + KV_HEADS, HEADS + 2 * KV_HEADS, num_stages=STAGES):
        first, second = _halves(source + start + head * 2 * HALF, inside, HALF)
        _store_halves(output + start + head * 2 * HALF, first, second, inside, HALF)


@triton.jit
def rotary_backward(
    source: tl.tensor, gammas: tl.tensor, waves: tl.tensor, upstream: tl.tensor, amax: tl.tensor, entry: tl.tensor,
    d_source: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr,
    STAGES: tl.constexpr, NORMED: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    tokens, columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None], tl.arange(0, HALF)[None, :]
    inside, start = tokens < TOKENS, tokens.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * 2 * HALF) + columns
    cos, sin = _halves(waves + tokens * 2 * HALF + columns, inside, HALF)
    scale = scale_for(d_source, amax, entry)
    for part in tl.static_range(2):
        if NORMED:
            low_gain, high_gain = _halves(gammas + part * 2 * HALF + columns, columns < HALF, HALF)
        d_low_gain, d_high_gain = tl.zeros((TILE, HALF), tl.float32), tl.zeros((TILE, HALF), tl.float32)
        for head in tl.range(part * HEADS, HEADS + part * KV_HEADS, num_stages=STAGES):
            d_low, d_high = _halves(upstream + start + head * 2 * HALF, inside, HALF)
            d_low, d_high = d_low * cos + d_high * sin, d_high * cos - d_low * sin
            if NORMED:
                low, high = _halves(source + start + head * 2 * HALF, inside, HALF)
                inverse_size = _inverse_size(low, high, HALF, EPSILON)
                low, high = low * inverse_size, high * inverse_size
                d_low_gain, d_high_gain = d_low_gain + d_low * low, d_high_gain + d_high * high
                d_low, d_high = d_low * low_gain, d_high * high_gain
                drift = tl.sum(d_low * low + d_high * high, 1)[:, None] / (2 * HALF)
                d_low, d_high = (d_low - low * drift) * inverse_size, (d_high - high * drift) * inverse_size
            _store_halves(d_source + start + head * 2 * HALF, d_low * scale, d_high * scale, inside, HALF)
        if NORMED:
            sums = partial_sums + (tl.program_id(0) * 2 + part) * 2 * HALF + columns
            _store_halves(sums, tl.sum(d_low_gain, 0)[None, :], tl.sum(d_high_gain, 0)[None, :], columns < HALF, HALF)
    for head in tl.range(HEADS + KV_HEADS, HEADS + 2 * KV_HEADS, num_stages=STAGES):
        first, second = _halves(upstream + start + head * 2 * HALF, inside, HALF)
        _store_halves(d_source + start + head * 2 * HALF, first * scale, second * scale, inside, HALF)


class Settings(NamedTuple):
    heads: int
    kv_heads: int
    epsilon: float | None  # None where the heads have no norm


def forward(x: Tensor, gammas: Tensor | None, waves: Tensor, settings: Settings) -> Launch:
    """`waves` are each token's cosines and then its sines. An input that is not read still needs some buffer."""
    programs, constants = _grid(waves, settings)
    return Launch(rotary_forward, programs, (x, waves if gammas is None else gammas, waves), (like(x),), constants)


def backward(
    x: Tensor | None, gammas: Tensor | None, waves: Tensor, upstream: Tensor, settings: Settings, fp8: Fp8Outputs | None
) -> Launch:
    """Gives the input's gradient, which may be in fp8, and partial sums of the two gammas'. Only a norm needs `x`."""
    programs, constants = _grid(waves, settings)
    inputs = (upstream if x is None else x, waves if gammas is None else gammas, waves, upstream, *scale_inputs(fp8))
    sums = Shaped((1,) if gammas is None else (programs, *gammas.shape), "float32")
    return Launch(rotary_backward, programs, inputs, (shaped_for(upstream, fp8), sums), constants)


def _grid(waves: Tensor, settings: Settings) -> tuple[int, dict[str, Any]]:
    rows, width, size = waves.shape
    tile = TILING["elements"] // (size // 2)
    sizes = {"TOKENS": rows * width, "HEADS": settings.heads, "KV_HEADS": settings.kv_heads, "HALF": size // 2}
    norm = {"NORMED": settings.epsilon is not None, "EPSILON": settings.epsilon or 0.0}
    tiling = {"TILE": tile, "STAGES": TILING["stages"], "num_warps": TILING["num_warps"]}
    return triton.cdiv(rows * width, tile), sizes | norm | tiling
