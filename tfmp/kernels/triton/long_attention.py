"""Attention with a running softmax, for long rows, wide heads, a window and a position bias.

`attention.py` has the layout. A program holds one block of positions, and visits only the span of the other side
that the block can see. So the cost follows the length of the sentences, and not that of their rows. The steps in which
every pair is visible have a loop of their own, with no mask.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_inputs
from tfmp.kernels.interface import WIDEST_HASHED_ROW, Tensor
from tfmp.kernels.triton.attention import (
    MASKED,
    Settings,
    gradient_outputs,
    gradient_targets,
    layout_constants,
    load_head,
    places,
    results_of,
    store_head,
)
from tfmp.kernels.triton.launch import LOG2_E, Launch, Shaped, integers, mixed
from tfmp.kernels.triton.rotary import store_turned_back

_WIDEST_HASHED_ROW = tl.constexpr(WIDEST_HASHED_ROW)
_NO_QUERY, _NO_KEY = tl.constexpr(-128), tl.constexpr(-256)  # the segments of a tile's positions past the row's end
_SHORT_ROW = 256  # up to this, a second loop costs more than the masks that it saves
_ALIGNMENT = tl.constexpr(16)  # of a span's start, for wide loads


class Tilings(NamedTuple):
    forward: dict[str, int]
    backward: dict[str, int]


def tilings_for(settings: Settings, width: int, is_biased: bool) -> Tilings:
    """The fastest on an H100."""
    size, is_long = settings.head_size, width > _SHORT_ROW and not is_biased
    both = {"BLOCK": 64, "LOOPS": 1 + is_long, "num_warps": 4, "num_stages": 3 if size <= 64 else 2}
    forward, backward = {"STEP": 64}, {"QUERIES": 32 if is_biased else 64, "KEYS": 64}
    if size > 128:  # more warps hold the sums
        both |= {"LOOPS": 1, "num_warps": 8, "num_stages": 1}
        forward, backward = {"STEP": 32}, {"QUERIES": 16, "KEYS": 64 if is_biased else 16}
    elif size == 128 and not is_long:
        forward = {"STEP": 32, "num_stages": 3}
    elif size <= 64 and is_long and width > 2 * _SHORT_ROW:
        forward["BLOCK"] = 128
    return Tilings(both | forward, both | backward)


@triton.jit
def _block_of(WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """This program's row and head, its block's number among those of all rows, and the block's first position."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    row, in_row = program // (BLOCKS * HEADS), BLOCKS - 1 - program % BLOCKS  # a causal row's longest work first
    return row.to(tl.int64), program // BLOCKS % HEADS, row * BLOCKS + in_row, in_row * BLOCK


