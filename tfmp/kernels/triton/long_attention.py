"""Attention with a running softmax, for long rows, wide heads, a window and a position bias.

`attention.py` has the layout. A program holds one block of positions, and visits only the span of the other side
that the block can see. So the cost follows the length of the sentences, and not that of their rows.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_inputs
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.attention import (
    LOG2_E,
    MASKED,
    Settings,
    gradient_outputs,
    gradient_targets,
    inputs_of,
    layout_constants,
    load_head,
    places,
    results_of,
    store_head,
)
from tfmp.kernels.triton.launch import Launch, Shaped, is_kept

BLOCK = 64
FORWARD_TILING = {"STEP": 64, "num_warps": 4, "num_stages": 2}
BACKWARD_TILING = {"STEP": 32, "num_warps": 4, "num_stages": 2}
# Wider heads than this need smaller steps to fit shared memory, and more warps to hold their sums.
_WIDE_HEAD = tl.constexpr(128)
WIDE_FORWARD_TILING = {"STEP": 32, "num_warps": 8, "num_stages": 1}
WIDE_BACKWARD_TILING = {"STEP": 16, "num_warps": 8, "num_stages": 1}
_NO_QUERY, _NO_KEY = (
    tl.constexpr(-BLOCK),
    tl.constexpr(-2 * BLOCK),
)  # the segments of a tile's positions past the row's end


@triton.jit
def _block_of(WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """This program's row and head, its block's number among those of all rows, and the block's first position."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    row = program // (BLOCKS * HEADS)
    return row.to(tl.int64), program // BLOCKS % HEADS, row * BLOCKS + program % BLOCKS, program % BLOCKS * BLOCK


