"""Verdicts on made-up value ranges."""

from dataclasses import replace

import pytest

from tfmp.diagnostics.checks.check_ranges import check_ranges
from tfmp.engines.facts import LayerRange, ValueRanges

SOUND = LayerRange("first", "float16", 3.0, 0.5, 0.4, 0.0)


def verdicts(precision="fp16", scale=1024.0, is_fixed=False, fp16_problem=None, **changes):
    layers = [SOUND, replace(SOUND, name="second", **changes)]
    measured = ValueRanges(1.0, scale, layers, is_fixed)
    report = check_ranges({"fp32": measured, "fp16": replace(measured, problem=fp16_problem)}, precision)
    return {check.name: check for check in report.checks}


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({}, "pass", "the largest activation is 3"),
        ({"largest_activation": 4e4}, "warn", "40,000, in second"),
        ({"largest_activation": 7e4}, "fail", "second is the first layer to overflow: its output"),
        ({"largest_activation": 7e4, "precision": "bf16"}, "warn", "second is the first"),
        ({"largest_activation": 7e4, "compute_dtype": "float32"}, "pass", "in first"),
        ({"largest_activation": 7e4, "fp16_problem": "no kernel"}, "fail", "second is the first"),
        ({"largest_gradient": 99.0, "is_fixed": True}, "fail", "second is the first layer to overflow: its gradient"),
    ],
)
def test_overflow(changes, status, said):
    verdict = verdicts(**changes)["fp16 range"]
    assert (verdict.status, said in verdict.detail) == (status, True), verdict


def test_underflow_counts_at_the_scale_that_training_would_use():
    assert verdicts()["fp16 underflow"].status == "pass"
    verdict = verdicts(scale=8.0, is_fixed=True, underflow_scaled=0.3)["fp16 underflow"]
    assert (verdict.status, verdict.detail[:7], "auto_scale_loss" in verdict.remedy) == ("warn", "second:", True)


def test_a_precision_that_could_not_be_measured_is_never_passed():
    assert verdicts(fp16_problem="no kernel")["fp16 values"].status == "warn"


def test_a_model_that_scales_no_loss_is_judged_without_scaling():
    ranges = {"fp32": ValueRanges(1.0, 1024.0, [SOUND]), "fp16": ValueRanges(1.0, 1.0, [SOUND], is_scale_fixed=True)}
    assert check_ranges(ranges, "fp16").checks[1].status == "warn"
