"""One kernel that turns 16-bit logits into losses and their gradient."""

from typing import Any

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, scale_inputs, shaped_for
from tfmp.kernels.interface import LossTerms, Tensor
from tfmp.kernels.triton.launch import LOG2_E, Launch, Shaped

_LARGEST_CHUNK, _MOST_WARPS = 32768, 32


@triton.jit
def _softmax_step(x: tl.tensor, largest: tl.tensor) -> Any:
    """Each thread keeps its own running softmax, in base 2, so that the loop waits for no other."""
    larger = tl.maximum(largest, tl.max(tl.max(x, 2), 0) * LOG2_E)
    return larger, tl.exp2(largest - larger), tl.exp2(x * LOG2_E - larger[None, :, None])


@triton.jit
def _by_thread(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def _log_total(largest: tl.tensor, totals: tl.tensor) -> tl.tensor:
    return tl.max(largest) + tl.log2(tl.sum(totals * tl.exp2(largest - tl.max(largest))))


@triton.jit
def _logits(row: tl.tensor, ids: tl.tensor, PADDED: tl.constexpr, EVICTION: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < PADDED, 0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def _real(x: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.where(ids < VOCABULARY, x, -(2.0**100)) if VOCABULARY % CHUNK else x


@triton.jit
def loss_and_gradient(
    logits: tl.tensor, labels: tl.tensor, token_weights: tl.tensor, amax: tl.tensor, entry: tl.tensor,
    losses: tl.tensor, d_logits: tl.tensor,
    VOCABULARY: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, THREADS: tl.constexpr,
    SMOOTHING: tl.constexpr, RDROP: tl.constexpr,
) -> None:  # fmt: skip
    """One token a program. Its second pass over the logits goes backwards, so that the cache serves most of it.

    With R-Drop, neighbours are twins. Each log total is added to one's divergence and taken from the other's, so the
    gaps between their logits suffice.
    """
    token = tl.program_id(0).to(tl.int64)
    row, twin_row = logits + token * PADDED, logits + (token ^ 1) * PADDED
    label, weight = tl.load(labels + token), tl.load(token_weights + token)
    of_label, scaled_weight = tl.load(row + label).to(tl.float32), weight * scale_for(d_logits, amax, entry)
    offsets = tl.arange(0, CHUNK // (8 * THREADS))[:, None, None] * THREADS + tl.arange(0, THREADS)[None, :, None]
    offsets = offsets * 8 + tl.arange(0, 8)[None, None, :]
    largest, totals = tl.full((THREADS,), -1e30, tl.float32), tl.zeros((THREADS,), tl.float32)
    logit_sums, twin_largest, twin_totals, gaps = totals, largest, totals, totals
    for start in range(0, VOCABULARY, CHUNK):
        x = _logits(row, start + offsets, PADDED, "evict_last")
        logit_sums += _by_thread(tl.where(start + offsets < VOCABULARY, x, 0.0))
        largest, fading, shares = _softmax_step(_real(x, start + offsets, VOCABULARY, CHUNK), largest)
        totals = totals * fading + _by_thread(shares)
        if RDROP > 0:
            twin = _logits(twin_row, start + offsets, PADDED, "evict_last")
            gaps = gaps * fading + _by_thread(shares * (x - twin))
            twin_largest, fading, shares = _softmax_step(_real(twin, start + offsets, VOCABULARY, CHUNK), twin_largest)
            twin_totals = twin_totals * fading + _by_thread(shares)
    log_total = _log_total(largest, totals)
    loss = log_total / LOG2_E - (1 - SMOOTHING) * of_label
    if SMOOTHING > 0:
        loss -= SMOOTHING / VOCABULARY * tl.sum(logit_sums)
    twin_softmax = log_total, log_total
    if RDROP > 0:
        twin_softmax = _log_total(twin_largest, twin_totals), tl.sum(gaps * tl.exp2(largest - log_total))
        loss += RDROP * twin_softmax[1]
    tl.store(losses + token, loss * weight)
    CHUNKS: tl.constexpr = (PADDED + CHUNK - 1) // CHUNK
    for chunk in range(CHUNKS):
        ids = (CHUNKS - 1 - chunk) * CHUNK + tl.arange(0, CHUNK)
        d_x = (
            _slope(row, twin_row, ids, log_total, twin_softmax, PADDED, RDROP) - SMOOTHING / VOCABULARY
        ) * scaled_weight
        if VOCABULARY < PADDED:
            d_x = tl.where(ids < VOCABULARY, d_x, 0.0)
        d_x = d_x.to(d_logits.dtype.element_ty)
        tl.store(d_logits + token * PADDED + ids, d_x, ids < PADDED, eviction_policy="evict_first")
    tl.debug_barrier()  # another thread may have written the label's place
    d_label = _slope(row, twin_row, label, log_total, twin_softmax, PADDED, RDROP)
    d_label -= SMOOTHING / VOCABULARY + 1 - SMOOTHING
    tl.store(d_logits + token * PADDED + label, (d_label * scaled_weight).to(d_logits.dtype.element_ty))


@triton.jit
def _slope(
    row: tl.tensor, twin_row: tl.tensor, ids: tl.tensor, log_total: tl.tensor, twin_softmax: tl.tuple,
    PADDED: tl.constexpr, RDROP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the log total and of both twins' divergences. `twin_softmax` is its log total, and the mean gap."""
    x = _logits(row, ids, PADDED, "evict_first")
    slope = tl.exp2(x * LOG2_E - log_total)
    if RDROP > 0:
        twin = _logits(twin_row, ids, PADDED, "evict_first")
        slope += RDROP * (slope * (1 - twin_softmax[1] + x - twin) - tl.exp2(twin * LOG2_E - twin_softmax[0]))
    return slope


def forward_and_backward(
    logits: Tensor,
    labels: Tensor,
    token_weights: Tensor,
    vocab_size: int,
    terms: LossTerms,
    fp8: Fp8Outputs | None = None,
) -> Launch:
    """Gives each token's weighted loss, and the gradient of their sum, which may be in fp8."""
    tokens, padded = logits.shape
    chunk = min(_LARGEST_CHUNK // (2 if terms.rdrop_weight else 1), max(512, triton.next_power_of_2(padded) // 2))
    warps = min(_MOST_WARPS, chunk // 512)
    constants = {"VOCABULARY": vocab_size, "PADDED": padded, "SMOOTHING": terms.smoothing, "RDROP": terms.rdrop_weight}
    constants |= {"CHUNK": chunk, "THREADS": 32 * warps, "num_warps": warps}
    outputs = (Shaped((tokens,), "float32"), shaped_for(logits, fp8))
    return Launch(loss_and_gradient, tokens, (logits, labels, token_weights, *scale_inputs(fp8)), outputs, constants)
