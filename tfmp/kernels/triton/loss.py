"""One kernel that turns 16-bit logits into losses and their gradient."""

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, scale_inputs, shaped_for
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import LOG2_E, Launch, Shaped

_LARGEST_CHUNK, _MOST_WARPS = 32768, 32


@triton.jit
def loss_and_gradient(
    logits: tl.tensor, labels: tl.tensor, token_weights: tl.tensor, amax: tl.tensor, entry: tl.tensor,
    losses: tl.tensor, d_logits: tl.tensor,
    VOCABULARY: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, THREADS: tl.constexpr,
    SMOOTHING: tl.constexpr,
) -> None:  # fmt: skip
    """One token a program. Its second pass over the logits goes backwards, so that the cache serves most of it."""
    token = tl.program_id(0).to(tl.int64)
    row, label, weight = logits + token * PADDED, tl.load(labels + token), tl.load(token_weights + token)
    of_label, scaled_weight = tl.load(row + label).to(tl.float32), weight * scale_for(d_logits, amax, entry)
    # Each thread keeps its own running softmax, in base 2, so that the loop waits for no other.
    offsets = tl.arange(0, CHUNK // (8 * THREADS))[:, None, None] * THREADS + tl.arange(0, THREADS)[None, :, None]
    offsets = offsets * 8 + tl.arange(0, 8)[None, None, :]
    largest, totals = tl.full((THREADS,), -1e30, tl.float32), tl.zeros((THREADS,), tl.float32)
    logit_sums = totals
    for start in range(0, VOCABULARY, CHUNK):
        x = tl.load(row + start + offsets, start + offsets < PADDED, 0.0, eviction_policy="evict_last").to(tl.float32)
        logit_sums += tl.sum(tl.sum(tl.where(start + offsets < VOCABULARY, x, 0.0), 2), 0)
        if VOCABULARY % CHUNK:
            x = tl.where(start + offsets < VOCABULARY, x, -(2.0**100))
        larger = tl.maximum(largest, tl.max(tl.max(x, 2), 0) * LOG2_E)
        totals = totals * tl.exp2(largest - larger) + tl.sum(tl.sum(tl.exp2(x * LOG2_E - larger[None, :, None]), 2), 0)
        largest = larger
    log_total = tl.max(largest)
    log_total += tl.log2(tl.sum(totals * tl.exp2(largest - log_total)))
    wanted_sum = (1 - SMOOTHING) * of_label
    if SMOOTHING > 0:
        wanted_sum += SMOOTHING / VOCABULARY * tl.sum(logit_sums)
    tl.store(losses + token, (log_total / LOG2_E - wanted_sum) * weight)
    CHUNKS: tl.constexpr = (PADDED + CHUNK - 1) // CHUNK
    for chunk in range(CHUNKS):
        ids = (CHUNKS - 1 - chunk) * CHUNK + tl.arange(0, CHUNK)
        x = tl.load(row + ids, ids < PADDED, 0.0, eviction_policy="evict_first").to(tl.float32)
        d_x = (tl.exp2(x * LOG2_E - log_total) - SMOOTHING / VOCABULARY) * scaled_weight
        if VOCABULARY < PADDED:
            d_x = tl.where(ids < VOCABULARY, d_x, 0.0)
        d_x = d_x.to(d_logits.dtype.element_ty)
        tl.store(d_logits + token * PADDED + ids, d_x, ids < PADDED, eviction_policy="evict_first")
    tl.debug_barrier()  # another thread may have written the label's place
    d_label = tl.exp2(of_label * LOG2_E - log_total) - SMOOTHING / VOCABULARY - (1 - SMOOTHING)
    tl.store(d_logits + token * PADDED + label, (d_label * scaled_weight).to(d_logits.dtype.element_ty))


def forward_and_backward(
    logits: Tensor,
    labels: Tensor,
    token_weights: Tensor,
    vocab_size: int,
    smoothing: float,
    fp8: Fp8Outputs | None = None,
) -> Launch:
    """Gives each token's weighted loss, and the gradient of their sum, which may be in fp8."""
    tokens, padded = logits.shape
    chunk = min(_LARGEST_CHUNK, max(512, triton.next_power_of_2(padded) // 2))
    warps = min(_MOST_WARPS, chunk // 512)
    constants = {"VOCABULARY": vocab_size, "PADDED": padded, "SMOOTHING": smoothing, "CHUNK": chunk}
    constants |= {"THREADS": 32 * warps, "num_warps": warps}
    outputs = (Shaped((tokens,), "float32"), shaped_for(logits, fp8))
    return Launch(loss_and_gradient, tokens, (logits, labels, token_weights, *scale_inputs(fp8)), outputs, constants)
