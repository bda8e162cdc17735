"""A kernel launch as plain data, and what many kernels share: a program's tile, and the dropout hash.

XLA passes a kernel nothing but buffers, so an integer that is no constant travels in a small array.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from tfmp.kernels.interface import MIX_1, MIX_2, SPREAD, Dropout, Tensor

_SPREAD, _MIX_1, _MIX_2 = map(tl.constexpr, (SPREAD, MIX_1, MIX_2))
LOG2_E = tl.constexpr(1.4426950408889634)


class Shaped(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Launch(NamedTuple):
    """The kernel takes a pointer for each input, then one for each output, then the constants."""

    kernel: Any
    programs: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Shaped]
    constants: dict[str, Any]  # with Triton's `num_warps` and `num_stages`


Launcher = Callable[[Launch], list[Tensor]]


def like(x: Tensor) -> Shaped:
    return Shaped(tuple(x.shape), x.dtype.name)


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64).astype(np.int32)


@triton.jit
def last_first() -> tl.tensor:
    """This program's place, counted from the end: what the matmul before it wrote last is still in the cache."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def tile_of(TOKENS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's band of tokens, its tokens and columns, their offsets, and which of them exist."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    band = last_first() // ACROSS
    tokens = (band * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return band, tokens, columns, tokens.to(tl.int64) * SIZE + columns, (tokens < TOKENS) & (columns < SIZE)


def grid_of(tokens: int, size: int, tiling: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(tokens, tiling["TILE"]), triton.cdiv(size, tiling["COLUMNS"])


class Noise(NamedTuple):
    """The static part of a dropout. The site is an input, so that all sites share one compiled kernel."""

    site: int = 0
    threshold: int = 0
    scale: float = 1.0

    def constants(self) -> dict[str, Any]:
        return {"THRESHOLD": self.threshold, "KEEP_SCALE": self.scale}


def noise_of(dropout: Dropout | None, rows: int) -> tuple[Noise, Tensor]:
    """The static part, and the rows' keys."""
    if dropout is None:
        return Noise(), np.zeros(rows, np.int32)
    return Noise(dropout.site_key, dropout.threshold, dropout.scale), dropout.row_keys


@triton.jit
def mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_1
    return (bits ^ (bits >> 15)) * _MIX_2


@triton.jit
def is_kept(
    row_key: tl.tensor, site: tl.tensor, major: tl.tensor, minor: tl.tensor, THRESHOLD: tl.constexpr
) -> tl.tensor:
    """`keep_mask` for the elements `major + minor` of a row, which are multiplied before they broadcast."""
    bits = (row_key + site).to(tl.uint32) + major.to(tl.uint32) * _SPREAD + minor.to(tl.uint32) * _SPREAD
    return mixed(bits) >= THRESHOLD


@triton.jit
def dropped(
    x: tl.tensor, row_keys: tl.tensor, site: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if THRESHOLD:
        row_key = tl.load(row_keys + tokens // WIDTH, tokens < TOKENS, 0)
        x = tl.where(is_kept(row_key, site, tokens % WIDTH * SIZE, columns, THRESHOLD), x * KEEP_SCALE, 0.0)
    return x
