"""Attention over a short packed row as one kernel each way, with the mask and dropout inside.

A program holds all of a head's keys, so there is no running softmax. It reads and writes the projections
where the matmuls leave them, so nothing is transposed or concatenated. It does not skip the blocks that the
mask hides: in rows this short, that saves the gradient at most 1% of a step on an H100. A program that stays
for more rows is no faster at 128 tokens.

The queries start each token of `first`, and the keys and then the values end each token of `second`, which may be
the same buffer. A GROUP of query heads shares a head of keys and values. On the way back one program takes the whole
group, so that their gradients need no atomic sums.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, scale_inputs, shaped_for
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import LOG2_E, Launch, Noise, Shaped, integers, is_kept

WIDEST_ROW, WIDEST_HEAD = 128, 64  # more keys than this do not fit in a program's registers
FORWARD_TILING = {"QUERIES": 64, "num_warps": 4, "num_stages": 1}
BACKWARD_TILING = {"QUERIES": 16, "num_warps": 4, "num_stages": 3}  # small enough for two on a multiprocessor
SHORT_BACKWARD_TILING = {"QUERIES": 32, "num_warps": 4, "num_stages": 1}  # for a row that is one step
MASKED = tl.constexpr(-(2.0**100))  # a power of two, so that scaling it rounds nothing


@triton.jit
def load_head(
    start: tl.tensor, positions: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(start + positions[:, None] * stride + tl.arange(0, SIZE)[None, :], positions[:, None] < WIDTH, 0.0)


@triton.jit
def store_head(
    start: tl.tensor, positions: tl.tensor, tile: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> None:
    pointers = start + positions[:, None] * stride + tl.arange(0, SIZE)[None, :]
    tl.store(pointers, tile.to(start.dtype.element_ty), positions[:, None] < WIDTH)


@triton.jit
def places(
    segments: tl.tensor, positions: tl.tensor, ahead: tl.tensor, NONE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Sets segments far apart on a line, so that one comparison tests both the segment and the order.

    A query sees the keys from its own place back to less than 2 * WIDTH before it.
    """
    return (tl.load(segments + positions, positions < WIDTH, NONE) * 4 * WIDTH + positions + ahead).to(tl.uint32)


@triton.jit
def gradient_targets(
    d_first: tl.tensor, d_second: tl.tensor, amax: tl.tensor, entries: tl.tensor, IS_ONE_TENSOR: tl.constexpr
) -> Any:
    """Where the keys' and values' gradients go, which may be with the queries', and both scales."""
    query_scale = scale_for(d_first, amax, entries)
    if IS_ONE_TENSOR:
        target, key_scale = d_first, query_scale
    else:
        target, key_scale = d_second, scale_for(d_second, amax, entries + 1)
    return target, query_scale, key_scale


@triton.jit
def attention_forward(
    first: tl.tensor, second: tl.tensor, query_segments: tl.tensor, key_segments: tl.tensor, row_keys: tl.tensor,
    site_and_lookahead: tl.tensor, context: tl.tensor, log_totals: tl.tensor,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    SCALE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + QUERIES - 1) // QUERIES
    HIDDEN: tl.constexpr = HEADS * SIZE
    KEY_SIZE: tl.constexpr = HIDDEN // GROUP
    site, lookahead = tl.load(site_and_lookahead), tl.load(site_and_lookahead + 1)
    program = tl.program_id(0)
    head, row = program // BLOCKS % HEADS, (program // (BLOCKS * HEADS)).to(tl.int64)
    queries, keys = program % BLOCKS * QUERIES + tl.arange(0, QUERIES), tl.arange(0, KEYS)
    values_start = second + row * WIDTH * KEY_STRIDE + KEY_STRIDE - KEY_SIZE + head // GROUP * SIZE
    query = load_head(first + row * WIDTH * QUERY_STRIDE + head * SIZE, queries, QUERY_STRIDE, WIDTH, SIZE)
    key = load_head(values_start - KEY_SIZE, keys, KEY_STRIDE, WIDTH, SIZE)
    value = load_head(values_start, keys, KEY_STRIDE, WIDTH, SIZE)
    row_key = tl.load(row_keys + row)
    own = places(query_segments + row * WIDTH, queries, lookahead, -4, WIDTH)
    theirs = places(key_segments + row * WIDTH, keys, 0, -8, WIDTH)

    scores = tl.dot(query, tl.trans(key))
    scores = tl.where(own[:, None] - theirs[None, :] < 2 * WIDTH, scores, MASKED)
    largest = tl.max(scores, 1) * (LOG2_E * SCALE)
    weights = tl.exp2(scores * (LOG2_E * SCALE) - largest[:, None])
    total = tl.sum(weights, 1)
    if THRESHOLD:
        elements = (head * WIDTH + queries[:, None]) * WIDTH
        weights = tl.where(is_kept(row_key, site, elements, keys[None, :], THRESHOLD), weights, 0.0)
    attended = tl.dot(weights.to(value.dtype), value) * (KEEP_SCALE / total)[:, None]
    store_head(context + row * WIDTH * HIDDEN + head * SIZE, queries, attended, HIDDEN, WIDTH, SIZE)
    tl.store(log_totals + (row * HEADS + head) * WIDTH + queries, largest + tl.log2(total), queries < WIDTH)


