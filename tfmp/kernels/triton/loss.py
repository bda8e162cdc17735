"""One kernel that turns 16-bit logits into losses and their gradient."""

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, scale_inputs, shaped_for
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Shaped

TILING = {"CHUNK": 8192, "num_warps": 16}


@triton.jit
def loss_and_gradient(
    logits: tl.tensor, labels: tl.tensor, token_weights: tl.tensor, amax: tl.tensor, entry: tl.tensor,
    losses: tl.tensor, d_logits: tl.tensor,
    VOCABULARY: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, SMOOTHING: tl.constexpr,
) -> None:  # fmt: skip
    """One token a program. Its second pass over the logits is served by the cache."""
    token = tl.program_id(0).to(tl.int64)
    row, label, weight = logits + token * PADDED, tl.load(labels + token), tl.load(token_weights + token)
    scaled_weight = weight * scale_for(d_logits, amax, entry)
    largest, total, logit_sum = -1e30, 0.0, 0.0
    for start in range(0, VOCABULARY, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        x = tl.load(row + ids, ids < PADDED, 0.0, eviction_policy="evict_last").to(tl.float32)
        logit_sum += tl.sum(tl.where(ids < VOCABULARY, x, 0.0))
        x = tl.where(ids < VOCABULARY, x, -1e30)
        larger = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger))
        largest = larger
    log_total = largest + tl.log(total)
    wanted_sum = (1 - SMOOTHING) * tl.load(row + label).to(tl.float32) + SMOOTHING / VOCABULARY * logit_sum
    tl.store(losses + token, (log_total - wanted_sum) * weight)
    for start in range(0, PADDED, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        x = tl.load(row + ids, ids < PADDED, 0.0, eviction_policy="evict_first").to(tl.float32)
        d_x = tl.exp(x - log_total) - SMOOTHING / VOCABULARY - tl.where(ids == label, 1 - SMOOTHING, 0.0)
        d_x = tl.where(ids < VOCABULARY, d_x * scaled_weight, 0.0).to(d_logits.dtype.element_ty)
        tl.store(d_logits + token * PADDED + ids, d_x, ids < PADDED)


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
    chunk = min(TILING["CHUNK"], triton.next_power_of_2(padded))
    constants = {"VOCABULARY": vocab_size, "PADDED": padded, "SMOOTHING": smoothing, "CHUNK": chunk}
    constants["num_warps"] = max(1, TILING["num_warps"] * chunk // TILING["CHUNK"])
    outputs = (Shaped((tokens,), "float32"), shaped_for(logits, fp8))
    return Launch(loss_and_gradient, tokens, (logits, labels, token_weights, *scale_inputs(fp8)), outputs, constants)
