"""Faults that are planted in a Keras model are found, and named by their layer."""

import functools
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

import tfmp
from tests.diagnostics.checks import planted
from tfmp.diagnostics.benchmarks.keras_step import KerasStep
from tfmp.diagnostics.checks.check_layers import check_layers
from tfmp.diagnostics.checks.check_ranges import check_ranges
from tfmp.errors import InputError
from tfmp.tasks.keras_model.user_code import UserCode

pytestmark = pytest.mark.engine


@pytest.fixture
def start(make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.argv", [])
    yield lambda build, precision: KerasStep(make_engine(precision), UserCode.of(build), tmp_path / "start")
    keras.config.set_dtype_policy("float32")


def examined(start, build):
    ranges = {"fp32": start(build, "fp32").value_ranges()}
    step = start(build, "fp16")
    inspection = step.inspect(step.take(1)[0])
    ranges["fp16"] = step.value_ranges()
    report = check_layers(inspection, "fp16", False, None, "CPU:0") + check_ranges(ranges, "fp16")
    return inspection, report, {check.name: check for check in report.checks}


@pytest.mark.slow("jax")
@pytest.mark.parametrize("kind", planted.KINDS)
def test_planted_faults_are_named_by_layer(start, kind):
    inspection, report, checks = examined(start, functools.partial(planted.build, kind))
    assert inspection.unknown == []

    def named(problem):
        return {finding.layer.partition("/")[0] for finding in report.findings if finding.problem == problem}

    assert named("left in float32") == {"wide"}
    assert "mixed" in named("widened") and not named("widened") - {"mixed", "first", "odd"}
    assert "odd" in named("misaligned") and not named("misaligned") & {"first", "wide", "head"}
    assert "250" in checks["layers"].detail and "wide" in checks["layers"].detail
    assert (checks["fp16 range"].status, checks["fp16 range"].detail[:34]) == (
        "fail",
        "hot is the first layer to overflow",
    )
    assert (checks["fp16 underflow"].status, checks["fp16 underflow"].detail[:7]) == ("warn", "faint: ")
    assert {layer.layer: layer for layer in report.layers}["hot"].largest_activation > 65_504


def test_a_sound_model_passes_with_every_product_counted_forward_and_backward(start):
    inspection, report, checks = examined(start, functools.partial(planted.build, "convolutional", False))
    assert [check.status for check in checks.values()] == ["pass"] * 4
    first, head = 2 * 8 * 4 * 4 * 27 * 16, 2 * 8 * 256 * 8
    flops = [
        sum(m.flops for m in inspection.matmuls if inspection.name_of(m.layer) == name) for name in ("first", "head")
    ]
    assert flops == [2 * first, 3 * head]  # the input needs no gradient
    assert all(
        1e-6 < layer.gradient_error["fp16"] < 0.02 for layer in report.layers if layer.layer in ("first", "head")
    )
    moved = replace(inspection, placements=[replace(each, device="GPU:0") for each in inspection.placements[1:]])
    moved.placements.append(inspection.placements[0])
    (finding,) = check_layers(moved, "fp16", False, None, "GPU:0").findings
    assert (finding.layer, finding.problem) == (inspection.name_of(inspection.placements[0].layer), "on the CPU")


def test_a_fixed_loss_scale_is_the_one_that_is_judged(start):
    def build():
        model = keras.Sequential([keras.Input((8,)), layers.Dense(8)])
        model.compile(keras.optimizers.SGD(loss_scale_factor=8), "mse", auto_scale_loss=False)
        return model, (np.ones((8, 8), "float32"),) * 2

    ranges = start(build, "fp32").value_ranges()
    assert (ranges.loss_scale, ranges.is_scale_fixed) == (8, True)


def test_every_kind_of_convolution_is_counted_alike_on_both_engines(start):
    def build():
        flat = [layers.Reshape((64, 16)), layers.Conv1D(8, 3, padding="same", name="1d")]
        solid = [layers.Reshape((4, 4, 4, 8)), layers.Conv3D(8, 2, name="3d"), layers.Flatten()]
        model = keras.Sequential([
            keras.Input((8, 8, 8)),
            layers.Dense(16),
            layers.DepthwiseConv2D(3, padding="same", name="depthwise"),
            layers.Conv2D(32, 2, strides=2, name="strided"),
            layers.Conv2DTranspose(16, 2, strides=2, name="transposed"),
            *flat,
            *solid,
        ])  # fmt: skip
        model.compile("sgd", "mse")
        return model, (np.ones((8, 8, 8, 8), "float32"), np.ones((8, 216), "float32"))

    step = start(build, "fp32")
    inspection = step.inspect(step.take(1)[0])
    products = {"depthwise": 64 * 9 * 16, "strided": 16 * 4 * 16 * 32, "transposed": 16 * 4 * 16 * 32}
    products |= {"1d": 64 * 3 * 16 * 8, "3d": 27 * 8 * 8 * 8}
    counted = {name: [m for m in inspection.matmuls if inspection.name_of(m.layer) == name] for name in products}
    assert {name: sum(m.flops for m in each) / (3 * 2 * 8) for name, each in counted.items()} == pytest.approx(products)
    assert [name for name, each in counted.items() if any(m.misaligned_sizes(8) for m in each)] == []
    assert [name for name, each in counted.items() if all(m.is_depthwise for m in each)] == ["depthwise"]


def test_check_step_counts_float32_convolutions_under_an_fp16_head_and_passes_no_unknown_work():
    model = keras.Sequential([layers.Conv2D(16, 3), layers.Conv2D(16, 3), layers.Dense(8, dtype="mixed_float16")])
    images = np.ones((8, 8, 8, 8), "float32")
    model.build(images.shape)
    dtypes = tfmp.check_step(model, images, device="cpu").checks[1]
    assert (dtypes.status, dtypes.detail[:10]) == ("warn", "97.5% fp32")

    def until_large(x):
        return keras.ops.while_loop(lambda x: keras.ops.max(x) < 99, lambda x: (keras.ops.matmul(x, x),), (x,))

    _, dtypes, eligible, _ = tfmp.check_step(until_large, np.ones((8, 8), "float16"), device="cpu").checks
    assert (dtypes.status, eligible.status, "unknown: " in dtypes.detail) == ("warn", "warn", True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("import no_such_module", r"cannot be imported at .*net.py:1: ModuleNotFoundError: No module named"),
        ("def build(:", "cannot be imported.*SyntaxError"),
        ("def make(): ...", "has no function build. Name one that it has: make"),
        ("def build():\n    raise SystemExit('no data')", r"failed in fp16 at .*net.py:2: SystemExit: no data"),
        ("def build(): return model()", "returned Sequential. Return"),
        ("def build(): return model(), x", "a batch that is a ndarray"),
        ("def build(): return keras.Sequential(), (x, x)", "not compiled"),
        ("def build(): return model(), (x[:, :3], x)", "cannot train on its batch.*Error"),
        ("keras.config.set_dtype_policy('float32')\ndef build(): return model(), (x, x)", "sets Keras's dtype policy"),
    ],
)
def test_a_function_that_does_not_work_gets_a_message_with_its_cause(start, tmp_path, text, said):
    helpers = """import keras, numpy
x = numpy.ones((2, 4))
def model():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    return model
"""
    (tmp_path / "net.py").write_text((helpers if "keras" in text or "model" in text else "") + text)
    with pytest.raises(InputError, match=f"(?s){said}"):
        start(f"{tmp_path}/net.py:build", "fp16")
