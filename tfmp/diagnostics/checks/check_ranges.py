"""Is 16-bit safe for this model? Verdicts on its layers' values, measured in each precision from the same start."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tfmp.diagnostics.checks.verdict import Check, CheckReport, LayerSafety
from tfmp.engines.facts import LayerRange, ValueRanges
from tfmp.precisions import FP16_LARGEST, PRECISIONS

RANGE_CHECK = "fp16 range"
_LITTLE_HEADROOM = 2.0
_MUCH_UNDERFLOW = 0.1
_LISTED = 5
_DYNAMIC_SCALE = (
    "The loss scale is fixed. Let it adapt, with Keras's `auto_scale_loss=True` or `optimizer.loss_scale: backoff`, "
    "or train in bf16."
)


def check_ranges(ranges: Mapping[str, ValueRanges], precision: str | None) -> CheckReport:
    """`ranges` holds fp32's, and any others. `precision` is the one to train in, if that has been chosen."""
    remedy = "Watch the loss when you try 16 bits."
    gaps = [
        Check(f"{name} values", "warn", f"not measured: {each.problem}", remedy)
        for name, each in ranges.items()
        if each.problem
    ]
    ranges = _measured(ranges)
    if "fp32" not in ranges:
        return CheckReport(gaps[:1])
    reference = ranges["fp32"]
    others = {name: {layer.name: layer for layer in each.layers} for name, each in ranges.items() if name != "fp32"}
    layers = [
        LayerSafety(
            layer.name,
            _finite(layer.largest_activation),
            _finite(layer.largest_gradient),
            layer.underflow_unscaled,
            layer.underflow_scaled,
            {
                name: _gradient_error(theirs[layer.name], layer)
                for name, theirs in others.items()
                if layer.name in theirs and layer.weight_gradient is not None and layer.weight_gradient.any()
            },
        )
        for layer in reference.layers
    ]
    kept_wide = _kept_in_float32(ranges)
    narrow = [layer for layer in reference.layers if layer.name not in kept_wide]
    if not narrow:
        return CheckReport(
            [Check(RANGE_CHECK, "skipped", "no layer that the loss depends on is in 16 bits"), *gaps], [], layers
        )
    checks = [
        _check_overflow(ranges, narrow, precision),
        _check_underflow(narrow, reference.loss_scale, reference.is_scale_fixed),
        *(_check_error(name, layers) for name in others),
    ]
    return CheckReport(checks + gaps, [], layers)


def first_overflow(ranges: Mapping[str, ValueRanges]) -> str | None:
    """Where a pass leaves fp16's range: by fp32's values, or inside a layer, as fp16's own pass shows."""
    ranges = _measured(ranges)
    if "fp32" not in ranges:
        return None
    in_fp32, kept_wide = (
        {layer.name: layer.largest_activation for layer in ranges["fp32"].layers},
        _kept_in_float32(ranges),
    )
    for layer in ranges.get("fp16", ranges["fp32"]).layers:
        largest = in_fp32.get(layer.name, layer.largest_activation)
        if layer.name not in kept_wide and FP16_LARGEST < largest < math.inf:
            return f"{layer.name} is the first layer to overflow: its output reaches {largest:,.0f}"
        if math.isinf(layer.largest_activation):
            return f"{layer.name} is the first layer to overflow: its output is not finite in fp16"
    if "fp16" in ranges and not math.isfinite(ranges["fp16"].loss):
        return "the loss overflows"
    scale = ranges["fp32"].loss_scale
    for layer in reversed(ranges["fp32"].layers):
        if layer.name not in kept_wide and (largest := layer.largest_gradient * scale) > FP16_LARGEST:
            how = f"its gradient reaches {largest:,.0f} at a loss scale of {scale:,g}"
            return f"{layer.name} is the first layer to overflow: {how}"
    return None


def _measured(ranges: Mapping[str, ValueRanges]) -> dict[str, ValueRanges]:
    """Only in fp16 does it show that a model scales no loss, so fp32's figures are then restated for that."""
    measured = {name: each for name, each in ranges.items() if not each.problem}
    if {"fp32", "fp16"} <= set(measured) and measured["fp16"].is_scale_fixed and measured["fp16"].loss_scale == 1:
        layers = [replace(layer, underflow_scaled=layer.underflow_unscaled) for layer in measured["fp32"].layers]
        measured["fp32"] = replace(measured["fp32"], loss_scale=1.0, is_scale_fixed=True, layers=layers)
    return measured


