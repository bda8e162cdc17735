"""Attention between its projections as one differentiable operation, in whichever of the two kernels fits."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.handover import NO_HANDOVER, Handover
from tfmp.kernels.interface import Dropout, Scoring, Tensor, Visibility
from tfmp.kernels.tensors import to_float32
from tfmp.kernels.triton import attention, long_attention
from tfmp.kernels.triton.launch import Launcher, noise_of


def attend(
    launch: Launcher,
    projections: Sequence[Tensor],
    biases: Tensor,
    scoring: Scoring,
    visibility: Visibility,
    dropout: Dropout | None,
    handover: Handover = NO_HANDOVER,
) -> Tensor:
    """`biases` are already in the projections. They are here for their gradient, which the kernels sum on their way."""
    (rows, width, _), count = projections[0].shape, len(projections)
    noise, row_keys = noise_of(dropout, rows)
    settings = attention.Settings(scoring.heads, scoring.scale, visibility.causal, noise)
    fits_whole = width <= attention.WIDEST_ROW and biases.shape[0] // (3 * scoring.heads) <= attention.WIDEST_HEAD
    operation = _whole_rows if fits_whole and scoring.position_bias is None else _in_blocks
    labels = (visibility.query_segments, visibility.key_segments, row_keys)
    differentiable = operation(launch, settings, count, handover)
    return differentiable(handover.ranges, biases, scoring.position_bias, *projections, *labels)[0]


def _whole_rows(launch: Launcher, settings: attention.Settings, count: int, handover: Handover) -> Any:
    def forward(ranges: Tensor | None, _biases: Tensor, _position_bias: None, *tensors: Tensor) -> Any:
        projections, labels = tensors[:count], tensors[count:]
        results = launch(attention.forward(settings, projections, labels))
        return (results[0],), (ranges, projections, labels, results)

    def backward(saved: Any, upstream: Tensor) -> Any:
        ranges, projections, labels, results = saved
        fp8 = handover.of_gradients(ranges)
        *gradients, sums = launch(attention.backward(settings, projections, labels, results, upstream, fp8))
        gradients = [ops.cast(gradient, upstream.dtype) for gradient in gradients[:count]]
        return None, ops.sum(sums, axis=0), None, *gradients, None, None, None

    return bridge.with_gradient(forward, backward)


def _in_blocks(launch: Launcher, settings: attention.Settings, count: int, handover: Handover) -> Any:
    def forward(ranges: Tensor | None, _biases: Tensor, position_bias: Tensor | None, *tensors: Tensor) -> Any:
        projections, labels = tensors[:count], tensors[count:]
        key_spans = visible_spans(labels[0], labels[1])
        context, log_totals = launch(long_attention.forward(settings, projections, labels, position_bias, key_spans))
        return (context,), (ranges, projections, labels, position_bias, key_spans, context, log_totals)

    def backward(saved: Any, upstream: Tensor) -> Any:
        ranges, projections, labels, position_bias, key_spans, context, log_totals = saved
        products = ops.reshape(to_float32(upstream) * to_float32(context), (*context.shape[:2], settings.heads, -1))
        overlaps = ops.transpose(ops.sum(products, axis=-1), (0, 2, 1))
        others = (key_spans, visible_spans(labels[1], labels[0]), log_totals, overlaps, upstream)
        fp8 = handover.of_gradients(ranges)
        *gradients, sums, d_bias = launch(
            long_attention.backward(settings, projections, labels, position_bias, others, fp8)
        )
        gradients = [ops.cast(gradient, upstream.dtype) for gradient in gradients[:count]]
        d_bias = None if position_bias is None else ops.sum(d_bias, axis=0)
        return None, ops.sum(sums, axis=0), d_bias, *gradients, None, None, None

    return bridge.with_gradient(forward, backward)


def visible_spans(own_segments: Tensor, other_segments: Tensor) -> Tensor:
    """[rows, blocks, 2]: for each block of one side, the start and end of the other side's slots in its segments.

    Every layer asks for the same spans, and XLA works them out once.
    """
    (rows, width), block = own_segments.shape, long_attention.BLOCK
    # Padding is segment 0 but lies last, so a block that ends in it would otherwise span the whole row.
    own, other = (ops.where(segments > 0, segments, width + 1) for segments in (own_segments, other_segments))
    own = ops.concatenate([own, ops.broadcast_to(own[:, -1:], (rows, -width % block))], axis=1)
    own, other, slots = ops.reshape(own, (rows, -1, block)), other[:, None, :], ops.arange(width, dtype="int32")
    is_seen = ops.logical_and(other >= ops.min(own, -1, keepdims=True), other <= ops.max(own, -1, keepdims=True))
    starts, ends = ops.min(ops.where(is_seen, slots, width), -1), ops.max(ops.where(is_seen, slots + 1, 0), -1)
    return ops.stack([starts, ends], axis=-1)
