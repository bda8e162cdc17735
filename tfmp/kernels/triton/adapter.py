"""The two products of a layer's gradient that a LoRA adapter needs, in one pass over that gradient."""

import triton
import triton.language as tl

from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Shaped

LARGEST_RANK = 64  # of all parts together; with more, the partial sums weigh as much as a second pass
TILING = {"STEP": 64, "COLUMNS": 256, "num_warps": 4, "num_stages": 2}
_PROGRAMS = 264  # two on each of an H100's multiprocessors


@triton.jit
def adapter_backward(
    upstream: tl.tensor, inner: tl.tensor, up: tl.tensor, partial_d_inner: tl.tensor, partial_d_up: tl.tensor,
    TOKENS: tl.constexpr, SIZE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, LANES: tl.constexpr,
    STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a tile of columns, and takes turns at the tokens with the other lanes."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    lane, tile = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    columns, ranks = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    at_up, in_up = ranks * SIZE + columns[:, None], (ranks < RANK) & (columns[:, None] < SIZE)
    weights, d_up = tl.load(up + at_up, in_up, 0.0), tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(lane * STEP, TOKENS, LANES * STEP):
        tokens = (start + tl.arange(0, STEP)).to(tl.int64)[:, None]
        at_inner, in_inner = tokens * RANK + ranks, (tokens < TOKENS) & (ranks < RANK)
        d_y = tl.load(upstream + tokens * SIZE + columns[None, :], (tokens < TOKENS) & (columns[None, :] < SIZE), 0.0)
        d_up = tl.dot(tl.trans(d_y), tl.load(inner + at_inner, in_inner, 0.0), d_up)
        tl.store(partial_d_inner + tile * (TOKENS * RANK) + at_inner, tl.dot(d_y, weights).to(d_y.dtype), in_inner)
    tl.store(partial_d_up + lane * (RANK * SIZE) + at_up, d_up, in_up)


def backward(upstream: Tensor, inner: Tensor, up: Tensor) -> Launch:
    """Of `inner @ up`, gives partial sums of both gradients."""
    (tokens, size), rank = upstream.shape, up.shape[0]
    across = triton.cdiv(size, TILING["COLUMNS"])
    lanes = min(triton.cdiv(tokens, TILING["STEP"]), max(1, _PROGRAMS // across))
    outputs = Shaped((across, tokens, rank), upstream.dtype.name), Shaped((lanes, rank, size), "float32")
    sizes = {"TOKENS": tokens, "SIZE": size, "RANK": rank, "RANKS": max(16, triton.next_power_of_2(rank))}
    return Launch(adapter_backward, lanes * across, (upstream, inner, up), outputs, sizes | {"LANES": lanes} | TILING)