def _kept_in_float32(ranges: Mapping[str, ValueRanges]) -> set[str]:
    """Under a mixed policy too, so that they have float32's range."""
    mixed = (each for name, each in ranges.items() if PRECISIONS[name].is_mixed)
    return {layer.name for each in mixed for layer in each.layers if "float16" not in layer.compute_dtype}


def _check_overflow(ranges: Mapping[str, ValueRanges], narrow: list[LayerRange], precision: str | None) -> Check:
    reference = ranges["fp32"]
    if broken := next((layer for layer in reference.layers if math.isinf(layer.largest_activation)), None):
        detail = f"the output of {broken.name} is not finite even in fp32"
        return Check(RANGE_CHECK, "fail", detail, "Look for NaN or infinity in the batch and in that layer's weights.")
    if overflow := first_overflow(ranges):
        remedy = "Train in bf16, which has float32's range, or keep that layer and the next in float32."
        if reference.is_scale_fixed and "gradient" in overflow:
            remedy = _DYNAMIC_SCALE
        if precision not in ("fp16", None):
            remedy = f"This does not affect {precision}. Do not switch to fp16."
        detail = f"{overflow}, and fp16 ends at {FP16_LARGEST:,.0f}"
        return Check(RANGE_CHECK, "fail" if precision == "fp16" else "warn", detail, remedy)
    activation = max(narrow, key=lambda layer: layer.largest_activation)
    gradient = max(narrow, key=lambda layer: layer.largest_gradient)
    detail = (
        f"the largest activation is {activation.largest_activation:,.5g}, in {activation.name}, and fp16 ends at "
        f"{FP16_LARGEST:,.0f}\nthe largest gradient is {gradient.largest_gradient:,.3g}, in {gradient.name}"
    )
    if activation.largest_activation * _LITTLE_HEADROOM > FP16_LARGEST:
        return Check(RANGE_CHECK, "warn", detail, "Activations grow in training, and little room is left. Prefer bf16.")
    return Check(RANGE_CHECK, "pass", detail)


def _check_underflow(narrow: list[LayerRange], scale: float, is_scale_fixed: bool) -> Check:
    # Among equals the last comes first, since the gradient gets there first.
    ranked = sorted(narrow, key=lambda layer: (round(layer.underflow_scaled, 2), round(layer.underflow_unscaled, 2)))[
        ::-1
    ]
    harmed = [layer for layer in ranked if layer.underflow_scaled > _MUCH_UNDERFLOW]
    lines = [
        f"{layer.name}: {layer.underflow_unscaled:.1%} of its gradient values underflow without loss scaling, "
        f"and {layer.underflow_scaled:.1%} at a scale of {scale:,g}"
        for layer in harmed[:_LISTED] or ranked[:1]
    ]
    if len(harmed) > _LISTED:
        lines.append(f"and {len(harmed) - _LISTED} more layers, which --json lists")
    if not harmed:
        return Check("fp16 underflow", "pass", f"the worst layer is {lines[0]}")
    remedy = "Train in bf16, which has float32's range, or scale up what makes those gradients so small."
    if is_scale_fixed:
        remedy = _DYNAMIC_SCALE
    return Check("fp16 underflow", "warn", "\n".join(lines), remedy)


def _check_error(precision: str, layers: list[LayerSafety]) -> Check:
    """A large error is told and not warned of: at random weights, a deep network's gradient is chaotic."""
    name = f"{precision} gradients"
    errors = {layer.layer: layer.gradient_error[precision] for layer in layers if precision in layer.gradient_error}
    if not errors:
        return Check(name, "skipped", "no weight has a gradient")
    finite = {layer: error for layer, error in errors.items() if error is not None}
    if len(finite) < len(errors):
        broken = [layer for layer in errors if layer not in finite]
        detail = f"not finite in {len(broken)} of {len(errors)} layers, from {broken[-1]} back"
        return Check(name, "warn", detail, f"See the row on {RANGE_CHECK}.")
    worst = max(finite, key=finite.__getitem__)
    median = float(np.median(list(finite.values())))
    return Check(
        name, "pass", f"off from fp32's by {median:.2%} in the median layer, and {finite[worst]:.2%} in {worst}"
    )


def _gradient_error(layer: LayerRange, reference: LayerRange) -> float | None:
    ours, theirs = (np.asarray(each.weight_gradient, np.float64) for each in (layer, reference))
    with np.errstate(invalid="ignore"):
        return _finite(float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
