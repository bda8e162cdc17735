"""The comparison that a GPU runs before training must catch each wrong kernel."""

import pytest
from keras import ops

pytest.importorskip("triton")

from tests.kernels import triton_interpreter
from tests.kernels.interpreted import (
    OPERATIONS,
    fused,
)
from tests.support import FLAN_T5, GEMMA, ROTARY_GROUPED, tiny_config
from tfmp.diagnostics.checks import kernel_cases
from tfmp.kernels.fused import FusedKernels

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "broken", [None, "attention_backward", "add_norm_forward", "relu_backward", "loss_and_gradient"]
)
def test_the_comparison_names_the_operation_whose_kernel_is_wrong(make_engine, monkeypatch, broken):
    def launch(description):
        first, *others = triton_interpreter.launch(description)
        return [first * 0.9 if description.kernel.__name__ == broken else first, *others]

    monkeypatch.setattr(kernel_cases, "_NORM_ELEMENTS", 2**11)
    wrong = [operation for operation in OPERATIONS if broken and operation in broken.replace("relu", "activation")]
    config, kernels = tiny_config("data.max_length=16"), FusedKernels(launch, OPERATIONS)
    faults = kernel_cases.faults_of(make_engine("fp16"), config, kernels, wrong or OPERATIONS[:4])
    assert list(faults) == wrong
    assert all("disagrees with the reference" in fault for fault in faults.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "broken", [None, "add_norm_forward", "add_norm_backward", "attention_backward", "loss_and_gradient"]
)
def test_the_comparison_covers_each_kernel_that_writes_fp8(engine, monkeypatch, broken):
    def launch(description):
        is_wrong = description.kernel.__name__ == broken
        outputs = triton_interpreter.launch(description)
        halved = (ops.cast(ops.cast(x, "float32") / 2, x.dtype) for x in outputs)
        return [half if is_wrong and "float8" in x.dtype.name else x for x, half in zip(outputs, halved, strict=True)]

    config = tiny_config("data.max_length=16", "train.fp8_output_layer=true")
    cases = kernel_cases.Cases(config, "float32")  # scaled products overflow fp16
    monkeypatch.setattr(kernel_cases, "Cases", lambda *_: cases)
    faults = kernel_cases.faults_of(engine, config, FusedKernels(launch, OPERATIONS), ["fp8 casts"])
    assert ["disagrees with the reference" in fault for fault in faults.values()] == [True] * bool(broken), faults


@pytest.mark.slow
def test_the_comparison_covers_r_drop_in_fp8(engine, monkeypatch):
    def launch(description):
        if description.kernel.__name__ == "loss_and_gradient":
            launched.append((description.constants["RDROP"], description.outputs[1].dtype))
        return triton_interpreter.launch(description)

    config, launched = tiny_config("data.max_length=16", "train.fp8_output_layer=true", "train.rdrop_weight=1"), []
    cases = kernel_cases.Cases(config, "float32")
    monkeypatch.setattr(kernel_cases, "Cases", lambda *_: cases)
    assert kernel_cases.faults_of(engine, config, FusedKernels(launch, OPERATIONS), ["fp8 casts"]) == {}
    assert launched == [(1, "float8_e5m2")]


@pytest.mark.slow("tensorflow")
@pytest.mark.parametrize("operation", ["attention", "activation"])
def test_the_comparison_covers_a_position_bias_and_a_gate(make_engine, operation):
    config, engine = (
        tiny_config(*FLAN_T5, "model.head_size=16", "data.max_length=16", "model.bias=true"),
        make_engine("fp16"),
    )

    def with_a_wrong_bias_gradient(description):
        *others, last = triton_interpreter.launch(description)
        is_wrong = description.constants.get("BIASED") or description.constants.get("PARTS") == 2
        return [*others, last * 0.9 if is_wrong and description.kernel.__name__.endswith("backward") else last]

    assert kernel_cases.faults_of(engine, config, fused(), [operation]) == {}
    faults = kernel_cases.faults_of(engine, config, FusedKernels(with_a_wrong_bias_gradient, OPERATIONS), [operation])
    assert "disagrees with the reference" in faults[operation]


@pytest.mark.slow("jax")
def test_the_comparison_covers_grouped_heads(make_engine):
    def wrong_in_groups(description):
        first, *others = triton_interpreter.launch(description)
        return [first * 0.9 if description.constants.get("GROUP") == 2 else first, *others]

    config, engine = tiny_config(*ROTARY_GROUPED, "data.max_length=16"), make_engine("fp16")
    assert kernel_cases.faults_of(engine, config, fused(), ["attention"]) == {}
    faults = kernel_cases.faults_of(engine, config, FusedKernels(wrong_in_groups, OPERATIONS), ["attention"])
    assert "disagrees with the reference" in faults["attention"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["norms", "window"])
def test_the_comparison_covers_the_heads_norms_and_a_window(make_engine, fault):
    def wrong(description):
        outputs = list(triton_interpreter.launch(description))
        if fault == "window" and description.constants.get("REACH") == 4:
            outputs[0] *= 0.9
        if fault == "norms" and description.constants.get("TURNED"):
            outputs[2] *= 0.9
        return outputs

    config, engine = tiny_config(*GEMMA, "data.max_length=16"), make_engine("fp16")
    assert kernel_cases.faults_of(engine, config, fused(), ["attention"]) == {}
    faults = kernel_cases.faults_of(engine, config, FusedKernels(wrong, OPERATIONS), ["attention"])
    assert "disagrees with the reference" in faults["attention"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "constants", "operation", "settings"),
    [
        ("loss_and_gradient", {"RDROP": 1}, "loss", ("train.rdrop_weight=1",)),
        ("merge_adapter", {"RANK": 2}, "adapter", ("train.lora.rank=2",)),
        ("adapter_products", {"RANK": 6}, "adapter", ("train.lora.rank=2",)),
        ("relu_matmul", {"TOKENS": 640, "LANES": 4}, "activation", ("model.hidden_size=128", "model.ffn_size=256")),
        ("smooth_backward", {"BIASED": False}, "activation", FLAN_T5),
        ("long_attention_backward", {"TURNED": True}, "fp8 casts", (*GEMMA, "data.max_length=16")),
    ],
)
def test_the_comparison_covers_the_variants_that_a_step_runs(
    engine, monkeypatch, broken, constants, operation, settings
):
    config, make_cases = tiny_config(*settings), kernel_cases.Cases
    monkeypatch.setattr(kernel_cases, "Cases", lambda config, _, count: make_cases(config, "float32", count))

    def faults(factor):
        def launch(description):
            first, *others = triton_interpreter.launch(description)
            sizes = {"TOKENS": description.inputs[0].shape[0]} | description.constants
            is_wrong = description.kernel.__name__ == broken and constants.items() <= sizes.items()
            return [ops.cast(ops.cast(first, "float32") * factor, first.dtype) if is_wrong else first, *others]

        return kernel_cases.faults_of(engine, config, FusedKernels(launch, OPERATIONS, multiprocessors=4), [operation])

    assert faults(1) == {}
    assert "disagrees with the reference" in faults(0.5)[operation]
