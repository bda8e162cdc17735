"""The two attention kernels as differentiable operations."""

from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.fp8.casts import Handover
from tfmp.kernels.interface import Tensor
from tfmp.kernels.tensors import to_float32
from tfmp.kernels.triton import attention, long_attention, rotary
from tfmp.kernels.triton.launch import Launcher


def whole_rows(launch: Launcher, settings: attention.Settings, count: int, handover: Handover) -> Any:
    def forward(amax: Tensor | None, _biases: Tensor, *tensors: Tensor) -> Any:
        projections, labels = tensors[:count], tensors[count:]
        results = launch(attention.forward(settings, projections, labels))
        return (results[0],), (amax, projections, labels, results)

    def backward(saved: Any, upstream: Tensor) -> Any:
        amax, projections, labels, results = saved
        fp8 = handover.of_gradients(amax)
        *gradients, sums = launch(attention.backward(settings, projections, labels, results, upstream, fp8))
        gradients = [ops.cast(gradient, upstream.dtype) for gradient in gradients[:count]]
        return None, ops.sum(sums, axis=0), *gradients, None, None, None

    return bridge.with_gradient(forward, backward)


def in_blocks(launch: Launcher, settings: attention.Settings, count: int, handover: Handover) -> Any:
    """After the arguments of `whole_rows` come the position bias, and the rotary positions' gammas and waves."""

    def forward(amax: Tensor | None, _biases: Tensor, *tensors: Tensor) -> Any:
        projections, (*labels, bias, gammas, waves) = tensors[:count], tensors[count:]
        turned = launch(rotary.forward(settings, projections[0], gammas, waves)) if settings.is_turned else projections
        operands = long_attention.Operands(turned, (projections if settings.epsilon else turned)[-1], labels, bias)
        tiling = long_attention.tilings_for(settings, labels[0].shape[1], bias is not None).forward
        spans = visible_spans(labels[0], labels[1], settings, tiling["BLOCK"])
        context, log_totals = launch(long_attention.forward(settings, tiling, operands, spans))
        return (context,), (amax, operands, (gammas, waves), context, log_totals)

    def backward(saved: Any, upstream: Tensor) -> Any:
        amax, operands, turning, context, log_totals = saved
        labels, is_biased = operands.labels, operands.bias is not None
        tiling = long_attention.tilings_for(settings, labels[0].shape[1], is_biased).backward
        products = ops.reshape(to_float32(upstream) * to_float32(context), (*context.shape[:2], settings.heads, -1))
        overlaps = ops.transpose(ops.sum(products, axis=-1), (0, 2, 1)) * (1 / settings.noise.scale)
        spans = (visible_spans(labels[n], labels[1 - n], settings, tiling["BLOCK"], bool(n)) for n in range(2))
        others, fp8 = (*spans, log_totals, overlaps, upstream), handover.of_gradients(amax)
        *gradients, sums, d_bias = launch(long_attention.backward(settings, tiling, operands, others, turning, fp8))
        gradients = [ops.cast(gradient, upstream.dtype) for gradient in gradients[:count]]
        d_biases = ops.sum(sums, axis=0) if settings.sums_biases else None
        d_bias = ops.sum(d_bias, axis=0) if is_biased else None
        d_gammas = _of_gammas(sums, settings) if settings.epsilon else None
        return None, d_biases, *gradients, None, None, None, d_bias, d_gammas, None

    return bridge.with_gradient(forward, backward)


def _of_gammas(sums: Tensor, settings: attention.Settings) -> Tensor:
    size, count = settings.head_size, settings.heads + settings.kv_heads
    by_head = ops.reshape(ops.sum(sums[:, : count * size], axis=0), (count, size))
    return ops.stack([ops.sum(by_head[: settings.heads], axis=0), ops.sum(by_head[settings.heads :], axis=0)])


def visible_spans(
    own: Tensor, other: Tensor, settings: attention.Settings, block: int, as_keys: bool = False
) -> Tensor:
    """[rows, blocks, 4], from both sides' segments. For each block of one side, the start and end of the other side's
    positions that any of it sees, and then of those that all of it sees.

    Every layer asks for the same spans, and XLA works them out once.
    """
    rows, width = own.shape
    # Padding is segment 0 but lies last, so a block that ends in it would otherwise span the whole row.
    own, other = (ops.where(segments > 0, segments, width + 1) for segments in (own, other))
    own = ops.concatenate([own, ops.broadcast_to(own[:, -1:], (rows, -width % block))], axis=1)
    own, other = ops.reshape(own, (rows, -1, block)), other[:, None, :]
    lowest, highest = ops.min(own, -1, keepdims=True), ops.max(own, -1, keepdims=True)
    positions, starts = ops.arange(width, dtype="int32"), ops.arange(0, width, block, dtype="int32")[:, None]
    # Of a query's position less a key's: the least in each block, and the range that is visible.
    least = positions - starts - (block - 1) if as_keys else starts - positions
    near, far = 0 if settings.causal else -2 * width - block, settings.window or 2 * width + block
    by_any = (other >= lowest) & (other <= highest) & (least + block > near) & (least < far)
    by_all = (other <= lowest) & (other >= highest) & (least >= near) & (least + block <= far)
    by_all &= starts + block <= width
    bounds = [
        (ops.min(ops.where(is_seen, positions, width), -1), ops.max(ops.where(is_seen, positions + 1, 0), -1))
        for is_seen in (by_any, by_all)
    ]
    return ops.stack([*bounds[0], *bounds[1]], axis=-1)