@triton.jit
def _walk(span: tl.tensor, STEP: tl.constexpr, LOOPS: tl.constexpr) -> Any:
    """Where a span's steps begin, how many need a mask, the first that needs none, and how many those are."""
    begin = tl.load(span) // _ALIGNMENT * _ALIGNMENT
    first_clear, clear = 0, 0
    if LOOPS == 2:
        first_clear = tl.cdiv(tl.load(span + 2) - begin, STEP)
        clear = tl.maximum(0, (tl.load(span + 3) - begin) // STEP - first_clear)
    return begin, tl.cdiv(tl.load(span + 1) - begin, STEP) - clear, first_clear, clear


@triton.jit
def _positions(walk: tl.tuple, step: tl.tensor, STEP: tl.constexpr, CLEAR: tl.constexpr) -> tl.tensor:
    begin, _, first_clear, clear = walk
    step += first_clear if CLEAR else tl.where(step < first_clear, 0, clear)
    return tl.multiple_of(begin + step * STEP, _ALIGNMENT) + tl.arange(0, STEP)


@triton.jit
def _masked(
    scores: tl.tensor, gaps: tl.tensor, bias: tl.tensor, offsets: tl.tensor,
    WIDTH: tl.constexpr, REACH: tl.constexpr, SCALE: tl.constexpr, BIASED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Unscaled. `gaps` are the queries' places less the keys', and `offsets` the keys' positions less the queries'."""
    is_visible = gaps < REACH
    if BIASED:  # Triton would fold a plain sum into the matmul, which would then wait for these loads
        scores = tl.fma(tl.load(bias + (WIDTH - 1) + offsets, is_visible, 0.0), 1 / SCALE, scores)
    return tl.where(is_visible, scores, MASKED)


@triton.jit
def _along(line: tl.tensor, positions: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(line + positions, positions < WIDTH, 0)


@triton.jit
def _is_kept(own: tl.tensor, other: tl.tensor, WIDTH: tl.constexpr, THRESHOLD: tl.constexpr) -> tl.tensor:
    """`tensors.pair_mask`, from its terms."""
    own, other = own.to(tl.uint32)[:, None], other.to(tl.uint32)[None, :]
    return (own * other if WIDTH > _WIDEST_HASHED_ROW else mixed(own + other)) >= THRESHOLD


@triton.jit
def long_attention_forward(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, query_segments: tl.tensor, key_segments: tl.tensor,
    terms: tl.tensor, lookahead: tl.tensor, position_bias: tl.tensor, key_spans: tl.tensor, context: tl.tensor,
    log_totals: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    SCALE: tl.constexpr, GROUP: tl.constexpr, BIASED: tl.constexpr, REACH: tl.constexpr, LOOPS: tl.constexpr,
) -> None:  # fmt: skip
    HIDDEN: tl.constexpr = HEADS * SIZE
    KEY_SIZE: tl.constexpr = HIDDEN // GROUP
    TO_BASE_2: tl.constexpr = LOG2_E * SCALE
    row, head, block, block_start = _block_of(WIDTH, HEADS, BLOCK)
    queries, at_totals = block_start + tl.arange(0, BLOCK), (row * HEADS + head) * WIDTH
    at_values = row * WIDTH * KEY_STRIDE + KEY_STRIDE - KEY_SIZE + head // GROUP * SIZE
    query = load_head(first + row * WIDTH * QUERY_STRIDE + head * SIZE, queries, QUERY_STRIDE, WIDTH, SIZE)
    own = places(query_segments + row * WIDTH, queries, tl.load(lookahead), _NO_QUERY, WIDTH)
    own_terms = _along(terms + 2 * at_totals, queries, WIDTH) if THRESHOLD else 0
    bias = position_bias + head * 2 * WIDTH
    # The first visible key fades this total to 0. A query that sees none divides by it.
    largest, total = tl.full((BLOCK,), MASKED, tl.float32) * TO_BASE_2, tl.full((BLOCK,), 1.0, tl.float32)
    attended, walk = tl.zeros((BLOCK, SIZE), tl.float32), _walk(key_spans + 4 * block, STEP, LOOPS)
    for is_clear in tl.static_range(LOOPS):
        for step in range(walk[1 + 2 * is_clear]):
            keys = _positions(walk, step, STEP, is_clear)
            key = load_head(second + at_values - KEY_SIZE, keys, KEY_STRIDE, WIDTH, SIZE)
            value = load_head(third + at_values, keys, KEY_STRIDE, WIDTH, SIZE)
            scores = tl.dot(query, tl.trans(key))
            if not is_clear:
                gaps = own[:, None] - places(key_segments + row * WIDTH, keys, 0, _NO_KEY, WIDTH)[None, :]
                scores = _masked(scores, gaps, bias, keys[None, :] - queries[:, None], WIDTH, REACH, SCALE, BIASED)
            raised = tl.maximum(largest, tl.max(scores, 1) * TO_BASE_2)
            fading, weights = tl.exp2(largest - raised), tl.exp2(scores * TO_BASE_2 - raised[:, None])
            largest, total = raised, total * fading + tl.sum(weights, 1)
            if THRESHOLD:
                key_terms = _along(terms + 2 * at_totals + WIDTH, keys, WIDTH)
                weights = tl.where(_is_kept(own_terms, key_terms, WIDTH, THRESHOLD), weights, 0.0)
            attended = tl.dot(weights.to(value.dtype), value, attended * fading[:, None])
    attended *= (KEEP_SCALE / total)[:, None]
    store_head(context + row * WIDTH * HIDDEN + head * SIZE, queries, attended, HIDDEN, WIDTH, SIZE)
    # With no visible key, any finite total keeps the masked scores' probabilities at 0 on the way back.
    log_total = tl.where(largest < MASKED * TO_BASE_2 / 2, 0.0, largest + tl.log2(total))
    tl.store(log_totals + at_totals + queries, log_total, queries < WIDTH)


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
    first: tl.tensor, second: tl.tensor, third: tl.tensor, query_segments: tl.tensor, key_segments: tl.tensor,
    terms: tl.tensor, lookahead: tl.tensor, position_bias: tl.tensor, key_spans: tl.tensor, query_spans: tl.tensor,
    log_totals: tl.tensor, overlaps: tl.tensor, upstream: tl.tensor, gammas: tl.tensor, waves: tl.tensor,
    amax: tl.tensor, entries: tl.tensor, d_first: tl.tensor, d_second: tl.tensor, partial_sums: tl.tensor,
    partial_d_bias: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr,
    KEEP_SCALE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BIASED: tl.constexpr, REACH: tl.constexpr,
    LOOPS: tl.constexpr, SUM: tl.constexpr, TURNED: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    """A block is taken as keys and then as queries. That scores each pair twice, but needs no atomic sums, whose
    order would differ from run to run. Dropout's scale is left to the end, so `overlaps` come divided by it.

    Where heads come in groups, the keys and each head of queries have a program of their own.
    """
    HIDDEN: tl.constexpr = HEADS * SIZE
    KEY_SIZE: tl.constexpr = HIDDEN // GROUP
    TO_BASE_2: tl.constexpr = LOG2_E * SCALE
    PARTS: tl.constexpr = 1 + GROUP if GROUP > 1 else 1
    row, task, block, block_start = _block_of(WIDTH, HEADS // GROUP * PARTS, BLOCK)
    kv_head, part = task // PARTS, task % PARTS
    positions, ahead = block_start + tl.arange(0, BLOCK), tl.load(lookahead)
    at_values = row * WIDTH * KEY_STRIDE + KEY_STRIDE - KEY_SIZE + kv_head * SIZE
    sums, waves = partial_sums + block * (HIDDEN + 2 * KEY_SIZE), waves + row * WIDTH * SIZE
    d_keys_and_values, query_scale, key_scale = gradient_targets(
        d_first, d_second, amax, entries, QUERY_STRIDE > HIDDEN
    )

    if part == 0:  # as keys, where scores are [keys, queries], so that their gradients need no transpose
        own_key = load_head(second + at_values - KEY_SIZE, positions, KEY_STRIDE, WIDTH, SIZE)
        own_value = load_head(third + at_values, positions, KEY_STRIDE, WIDTH, SIZE)
        own = places(key_segments + row * WIDTH, positions, 0, _NO_KEY, WIDTH)
        d_key, d_value = tl.zeros((BLOCK, SIZE), tl.float32), tl.zeros((BLOCK, SIZE), tl.float32)
        walk = _walk(query_spans + 4 * block, QUERIES, LOOPS)
        own_terms = _along(terms + (2 * (row * HEADS + kv_head) + 1) * WIDTH, positions, WIDTH) if THRESHOLD else 0
        for is_clear in tl.static_range(LOOPS):
            for step in range(GROUP * walk[1 + 2 * is_clear]):  # as one loop, the next head's loads start early too
                head, queries = kv_head * GROUP + step % GROUP, _positions(walk, step // GROUP, QUERIES, is_clear)
                at_totals, bias = (row * HEADS + head) * WIDTH, position_bias + head * 2 * WIDTH
                query = load_head(first + row * WIDTH * QUERY_STRIDE + head * SIZE, queries, QUERY_STRIDE, WIDTH, SIZE)
                d_context = load_head(upstream + row * WIDTH * HIDDEN + head * SIZE, queries, HIDDEN, WIDTH, SIZE)
                scores = tl.dot(own_key, tl.trans(query))
                if not is_clear:
                    theirs = places(query_segments + row * WIDTH, queries, ahead, _NO_QUERY, WIDTH)
                    gaps, offsets = theirs[None, :] - own[:, None], positions[:, None] - queries[None, :]
                    scores = _masked(scores, gaps, bias, offsets, WIDTH, REACH, SCALE, BIASED)
                probabilities = tl.exp2(scores * TO_BASE_2 - _along(log_totals + at_totals, queries, WIDTH)[None, :])
                weights = probabilities
                if THRESHOLD:
                    if GROUP > 1:
                        own_terms = _along(terms + 2 * at_totals + WIDTH, positions, WIDTH)
                    kept = _is_kept(own_terms, _along(terms + 2 * at_totals, queries, WIDTH), WIDTH, THRESHOLD)
                    weights = tl.where(kept, probabilities, 0.0)
                d_value = tl.dot(weights.to(query.dtype), d_context, d_value)
                d_scores = weights * tl.dot(own_value, tl.trans(d_context))
                d_scores -= probabilities * _along(overlaps + at_totals, queries, WIDTH)[None, :]
                d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
        d_key, d_value, at_keys = d_key * (KEEP_SCALE * SCALE), d_value * KEEP_SCALE, at_values - KEY_SIZE
        store_head(d_keys_and_values + at_values, positions, d_value * key_scale, KEY_STRIDE, WIDTH, SIZE)
        if TURNED:
            store_turned_back(
                d_first + at_keys, positions, d_key, key_scale, third + at_keys, waves, gammas + SIZE,
                sums + HIDDEN + kv_head * SIZE, KEY_STRIDE, WIDTH, EPSILON,
            )  # fmt: skip
        else:
            store_head(d_keys_and_values + at_keys, positions, d_key * key_scale, KEY_STRIDE, WIDTH, SIZE)
        if SUM:
            key_sums = sums + HIDDEN + kv_head * SIZE + tl.arange(0, SIZE)
            tl.store(key_sums, 0.0)  # the keys' bias moves all of a query's scores alike
            tl.store(key_sums + KEY_SIZE, tl.sum(d_value, 0))
        if GROUP > 1:
            return

    # As queries. In square tiles, the upper diagonals of one are the lower diagonals of the next.
    own = places(query_segments + row * WIDTH, positions, ahead, _NO_QUERY, WIDTH)
    walk = _walk(key_spans + 4 * block, KEYS, LOOPS)
    head = kv_head * GROUP + tl.maximum(part - 1, 0)
    at_queries, at_totals = row * WIDTH * QUERY_STRIDE + head * SIZE, (row * HEADS + head) * WIDTH
    own_query = load_head(first + at_queries, positions, QUERY_STRIDE, WIDTH, SIZE)
    own_d_context = load_head(upstream + row * WIDTH * HIDDEN + head * SIZE, positions, HIDDEN, WIDTH, SIZE)
    log_total = _along(log_totals + at_totals, positions, WIDTH)
    overlap = _along(overlaps + at_totals, positions, WIDTH)
    own_terms = _along(terms + 2 * at_totals, positions, WIDTH) if THRESHOLD else 0
    d_query, carried = tl.zeros((BLOCK, SIZE), tl.float32), tl.zeros((BLOCK,), tl.float32)
    d_bias = partial_d_bias + (block.to(tl.int64) * HEADS + head) * 2 * WIDTH
    lowest_diagonal = walk[0] - block_start - BLOCK + WIDTH - 1
    diagonal = lowest_diagonal
    for is_clear in tl.static_range(LOOPS):
        for step in range(walk[1 + 2 * is_clear]):
            keys = _positions(walk, step, KEYS, is_clear)
            key = load_head(second + at_values - KEY_SIZE, keys, KEY_STRIDE, WIDTH, SIZE)
            value = load_head(third + at_values, keys, KEY_STRIDE, WIDTH, SIZE)
            scores, d_weights = tl.dot(own_query, tl.trans(key)), tl.dot(own_d_context, tl.trans(value))
            if not is_clear:
                gaps = own[:, None] - places(key_segments + row * WIDTH, keys, 0, _NO_KEY, WIDTH)[None, :]
                bias, offsets = position_bias + head * 2 * WIDTH, keys[None, :] - positions[:, None]
                scores = _masked(scores, gaps, bias, offsets, WIDTH, REACH, SCALE, BIASED)
            if THRESHOLD:
                key_terms = _along(terms + 2 * at_totals + WIDTH, keys, WIDTH)
                d_weights = tl.where(_is_kept(own_terms, key_terms, WIDTH, THRESHOLD), d_weights, 0.0)
            d_scores = tl.exp2(scores * TO_BASE_2 - log_total[:, None]) * (d_weights - overlap[:, None])
            d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
            if BIASED:
                lower, upper = _diagonal_sums(d_scores * KEEP_SCALE, BLOCK)
                _store_in_line(d_bias, diagonal, carried + lower, WIDTH)
                carried, diagonal = upper, diagonal + BLOCK
    d_query *= KEEP_SCALE * SCALE
    if TURNED:
        store_turned_back(
            d_first + at_queries, positions, d_query, query_scale, third + at_queries, waves, gammas,
            sums + head * SIZE, QUERY_STRIDE, WIDTH, EPSILON,
        )  # fmt: skip
    else:
        store_head(d_first + at_queries, positions, d_query * query_scale, QUERY_STRIDE, WIDTH, SIZE)
    if SUM:
        tl.store(sums + head * SIZE + tl.arange(0, SIZE), tl.sum(d_query, 0))
    if BIASED:
        _store_in_line(d_bias, diagonal, carried, WIDTH)
        for start in range(0, 2 * WIDTH, 4 * BLOCK):
            at = start + tl.arange(0, 4 * BLOCK)
            tl.store(d_bias + at, 0.0, (at < 2 * WIDTH) & ((at < lowest_diagonal) | (at >= diagonal + BLOCK)))


class Operands(NamedTuple):
    projections: Sequence[Tensor]
    values: Tensor  # laid out as the last of those, which it is, unless `rotary.forward` left its values out
    labels: Sequence[Tensor]  # both sides' segments, and dropout's `pair_terms`
    bias: Tensor | None


def forward(settings: Settings, tiling: dict[str, int], operands: Operands, key_spans: Tensor) -> Launch:
    """Gives the context and the softmax's log totals."""
    programs, inputs = _blocks(operands, tiling) * settings.heads, (*_inputs(settings, operands), key_spans)
    outputs = results_of(settings, operands.projections)
    return Launch(long_attention_forward, programs, inputs, outputs, _constants(settings, operands) | tiling)


def backward(
    settings: Settings,
    tiling: dict[str, int],
    operands: Operands,
    others: Sequence[Tensor],
    turning: Sequence[Tensor | None],
    fp8: Fp8Outputs | None,
) -> Launch:
    """As `attention.backward`, and also gives partial sums of the position bias's gradient.

    `others` are the keys' and the queries' spans, the log totals, the context's overlap with its gradient, and that.
    `turning` is the gammas and the waves that `rotary.forward` was given. The gradient is then that of its input, and
    where the queries' and the keys' biases would have their partial sums, each head has its gamma's.
    """
    blocks, turning = _blocks(operands, tiling), [others[2] if x is None else x for x in turning]
    d_bias = Shaped((1,) if operands.bias is None else (blocks, *operands.bias.shape), "float32")
    own = {"SUM": settings.sums_biases, "TURNED": settings.is_turned, "EPSILON": settings.epsilon}
    return Launch(
        long_attention_backward,
        blocks * (settings.kv_heads + settings.heads * (settings.heads > settings.kv_heads)),
        (*_inputs(settings, operands), *others, *turning, *scale_inputs(fp8)),
        (*gradient_outputs(settings, operands.projections, blocks, fp8), d_bias),
        _constants(settings, operands) | tiling | own,
    )


def _blocks(operands: Operands, tiling: dict[str, int]) -> int:
    rows, width, _ = operands.values.shape
    return rows * triton.cdiv(width, tiling["BLOCK"])


def _constants(settings: Settings, operands: Operands) -> dict[str, Any]:
    own = {"BIASED": operands.bias is not None, "REACH": settings.window or 2 * operands.values.shape[1]}
    return layout_constants(settings, operands.projections) | own


def _inputs(settings: Settings, operands: Operands) -> tuple[Tensor, ...]:
    """An input that the kernel will not read still needs some buffer."""
    projections, values, labels, bias = operands
    lookahead = integers(0 if settings.causal else values.shape[1])
    return projections[0], projections[-1], values, *labels, lookahead, labels[0] if bias is None else bias
