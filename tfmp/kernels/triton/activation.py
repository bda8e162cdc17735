"""Bias, ReLU and dropout in one pass each way, the bias's gradient included.

The way back reads a bit for each element, which says whether it was active, and not the output itself.
The matmul stays cuBLAS's: a Triton matmul with the activation inside saves only 0.6% of a step on an H100.
"""

from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, integers, is_kept, like

FORWARD_TILING = {"TILE": 8, "COLUMNS": 512, "num_warps": 4}
BACKWARD_TILING = {"TILE": 128, "COLUMNS": 128, "num_warps": 8}


@triton.jit
def tile_of(TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's band of tokens, its tokens and columns, their offsets, and which of them exist."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    band = tl.program_id(0) // ACROSS
    tokens = (band * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return band, tokens, columns, tokens.to(tl.int64) * SIZE + columns, (tokens < TOKENS) & (columns < SIZE)


def grid_of(tokens: int, size: int, tiling: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(tokens, tiling["TILE"]), triton.cdiv(size, tiling["COLUMNS"])


@triton.jit
def rectify(
    x: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Loaded as a row, the bias gets another layout than x, and Triton then computes the rest in both.
    x += tl.load(tl.broadcast_to(bias + columns, x.shape), columns < SIZE, 0.0)
    x = tl.where(x < 0, 0.0, x)  # not a maximum, which would hide a NaN
    if THRESHOLD:
        row_key = tl.load(row_keys + tokens // WIDTH, tokens < TOKENS, 0)
        kept = is_kept(row_key, tl.load(site), tokens % WIDTH * SIZE, columns, THRESHOLD)
        x = tl.where(kept, x * KEEP_SCALE, 0.0)
    return x


def bits_for(tokens: int, size: int) -> Shaped:
    return Shaped((tokens, triton.cdiv(size, 8)), "uint8")


@triton.jit
def _bytes_of(tokens: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """The offsets of this program's bits, and which of them exist."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    BYTES: tl.constexpr = (SIZE + 7) // 8
    columns = (tl.program_id(0) % ACROSS * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8))[None, :]
    return tokens.to(tl.int64) * BYTES + columns, (tokens < TOKENS) & (columns < BYTES)


@triton.jit
def note_active(bits: tl.tensor, x: tl.tensor, tokens: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr) -> None:
    at, inside = _bytes_of(tokens, TOKENS, SIZE, x.shape[1])
    eights = tl.reshape((x > 0).to(tl.int32), (x.shape[0], x.shape[1] // 8, 8))
    tl.store(bits + at, tl.sum(eights << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), inside)


@triton.jit
def where_active(
    bits: tl.tensor, x: tl.tensor, tokens: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    at, inside = _bytes_of(tokens, TOKENS, SIZE, x.shape[1])
    eights = tl.load(bits + at, inside, 0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))[None, None, :]
    return tl.where(tl.reshape(eights, x.shape) != 0, x, 0.0)


@triton.jit
def relu_forward(
    source: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, output: tl.tensor, bits: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    _, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    x = rectify(x, bias, row_keys, site, tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
    tl.store(output + at, x.to(output.dtype.element_ty), inside)
    note_active(bits, x, tokens, TOKENS, SIZE)


@triton.jit
def relu_backward(
    bits: tl.tensor, upstream: tl.tensor, d_source: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    d_x = where_active(bits, tl.load(upstream + at, inside, 0.0).to(tl.float32) * KEEP_SCALE, tokens, TOKENS, SIZE)
    tl.store(d_source + at, d_x.to(d_source.dtype.element_ty), inside)
    tl.store(partial_sums + band * SIZE + columns, tl.sum(d_x, 0)[None, :], columns < SIZE)


def forward(x: Tensor, bias: Tensor, row_keys: Tensor, noise: Noise) -> Launch:
    """Gives the output and its bits."""
    rows, width, size = x.shape
    bands, across = grid_of(rows * width, size, FORWARD_TILING)
    constants = {"TOKENS": rows * width, "WIDTH": width, "SIZE": size, **FORWARD_TILING, **noise.constants()}
    inputs, outputs = (x, bias, row_keys, integers(noise.site)), (like(x), bits_for(rows * width, size))
    return Launch(relu_forward, bands * across, inputs, outputs, constants)


def backward(bits: Tensor, upstream: Tensor, noise: Noise) -> Launch:
    """Gives the input's gradient, and partial sums of the bias's."""
    rows, width, size = upstream.shape
    bands, across = grid_of(rows * width, size, BACKWARD_TILING)
    constants = {"TOKENS": rows * width, "SIZE": size, "KEEP_SCALE": noise.scale, **BACKWARD_TILING}
    outputs = (like(upstream), Shaped((bands, size), "float32"))
    return Launch(relu_backward, bands * across, (bits, upstream), outputs, constants)
