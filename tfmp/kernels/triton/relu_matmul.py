"""The two matmuls of a feed-forward block that give a wide result, with the work of `activation.py` as their epilogue.

They are for Hopper. A program stays on its multiprocessor, with one tile of columns, and takes a band of tokens at a
time. Bit b of a token's word w, of 8 in a tile, is for column 8b + w, since one thread holds all of those.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, partner_unscale, scale_for, tile_inputs, tile_outputs
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, integers, is_kept

_ONE = np.ones(1, np.float32)
TILING = {"TILE": 128, "COLUMNS": 256, "num_warps": 8, "num_stages": 4}


@triton.jit
def _halves(x: tl.tensor) -> Any:
    """Storing one at a time leaves more shared memory for the inputs."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _descriptor(start: tl.tensor, rows: tl.tensor, size: tl.tensor, TILE: tl.constexpr, STEP: tl.constexpr) -> Any:
    return tl.make_tensor_descriptor(start, [rows, size], [size, 1], [TILE, STEP])


@triton.jit
def relu_matmul(
    source: tl.tensor, matrix: tl.tensor, product_unscale: tl.tensor, bias: tl.tensor, row_keys: tl.tensor,
    site_and_tokens: tl.tensor, was_active: tl.tensor, amax: tl.tensor, entries: tl.tensor,
    output: tl.tensor, transposed: tl.tensor, unscale: tl.tensor, partial_largest: tl.tensor, rest: tl.tensor,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    TILE: tl.constexpr, COLUMNS: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    IN_FP8: tl.constexpr = output.dtype.element_ty.is_fp8()
    STEP: tl.constexpr = 128 if IN_FP8 else 64
    HALF: tl.constexpr = COLUMNS // 2
    ACROSS: tl.constexpr = SIZE // COLUMNS
    BITS_A_STEP: tl.constexpr = (32 * STEP + INPUTS - 1) // INPUTS
    # No constant, so that the kernel that was compared with its reference serves any batch.
    site, count = tl.load(site_and_tokens), tl.load(site_and_tokens + 1)
    lane, start = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    sources, outputs = _descriptor(source, count, INPUTS, TILE, STEP), _descriptor(output, count, SIZE, TILE, HALF)
    if IN_FP8 or BACKWARD:
        weights = _descriptor(matrix, SIZE, INPUTS, COLUMNS, STEP)
    else:
        weights = _descriptor(matrix, INPUTS, SIZE, STEP, COLUMNS)
    scale, factor = scale_for(output, amax, entries), KEEP_SCALE
    if IN_FP8:
        transposes, factor = _descriptor(transposed, SIZE, count, HALF, TILE), factor * tl.load(product_unscale)
    rows, words = tl.arange(0, TILE)[:, None], tl.arange(0, 8)[None, :]
    largest, sums = tl.zeros((TILE, 8), tl.float32), (tl.zeros((TILE // 16, 8, HALF), tl.float32),) * 2
    done = lane  # with a count of its own, the epilogue waits for none of the next band's loads
    for band in tl.range(lane, tl.cdiv(count, TILE), LANES, flatten=True):
        product, bits = tl.zeros((TILE, COLUMNS), tl.float32), tl.zeros((TILE, 8), tl.int32)
        if THRESHOLD and not BACKWARD:
            tokens = band * TILE + rows
            row_key = tl.load(row_keys + tokens // WIDTH, tokens < count, 0)
        for step in range(INPUTS // STEP):
            x = sources.load([band * TILE, step * STEP])
            weight = weights.load([start, step * STEP]).T if IN_FP8 or BACKWARD else weights.load([step * STEP, start])
            product = tl.dot(x, weight, product)
            if THRESHOLD and not BACKWARD:  # while the tensor cores work
                for each in tl.static_range(BITS_A_STEP):
                    bit = (step * BITS_A_STEP + each) % 32
                    kept = is_kept(row_key, site, tokens % WIDTH * SIZE + start, 8 * bit + words, THRESHOLD)
                    bits |= tl.where(kept, 1 << bit, 0)
        at_bits = ((done * ACROSS + start // COLUMNS).to(tl.int64) * TILE + rows) * 8 + words
        if BACKWARD:
            bits = tl.load(was_active + at_bits)
        active, parts = tl.zeros((TILE, 8), tl.int32), _halves(product)
        for part in tl.static_range(2):
            x, places = parts[part] * factor, (part * HALF // 8 + tl.arange(0, HALF // 8))[None, :, None]
            if not BACKWARD:
                x += tl.load(bias + start + part * HALF + tl.arange(0, HALF))[None, :] * KEEP_SCALE
                x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
            x = tl.reshape(x, (TILE, HALF // 8, 8))
            if BACKWARD or THRESHOLD:
                x = tl.where(bits[:, None, :] & (1 << places) == 0, 0.0, x)
            if not BACKWARD:
                active += tl.sum(tl.minimum(x.to(tl.int32, bitcast=True), 1) << places, 1)
            if IN_FP8:
                largest = tl.maximum(largest, tl.where(done * TILE + rows < count, tl.max(tl.abs(x), 1), 0.0))
            x = tl.reshape(x, (TILE, HALF))
            if BACKWARD:
                added = sums[0] + tl.sum(tl.reshape(x, (TILE // 16, 2, 8, HALF)), 1)  # a thread's own two tokens
                sums = sums[1], added
            narrow = (x * scale).to(outputs.dtype)
            outputs.store([done * TILE, start + part * HALF], narrow)
            if IN_FP8:
                transposes.store([start + part * HALF, done * TILE], tl.trans(narrow))
        if not BACKWARD:
            tl.store(rest + at_bits, active)
        done += LANES
    if BACKWARD:
        for part in tl.static_range(2):
            tl.store(rest + lane * SIZE + start + part * HALF + tl.arange(0, HALF), tl.sum(tl.sum(sums[part], 1), 0))
    if IN_FP8:
        tl.store(partial_largest + tl.program_id(0), tl.max(tl.max(largest, 1)))
        if tl.program_id(0) == 0:
            tl.store(unscale, partner_unscale(amax, entries, scale))


def fits_epilogue(hidden: int, size: int, multiprocessors: int) -> bool:
    """In a wider model, or with many multiprocessors left over, cuBLAS and a pass are as fast."""
    across, ragged = divmod(size, TILING["COLUMNS"])
    return not ragged and hidden % 128 == 0 and hidden <= 1024 and multiprocessors % across <= multiprocessors // 16


def tokens_a_round(size: int, multiprocessors: int) -> int:
    """How many the programs take at once."""
    return multiprocessors // (size // TILING["COLUMNS"]) * TILING["TILE"]


class ReluMatmul(NamedTuple):
    """Its launches give the fields of `casts.Quantized`. In fp8 a matrix has its outputs first on both ways."""

    noise: Noise
    width: int
    multiprocessors: int

    def forward(
        self,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor,
        row_keys: Tensor,
        unscale: Tensor = _ONE,
        fp8: Fp8Outputs | None = None,
    ) -> Launch:
        return self._launch((x, matrix, unscale, bias, row_keys, self._integers(x), row_keys), False, fp8)

    def backward(
        self, upstream: Tensor, matrix: Tensor, bits: Tensor, unscale: Tensor = _ONE, fp8: Fp8Outputs | None = None
    ) -> Launch:
        return self._launch((upstream, matrix, unscale, unscale, bits, self._integers(upstream), bits), True, fp8)

    def _integers(self, x: Tensor) -> np.ndarray:
        return integers(self.noise.site, x.shape[0])

    def _launch(self, inputs: tuple[Tensor, ...], is_backward: bool, fp8: Fp8Outputs | None) -> Launch:
        (tokens, summed), size = inputs[0].shape, inputs[1].shape[0 if is_backward or fp8 else 1]
        across, bands = size // TILING["COLUMNS"], triton.cdiv(tokens, TILING["TILE"])
        lanes = min(bands, self.multiprocessors // across)
        rest = (
            Shaped((lanes, size), "float32") if is_backward else Shaped((bands * TILING["TILE"], size // 32), "int32")
        )
        outputs = (*tile_outputs(Shaped((tokens, size), inputs[0].dtype.name), lanes * across, fp8), rest)
        constants = {"WIDTH": self.width, "INPUTS": summed, "SIZE": size, "LANES": lanes}
        constants |= {"BACKWARD": is_backward, **self.noise.constants(), **TILING}
        return Launch(relu_matmul, lanes * across, (*inputs, *tile_inputs(fp8)), outputs, constants)
