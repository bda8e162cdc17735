"""The RMS norm of each head of queries and keys, and their rotary positions.

Forward, it is one pass over the buffer that holds the queries, the keys and the values side by side. The way back is
the epilogue of attention's gradient.
"""

from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.attention import Settings, load_head, store_head
from tfmp.kernels.triton.launch import Launch, last_first, like

TILING = {"elements": 1024, "num_warps": 4, "stages": 3}


@triton.jit
def _load_halves(
    start: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr, TOKENS: tl.constexpr, HALF: tl.constexpr
) -> Any:
    low, high = load_head(start, tokens, STRIDE, TOKENS, HALF), load_head(start + HALF, tokens, STRIDE, TOKENS, HALF)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store_halves(
    start: tl.tensor, tokens: tl.tensor, low: tl.tensor, high: tl.tensor, STRIDE: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    store_head(start, tokens, low, STRIDE, TOKENS, low.shape[1])
    store_head(start + low.shape[1], tokens, high, STRIDE, TOKENS, low.shape[1])


@triton.jit
def _gains(gamma: tl.tensor, HALF: tl.constexpr) -> Any:
    return tl.load(gamma + tl.arange(0, HALF)[None, :]), tl.load(gamma + HALF + tl.arange(0, HALF)[None, :])


@triton.jit
def _inverse_size(low: tl.tensor, high: tl.tensor, EPSILON: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * low.shape[1]) + EPSILON)[:, None]


@triton.jit
def rotary_forward(
    source: tl.tensor, gammas: tl.tensor, waves: tl.tensor, output: tl.tensor,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr,
    STAGES: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    tokens = (last_first() * TILE + tl.arange(0, TILE)).to(tl.int64)
    cos, sin = _load_halves(waves, tokens, 2 * HALF, TOKENS, HALF)
    for part in tl.static_range(2):
        if EPSILON > 0:
            low_gain, high_gain = _gains(gammas + part * 2 * HALF, HALF)
        for head in tl.range(part * HEADS, HEADS + part * KV_HEADS, num_stages=STAGES):
            low, high = _load_halves(source + head * 2 * HALF, tokens, STRIDE, TOKENS, HALF)
            if EPSILON > 0:
                inverse_size = _inverse_size(low, high, EPSILON)
                low, high = low * inverse_size * low_gain, high * inverse_size * high_gain
            low, high = low * cos - high * sin, high * cos + low * sin
            _store_halves(output + head * 2 * HALF, tokens, low, high, STRIDE, TOKENS)
    if EPSILON == 0:
        for head in tl.range(HEADS + KV_HEADS, HEADS + 2 * KV_HEADS, num_stages=STAGES):
            first, second = _load_halves(source + head * 2 * HALF, tokens, STRIDE, TOKENS, HALF)
            _store_halves(output + head * 2 * HALF, tokens, first, second, STRIDE, TOKENS)


@triton.jit
def store_turned_back(
    target: tl.tensor, positions: tl.tensor, gradient: tl.tensor, scale: tl.tensor, source: tl.tensor,
    waves: tl.tensor, gamma: tl.tensor, d_gamma: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the gradient of a head of `source`, from that of the head as it was turned, and its share of gamma's."""
    HALF: tl.constexpr = gradient.shape[1] // 2
    # In 16 bits, less of it passes through shared memory on its way to the loads' layout.
    halves = tl.reshape(gradient.to(source.dtype.element_ty), (gradient.shape[0], 2, HALF))
    d_low, d_high = tl.split(tl.permute(halves, (0, 2, 1)))
    cos, sin = _load_halves(waves, positions, 2 * HALF, WIDTH, HALF)
    d_low, d_high = d_low * cos + d_high * sin, d_high * cos - d_low * sin
    if EPSILON > 0:
        low, high = _load_halves(source, positions, STRIDE, WIDTH, HALF)
        inverse_size = _inverse_size(low, high, EPSILON)
        low, high = low * inverse_size, high * inverse_size
        tl.store(d_gamma + tl.arange(0, HALF), tl.sum(d_low * low, 0))
        tl.store(d_gamma + HALF + tl.arange(0, HALF), tl.sum(d_high * high, 0))
        low_gain, high_gain = _gains(gamma, HALF)
        d_low, d_high = d_low * low_gain, d_high * high_gain
        drift = tl.sum(d_low * low + d_high * high, 1)[:, None] / (2 * HALF)
        d_low, d_high = (d_low - low * drift) * inverse_size, (d_high - high * drift) * inverse_size
    _store_halves(target, positions, d_low * scale, d_high * scale, STRIDE, WIDTH)


def forward(settings: Settings, x: Tensor, gammas: Tensor | None, waves: Tensor) -> Launch:
    """`waves` are each token's cosines and then its sines.

    With norms, the way back needs `x`, so attention reads the values from that, and their place is left unwritten.
    """
    rows, width, size = waves.shape
    tile = TILING["elements"] // (size // 2)
    constants = {"TOKENS": rows * width, "HEADS": settings.heads, "KV_HEADS": settings.kv_heads, "HALF": size // 2}
    constants |= {
        "EPSILON": settings.epsilon,
        "TILE": tile,
        "STAGES": TILING["stages"],
        "num_warps": TILING["num_warps"],
    }
    inputs = x, waves if gammas is None else gammas, waves  # an input that is not read still needs some buffer
    return Launch(rotary_forward, triton.cdiv(rows * width, tile), inputs, (like(x),), constants)
