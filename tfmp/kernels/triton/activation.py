"""Bias, ReLU and dropout in one pass each way, the bias's gradient included.

The way back reads a bit for each element, which says whether it was active, and not the output itself.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.fp8 import casts
from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, store_tile, tile_inputs, tile_outputs
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, dropped, grid_of, integers, like, tile_of

FORWARD_TILING = {"TILE": 8, "COLUMNS": 512, "num_warps": 4}
BACKWARD_TILING = {"TILE": 128, "COLUMNS": 128, "num_warps": 8}


@triton.jit
def biased(source: tl.tensor, bias: tl.tensor, at: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    # Loaded as a row, the bias gets another layout than x, and Triton then computes the rest in both.
    return x + tl.load(tl.broadcast_to(bias + columns, x.shape), inside, 0.0)


@triton.jit
def _bytes_of(tokens: tl.tensor, TOKENS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """The offsets of this program's bits, and which of them exist."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    BYTES: tl.constexpr = (SIZE + 7) // 8
    columns = (tl.program_id(0) % ACROSS * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8))[None, :]
    return tokens.to(tl.int64) * BYTES + columns, (tokens < TOKENS) & (columns < BYTES)


@triton.jit
def relu_forward(
    source: tl.tensor, bias: tl.tensor, row_keys: tl.tensor, site: tl.tensor, amax: tl.tensor, entries: tl.tensor,
    output: tl.tensor, transposed: tl.tensor, unscale: tl.tensor, largest: tl.tensor, bits: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
    THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    _, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    x, scale = biased(source, bias, at, columns, inside), scale_for(output, amax, entries)
    x = tl.where(x < 0, 0.0, x)  # not a maximum, which would hide a NaN
    x = dropped(x, row_keys, tl.load(site), tokens, columns, TOKENS, WIDTH, SIZE, THRESHOLD, KEEP_SCALE)
    at_bits, bits_inside = _bytes_of(tokens, TOKENS, SIZE, COLUMNS)
    eights = tl.reshape((x > 0).to(tl.int32), (TILE, COLUMNS // 8, 8))
    tl.store(bits + at_bits, tl.sum(eights << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), bits_inside)
    store_tile(x, tokens, columns, inside, 0, scale, amax, entries, output, transposed, unscale, largest, TOKENS, SIZE)


@triton.jit
def relu_backward(
    bits: tl.tensor, upstream: tl.tensor, amax: tl.tensor, entries: tl.tensor,
    output: tl.tensor, transposed: tl.tensor, unscale: tl.tensor, largest: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    band, tokens, columns, at, inside = tile_of(TOKENS, SIZE, TILE, COLUMNS)
    x, scale = tl.load(upstream + at, inside, 0.0).to(tl.float32), scale_for(output, amax, entries)
    at_bits, bits_inside = _bytes_of(tokens, TOKENS, SIZE, COLUMNS)
    eights = tl.load(bits + at_bits, bits_inside, 0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))[None, None, :]
    x = tl.where(tl.reshape(eights, x.shape) != 0, x * KEEP_SCALE, 0.0)
    tl.store(partial_sums + band * SIZE + columns, tl.sum(x, 0)[None, :], columns < SIZE)
    store_tile(x, tokens, columns, inside, 0, scale, amax, entries, output, transposed, unscale, largest, TOKENS, SIZE)


@dataclass(frozen=True)
class Relu:
    """`smooth_activation.Smooth` has the same two methods. Their launches give the fields of `casts.Quantized`."""

    noise: Noise
    keeps_input = False  # the way back takes the launch's last output instead

    def forward(self, x: Tensor, bias: Tensor, row_keys: Tensor, fp8: Fp8Outputs | None) -> Launch:
        (rows, width, size), tiling = x.shape, casts.TILING if fp8 else FORWARD_TILING
        bands, across = grid_of(rows * width, size, tiling)
        constants = {"TOKENS": rows * width, "WIDTH": width, "SIZE": size, **tiling, **self.noise.constants()}
        inputs = (x, bias, row_keys, integers(self.noise.site), *tile_inputs(fp8))
        outputs = (*tile_outputs(like(x), bands * across, fp8), Shaped((rows * width, triton.cdiv(size, 8)), "uint8"))
        return Launch(relu_forward, bands * across, inputs, outputs, constants)

    def backward(self, bits: Tensor, _bias: Tensor, _keys: Tensor, upstream: Tensor, fp8: Fp8Outputs | None) -> Launch:
        (rows, width, size), tiling = upstream.shape, casts.TILING if fp8 else BACKWARD_TILING
        bands, across = grid_of(rows * width, size, tiling)
        constants = {"TOKENS": rows * width, "SIZE": size, "KEEP_SCALE": self.noise.scale, **tiling}
        outputs = (*tile_outputs(like(upstream), bands * across, fp8), Shaped((bands, size), "float32"))
        return Launch(relu_backward, bands * across, (bits, upstream, *tile_inputs(fp8)), outputs, constants)