@triton.jit
def attention_backward(
    first: tl.tensor, second: tl.tensor, query_segments: tl.tensor, key_segments: tl.tensor, row_keys: tl.tensor,
    site_and_lookahead: tl.tensor, context: tl.tensor, log_totals: tl.tensor, upstream: tl.tensor, amax: tl.tensor,
    entries: tl.tensor, d_first: tl.tensor, d_second: tl.tensor, partial_sums: tl.tensor,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    SCALE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are [keys, queries] here, so that the keys' and values' gradients need no transpose."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    KEY_SIZE: tl.constexpr = HIDDEN // GROUP
    ALL_THREE: tl.constexpr = HIDDEN + 2 * KEY_SIZE
    site, lookahead = tl.load(site_and_lookahead), tl.load(site_and_lookahead + 1)
    kv_head, row = tl.program_id(0) % (HEADS // GROUP), (tl.program_id(0) // (HEADS // GROUP)).to(tl.int64)
    keys = tl.arange(0, KEYS)
    at_group = row * WIDTH * QUERY_STRIDE + kv_head * (GROUP * SIZE)
    at_values = row * WIDTH * KEY_STRIDE + KEY_STRIDE - KEY_SIZE + kv_head * SIZE
    at_group_context = row * WIDTH * HIDDEN + kv_head * (GROUP * SIZE)
    key = load_head(second + at_values - KEY_SIZE, keys, KEY_STRIDE, WIDTH, SIZE)
    value = load_head(second + at_values, keys, KEY_STRIDE, WIDTH, SIZE)
    theirs = places(key_segments + row * WIDTH, keys, 0, -8, WIDTH)
    row_key = tl.load(row_keys + row)
    d_keys_and_values, query_scale, key_scale = gradient_targets(
        d_first, d_second, amax, entries, QUERY_STRIDE > HIDDEN
    )
    d_key, d_value = tl.zeros((KEYS, SIZE), tl.float32), tl.zeros((KEYS, SIZE), tl.float32)
    d_queries = tl.zeros((SIZE, QUERIES), tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        at_queries, at_context = at_group + member * SIZE, at_group_context + member * SIZE
        for start in range(0, WIDTH, QUERIES):
            queries = start + tl.arange(0, QUERIES)
            query = load_head(first + at_queries, queries, QUERY_STRIDE, WIDTH, SIZE)
            d_context = load_head(upstream + at_context, queries, HIDDEN, WIDTH, SIZE)
            attended = load_head(context + at_context, queries, HIDDEN, WIDTH, SIZE)
            overlap = tl.sum(d_context.to(tl.float32) * attended.to(tl.float32), 1)
            log_total = tl.load(log_totals + (row * HEADS + head) * WIDTH + queries, queries < WIDTH, 0.0)
            own = places(query_segments + row * WIDTH, queries, lookahead, -4, WIDTH)

            scores = tl.dot(key, tl.trans(query)) * (LOG2_E * SCALE) - log_total[None, :]
            probabilities = tl.exp2(tl.where(own[None, :] - theirs[:, None] < 2 * WIDTH, scores, MASKED))
            weights = probabilities
            if THRESHOLD:
                kept = is_kept(row_key, site, (head * WIDTH + queries[None, :]) * WIDTH, keys[:, None], THRESHOLD)
                weights = tl.where(kept, probabilities * KEEP_SCALE, 0.0)
            d_value = tl.dot(weights.to(value.dtype), d_context, d_value)
            d_scores = (weights * tl.dot(value, tl.trans(d_context)) - probabilities * overlap[None, :]).to(key.dtype)
            d_key = tl.dot(d_scores, query, d_key)
            d_query = tl.dot(tl.trans(key), d_scores) * SCALE
            d_queries += d_query
            store_head(d_first + at_queries, queries, tl.trans(d_query * query_scale), QUERY_STRIDE, WIDTH, SIZE)
        if GROUP > 1:
            tl.store(partial_sums + row * ALL_THREE + head * SIZE + tl.arange(0, SIZE), tl.sum(d_queries, 1))
            d_queries = tl.zeros((SIZE, QUERIES), tl.float32)
    store_head(d_keys_and_values + at_values - KEY_SIZE, keys, d_key * (SCALE * key_scale), KEY_STRIDE, WIDTH, SIZE)
    store_head(d_keys_and_values + at_values, keys, d_value * key_scale, KEY_STRIDE, WIDTH, SIZE)
    sums = partial_sums + row * ALL_THREE + kv_head * SIZE + tl.arange(0, SIZE)
    if GROUP == 1:
        tl.store(sums, tl.sum(d_queries, 1))
    tl.store(sums + HIDDEN, 0.0)  # the keys' bias moves all of a query's scores alike
    tl.store(sums + HIDDEN + KEY_SIZE, tl.sum(d_value, 0))


class Settings(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool
    noise: Noise
    window: int | None = None  # from here on, they are for `long_attention` alone
    sums_biases: bool = True
    is_turned: bool = False  # by rotary positions
    epsilon: float = 0.0  # of the norms that come before those, or 0 where there are none

    @property
    def all_three(self) -> int:
        """The width of the queries, the keys and the values together."""
        return (self.heads + 2 * self.kv_heads) * self.head_size


def forward(settings: Settings, projections: Sequence[Tensor], labels: Sequence[Tensor]) -> Launch:
    """Gives the context and the softmax's log totals. `labels` are both sides' segments and the rows' keys."""
    constants, (rows, width, _) = _constants(settings, projections, FORWARD_TILING), projections[0].shape
    programs = rows * settings.heads * triton.cdiv(width, constants["QUERIES"])
    inputs = inputs_of(settings, projections, labels)
    return Launch(attention_forward, programs, inputs, results_of(settings, projections), constants)


def backward(
    settings: Settings,
    projections: Sequence[Tensor],
    labels: Sequence[Tensor],
    results: Sequence[Tensor],
    upstream: Tensor,
    fp8: Fp8Outputs | None,
) -> Launch:
    """Gives two gradients, which may be in fp8, and partial sums of the biases'. One buffer uses the first."""
    rows, width, _ = upstream.shape
    return Launch(
        attention_backward,
        rows * settings.kv_heads,
        (*inputs_of(settings, projections, labels), *results, upstream, *scale_inputs(fp8)),
        gradient_outputs(settings, projections, rows, fp8),
        _constants(settings, projections, BACKWARD_TILING if width > 32 else SHORT_BACKWARD_TILING),
    )


def _constants(settings: Settings, projections: Sequence[Tensor], tiling: dict[str, int]) -> dict[str, Any]:
    keys = max(16, triton.next_power_of_2(projections[0].shape[1]))
    return layout_constants(settings, projections) | tiling | {"KEYS": keys, "QUERIES": min(keys, tiling["QUERIES"])}


def layout_constants(settings: Settings, projections: Sequence[Tensor]) -> dict[str, Any]:
    return {
        **settings.noise.constants(),
        "WIDTH": projections[0].shape[1],
        "HEADS": settings.heads,
        "SCALE": settings.scale,
        "GROUP": settings.heads // settings.kv_heads,
        "SIZE": settings.head_size,
        "QUERY_STRIDE": projections[0].shape[2],
        "KEY_STRIDE": projections[-1].shape[2],
    }


def results_of(settings: Settings, projections: Sequence[Tensor]) -> tuple[Shaped, Shaped]:
    rows, width, _ = projections[0].shape
    context = Shaped((rows, width, settings.heads * settings.head_size), projections[0].dtype.name)
    return context, Shaped((rows, settings.heads, width), "float32")


def gradient_outputs(
    settings: Settings, projections: Sequence[Tensor], partial_sums: int, fp8: Fp8Outputs | None
) -> tuple[Shaped, ...]:
    unused = [Shaped((1,), projections[0].dtype.name)] * (2 - len(projections))
    gradients = [shaped_for(projection, fp8) for projection in projections]
    return *gradients, *unused, Shaped((partial_sums, settings.all_three), "float32")


def inputs_of(settings: Settings, projections: Sequence[Tensor], labels: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Causality is no constant, so that the encoder and the decoder share their compiled kernels."""
    first, second = projections[0], projections[-1]
    return first, second, *labels, integers(settings.noise.site, 0 if settings.causal else first.shape[1])
