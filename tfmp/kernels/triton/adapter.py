"""A LoRA adapter's passes: adding it to its matrix, and two of its gradient's products at once."""

import triton
import triton.language as tl

from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Shaped, grid_of, like, tile_of

MERGING_TILING = {"TILE": 64, "COLUMNS": 128, "num_warps": 4}
TILING = {"STEP": 64, "COLUMNS": 256, "num_warps": 8, "num_stages": 4}
_PROGRAMS = 132  # one on each of an H100's multiprocessors


@triton.jit
def merge_adapter(
    matrix: tl.tensor, down: tl.tensor, up: tl.tensor, _after: tl.tensor, merged: tl.tensor,
    INPUTS: tl.constexpr, SIZE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    _, rows, columns, at, inside = tile_of(INPUTS, SIZE, TILE, COLUMNS)
    ranks = tl.arange(0, RANKS)
    left = tl.load(down + rows * RANK + ranks[None, :], (rows < INPUTS) & (ranks[None, :] < RANK), 0.0)
    right = tl.load(up + ranks[:, None] * SIZE + columns, (ranks[:, None] < RANK) & (columns < SIZE), 0.0)
    total = tl.load(matrix + at, inside, 0.0).to(tl.float32) + tl.dot(left, right)
    tl.store(merged + at, total.to(left.dtype), inside)


@triton.jit
def adapter_products(
    wide: tl.tensor, narrow: tl.tensor, factor: tl.tensor, partial_by_token: tl.tensor, partial_by_column: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, LANES: tl.constexpr,
    STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a tile of columns, and takes turns at the tokens with the other lanes."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    lane, tile = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    columns, ranks = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    at_factor, in_factor = ranks * SIZE + columns[:, None], (ranks < RANK) & (columns[:, None] < SIZE)
    weights, by_column = tl.load(factor + at_factor, in_factor, 0.0), tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(lane * STEP, TOKENS, LANES * STEP):
        tokens = (start + tl.arange(0, STEP)).to(tl.int64)[:, None]
        at_narrow, in_narrow = tokens * RANK + ranks, (tokens < TOKENS) & (ranks < RANK)
        x = tl.load(wide + tokens * SIZE + columns[None, :], (tokens < TOKENS) & (columns[None, :] < SIZE), 0.0)
        by_column = tl.dot(tl.trans(x), tl.load(narrow + at_narrow, in_narrow, 0.0), by_column)
        tl.store(partial_by_token + tile * (TOKENS * RANK) + at_narrow, tl.dot(x, weights).to(x.dtype), in_narrow)
    tl.store(partial_by_column + lane * (RANK * SIZE) + at_factor, by_column, in_factor)


def merge(matrix: Tensor, down: Tensor, up: Tensor, after: Tensor) -> Launch:
    """`matrix + down @ up`. XLA would make every layer's at the step's start, so it is told that `after` is read."""
    inputs, size = matrix.shape
    bands, across = grid_of(inputs, size, MERGING_TILING)
    constants = {"INPUTS": inputs, "SIZE": size, **_ranks(up), **MERGING_TILING}
    return Launch(merge_adapter, bands * across, (matrix, down, up, after), (like(matrix),), constants)


def products(wide: Tensor, narrow: Tensor, factor: Tensor) -> Launch:
    """Gives partial sums of `wide @ factor.T` and of `narrow.T @ wide`."""
    (tokens, size), rank = wide.shape, factor.shape[0]
    across = triton.cdiv(size, TILING["COLUMNS"])
    lanes = min(triton.cdiv(tokens, TILING["STEP"]), max(1, _PROGRAMS // across))
    outputs = Shaped((across, tokens, rank), wide.dtype.name), Shaped((lanes, rank, size), "float32")
    constants = {"TOKENS": tokens, "SIZE": size, "LANES": lanes, **_ranks(factor), **TILING}
    return Launch(adapter_products, lanes * across, (wide, narrow, factor), outputs, constants)


def _ranks(factor: Tensor) -> dict[str, int]:
    return {"RANK": factor.shape[0], "RANKS": max(16, triton.next_power_of_2(factor.shape[0]))}