@triton.jit
def _scores(
    overlaps: tl.tensor, gaps: tl.tensor, bias: tl.tensor, offsets: tl.tensor,
    WIDTH: tl.constexpr, REACH: tl.constexpr, SCALE: tl.constexpr, BIASED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In base 2. `gaps` are the queries' places less the keys', and `offsets` the keys' positions less the queries'."""
    is_visible = gaps < REACH
    scores = overlaps * (LOG2_E * SCALE)
    if BIASED:
        scores += tl.load(bias + (WIDTH - 1) + offsets, is_visible, 0.0) * LOG2_E
    return tl.where(is_visible, scores, MASKED)


@triton.jit
def long_attention_forward(
    first: tl.tensor, second: tl.tensor, query_segments: tl.tensor, key_segments: tl.tensor, row_keys: tl.tensor,
    site_and_lookahead: tl.tensor, position_bias: tl.tensor, key_spans: tl.tensor, context: tl.tensor,
    log_totals: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    SCALE: tl.constexpr, GROUP: tl.constexpr, BIASED: tl.constexpr, REACH: tl.constexpr,
) -> None:  # fmt: skip
    HIDDEN: tl.constexpr = HEADS * SIZE
    KEY_SIZE: tl.constexpr = HIDDEN // GROUP
    site, lookahead = tl.load(site_and_lookahead), tl.load(site_and_lookahead + 1)
    row, head, block, block_start = _block_of(WIDTH, HEADS, BLOCK)
    queries = block_start + tl.arange(0, BLOCK)
    values_start = second + row * WIDTH * KEY_STRIDE + KEY_STRIDE - KEY_SIZE + head // GROUP * SIZE
    query = load_head(first + row * WIDTH * QUERY_STRIDE + head * SIZE, queries, QUERY_STRIDE, WIDTH, SIZE)
    own = places(query_segments + row * WIDTH, queries, lookahead, _NO_QUERY, WIDTH)
    row_key, bias = tl.load(row_keys + row), position_bias + head * 2 * WIDTH
    # The first visible key fades this total to 0. A query that sees none divides by it.
    largest, total = tl.full((BLOCK,), MASKED, tl.float32), tl.full((BLOCK,), 1.0, tl.float32)
    attended = tl.zeros((BLOCK, SIZE), tl.float32)
    end = tl.minimum(tl.load(key_spans + 2 * block + 1), block_start + BLOCK + lookahead)
    for start in range(tl.load(key_spans + 2 * block), end, STEP):
        keys = start + tl.arange(0, STEP)
        key = load_head(values_start - KEY_SIZE, keys, KEY_STRIDE, WIDTH, SIZE)
        value = load_head(values_start, keys, KEY_STRIDE, WIDTH, SIZE)
        gaps = own[:, None] - places(key_segments + row * WIDTH, keys, 0, _NO_KEY, WIDTH)[None, :]
        scores = _scores(
            tl.dot(query, tl.trans(key)), gaps, bias, keys[None, :] - queries[:, None], WIDTH, REACH, SCALE, BIASED
        )
        raised = tl.maximum(largest, tl.max(scores, 1))
        fading, weights = tl.exp2(largest - raised), tl.exp2(scores - raised[:, None])
        largest, total = raised, total * fading + tl.sum(weights, 1)
        if THRESHOLD:
            elements = (head * WIDTH + queries[:, None]) * WIDTH
            weights = tl.where(is_kept(row_key, site, elements, keys[None, :], THRESHOLD), weights, 0.0)
        attended = tl.dot(weights.to(value.dtype), value, attended * fading[:, None])
    attended *= (KEEP_SCALE / total)[:, None]
    store_head(context + row * WIDTH * HIDDEN + head * SIZE, queries, attended, HIDDEN, WIDTH, SIZE)
    # With no visible key, any finite total keeps the masked scores' probabilities at 0 on the way back.
    log_total = tl.where(largest == MASKED, 0.0, largest + tl.log2(total))
    tl.store(log_totals + (row * HEADS + head) * WIDTH + queries, log_total, queries < WIDTH)


@triton.jit
def _diagonal_sums(tile: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """Of a square tile: those from BLOCK below the main diagonal, and those from the main one up."""
    columns = tl.arange(0, BLOCK)[:, None] + tl.arange(0, BLOCK)[None, :]
    sheared = tl.gather(tile, columns % BLOCK, 1)
    return tl.sum(tl.where(columns < BLOCK, 0.0, sheared), 0), tl.sum(tl.where(columns < BLOCK, sheared, 0.0), 0)


@triton.jit
def _store_in_line(line: tl.tensor, start: tl.tensor, sums: tl.tensor, WIDTH: tl.constexpr) -> None:
    at = start + tl.arange(0, sums.shape[0])
    tl.store(line + at, sums, (at >= 0) & (at < 2 * WIDTH))


@triton.jit
def long_attention_backward(
    first: tl.tensor, second: tl.tensor, query_segments: tl.tensor, key_segments: tl.tensor, row_keys: tl.tensor,
    site_and_lookahead: tl.tensor, position_bias: tl.tensor, key_spans: tl.tensor, query_spans: tl.tensor,
    log_totals: tl.tensor, overlaps: tl.tensor, upstream: tl.tensor, amax: tl.tensor, entries: tl.tensor,
    d_first: tl.tensor, d_second: tl.tensor, partial_sums: tl.tensor, partial_d_bias: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    SCALE: tl.constexpr, GROUP: tl.constexpr, BIASED: tl.constexpr, REACH: tl.constexpr,
) -> None:  # fmt: skip
    """A block is taken as keys and then as queries. That scores each pair twice, but needs no atomic sums, whose
    order would differ from run to run."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    KEY_SIZE: tl.constexpr = HIDDEN // GROUP
    site, lookahead = tl.load(site_and_lookahead), tl.load(site_and_lookahead + 1)
    row, kv_head, block, block_start = _block_of(WIDTH, HEADS // GROUP, BLOCK)
    positions = block_start + tl.arange(0, BLOCK)
    at_values = row * WIDTH * KEY_STRIDE + KEY_STRIDE - KEY_SIZE + kv_head * SIZE
    row_key = tl.load(row_keys + row)
    sums = partial_sums + block * (HIDDEN + 2 * KEY_SIZE) + tl.arange(0, SIZE)
    d_keys_and_values, query_scale, key_scale = gradient_targets(
        d_first, d_second, amax, entries, QUERY_STRIDE > HIDDEN
    )

    # As keys. Scores are [keys, queries], so that the keys' and values' gradients need no transpose.
    own_key = load_head(second + at_values - KEY_SIZE, positions, KEY_STRIDE, WIDTH, SIZE)
    own_value = load_head(second + at_values, positions, KEY_STRIDE, WIDTH, SIZE)
    own = places(key_segments + row * WIDTH, positions, 0, _NO_KEY, WIDTH)
    d_key, d_value = tl.zeros((BLOCK, SIZE), tl.float32), tl.zeros((BLOCK, SIZE), tl.float32)
    begin = tl.maximum(tl.load(query_spans + 2 * block), block_start - lookahead)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        at_queries, at_context = row * WIDTH * QUERY_STRIDE + head * SIZE, row * WIDTH * HIDDEN + head * SIZE
        at_totals, bias = (row * HEADS + head) * WIDTH, position_bias + head * 2 * WIDTH
        for start in range(begin, tl.load(query_spans + 2 * block + 1), STEP):
            queries = start + tl.arange(0, STEP)
            query = load_head(first + at_queries, queries, QUERY_STRIDE, WIDTH, SIZE)
            d_context = load_head(upstream + at_context, queries, HIDDEN, WIDTH, SIZE)
            gaps = places(query_segments + row * WIDTH, queries, lookahead, _NO_QUERY, WIDTH)[None, :] - own[:, None]
            offsets = positions[:, None] - queries[None, :]
            scores = _scores(tl.dot(own_key, tl.trans(query)), gaps, bias, offsets, WIDTH, REACH, SCALE, BIASED)
            probabilities = tl.exp2(scores - tl.load(log_totals + at_totals + queries, queries < WIDTH, 0.0)[None, :])
            weights = probabilities
            if THRESHOLD:
                kept = is_kept(row_key, site, (head * WIDTH + queries[None, :]) * WIDTH, positions[:, None], THRESHOLD)
                weights = tl.where(kept, probabilities * KEEP_SCALE, 0.0)
            d_value = tl.dot(weights.to(query.dtype), d_context, d_value)
            overlap = tl.load(overlaps + at_totals + queries, queries < WIDTH, 0.0)
            d_scores = weights * tl.dot(own_value, tl.trans(d_context)) - probabilities * overlap[None, :]
            d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    store_head(
        d_keys_and_values + at_values - KEY_SIZE, positions, d_key * (SCALE * key_scale), KEY_STRIDE, WIDTH, SIZE
    )
    store_head(d_keys_and_values + at_values, positions, d_value * key_scale, KEY_STRIDE, WIDTH, SIZE)
    tl.store(sums + HIDDEN + kv_head * SIZE, 0.0)  # the keys' bias moves all of a query's scores alike
    tl.store(sums + HIDDEN + KEY_SIZE + kv_head * SIZE, tl.sum(d_value, 0))

    # As queries. In square tiles, the upper diagonals of one are the lower diagonals of the next.
    KEYS: tl.constexpr = BLOCK if BIASED or SIZE <= _WIDE_HEAD else STEP
    for member in range(GROUP):
        head = kv_head * GROUP + member
        at_queries, at_context = row * WIDTH * QUERY_STRIDE + head * SIZE, row * WIDTH * HIDDEN + head * SIZE
        at_totals, bias = (row * HEADS + head) * WIDTH, position_bias + head * 2 * WIDTH
        own_query = load_head(first + at_queries, positions, QUERY_STRIDE, WIDTH, SIZE)
        own_d_context = load_head(upstream + at_context, positions, HIDDEN, WIDTH, SIZE)
        log_total = tl.load(log_totals + at_totals + positions, positions < WIDTH, 0.0)
        own_overlap = tl.load(overlaps + at_totals + positions, positions < WIDTH, 0.0)
        own = places(query_segments + row * WIDTH, positions, lookahead, _NO_QUERY, WIDTH)
        d_query, carried = tl.zeros((BLOCK, SIZE), tl.float32), tl.zeros((BLOCK,), tl.float32)
        begin = tl.load(key_spans + 2 * block)
        d_bias = partial_d_bias + (block.to(tl.int64) * HEADS + head) * 2 * WIDTH
        lowest_diagonal = begin - block_start - BLOCK + WIDTH - 1
        diagonal = lowest_diagonal
        for start in range(
            begin, tl.minimum(tl.load(key_spans + 2 * block + 1), block_start + BLOCK + lookahead), KEYS
        ):
            keys = start + tl.arange(0, KEYS)
            key = load_head(second + at_values - KEY_SIZE, keys, KEY_STRIDE, WIDTH, SIZE)
            value = load_head(second + at_values, keys, KEY_STRIDE, WIDTH, SIZE)
            gaps = own[:, None] - places(key_segments + row * WIDTH, keys, 0, _NO_KEY, WIDTH)[None, :]
            offsets = keys[None, :] - positions[:, None]
            scores = _scores(tl.dot(own_query, tl.trans(key)), gaps, bias, offsets, WIDTH, REACH, SCALE, BIASED)
            d_weights = tl.dot(own_d_context, tl.trans(value))
            if THRESHOLD:
                kept = is_kept(row_key, site, (head * WIDTH + positions[:, None]) * WIDTH, keys[None, :], THRESHOLD)
                d_weights = tl.where(kept, d_weights * KEEP_SCALE, 0.0)
            d_scores = tl.exp2(scores - log_total[:, None]) * (d_weights - own_overlap[:, None])
            d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
            if BIASED:
                lower, upper = _diagonal_sums(d_scores, BLOCK)
                _store_in_line(d_bias, diagonal, carried + lower, WIDTH)
                carried, diagonal = upper, diagonal + BLOCK
        store_head(d_first + at_queries, positions, d_query * (SCALE * query_scale), QUERY_STRIDE, WIDTH, SIZE)
        tl.store(sums + head * SIZE, tl.sum(d_query, 0) * SCALE)
        if BIASED:
            _store_in_line(d_bias, diagonal, carried, WIDTH)
            for start in range(0, 2 * WIDTH, 4 * BLOCK):
                at = start + tl.arange(0, 4 * BLOCK)
                tl.store(d_bias + at, 0.0, (at < 2 * WIDTH) & ((at < lowest_diagonal) | (at >= diagonal + BLOCK)))


def forward(
    settings: Settings, projections: Sequence[Tensor], labels: Sequence[Tensor], bias: Tensor | None, key_spans: Tensor
) -> Launch:
    """As `attention.forward`. `key_spans` are the first key that each block of queries sees, and the end of them."""
    inputs = (*_inputs(settings, projections, labels, bias), key_spans)
    constants = _constants(settings, projections, bias, FORWARD_TILING, WIDE_FORWARD_TILING)
    programs = _blocks(projections) * settings.heads
    return Launch(long_attention_forward, programs, inputs, results_of(settings, projections), constants)


def backward(
    settings: Settings,
    projections: Sequence[Tensor],
    labels: Sequence[Tensor],
    bias: Tensor | None,
    others: Sequence[Tensor],
    fp8: Fp8Outputs | None,
) -> Launch:
    """As `attention.backward`, and also gives partial sums of the position bias's gradient.

    `others` are the keys' and the queries' spans, the log totals, the context's overlap with its gradient, and that.
    """
    blocks = _blocks(projections)
    d_bias = Shaped((1,) if bias is None else (blocks, *bias.shape), "float32")
    return Launch(
        long_attention_backward,
        blocks * settings.kv_heads,
        (*_inputs(settings, projections, labels, bias), *others, *scale_inputs(fp8)),
        (*gradient_outputs(settings, projections, blocks, fp8), d_bias),
        _constants(settings, projections, bias, BACKWARD_TILING, WIDE_BACKWARD_TILING),
    )


def _blocks(projections: Sequence[Tensor]) -> int:
    rows, width, _ = projections[0].shape
    return rows * triton.cdiv(width, BLOCK)


def _constants(
    settings: Settings, projections: Sequence[Tensor], bias: Tensor | None, *tilings: dict[str, int]
) -> dict[str, Any]:
    own = {"BLOCK": BLOCK, "BIASED": bias is not None, "REACH": settings.window or 2 * projections[0].shape[1]}
    return layout_constants(settings, projections) | own | tilings[settings.head_size > _WIDE_HEAD.value]


def _inputs(
    settings: Settings, projections: Sequence[Tensor], labels: Sequence[Tensor], bias: Tensor | None
) -> tuple[Tensor, ...]:
    """An input that the kernel will not read still needs some buffer."""
    return *inputs_of(settings, projections, labels), labels[0] if bias is None else bias
