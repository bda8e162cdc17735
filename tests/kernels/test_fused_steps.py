"""Whole training steps with the fused kernels, against those with the reference."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from tests.kernels.interpreted import fused
from tests.steps import (
    first_gradient,
    make_step,
    make_task,
    relative_error,
    run_step,
    some_rows,
    stage,
    with_trained_adapters,
)
from tests.support import CAUSAL_LM, EXAMPLE_PLUGIN, FLAN_T5, GEMMA, LSTM, ROTARY_GROUPED
from tfmp.config.families import import_plugin
from tfmp.training.program import TrainingProgram

pytestmark = pytest.mark.engine


def fused_step(engine, precision, *overrides, operations=(), stored=None):
    step, runtime = make_step(engine, *overrides), replace(engine.runtime, precision=precision)
    step.task = make_task(runtime, *overrides)
    step.program = TrainingProgram(step.task, runtime, fused(*operations))
    step.trainer = engine.trainer(step.program, step.program.initial_state(stored))
    return step


@pytest.fixture(scope="module")
def reference(engine):
    return first_gradient(make_step(engine), some_rows())


def test_a_whole_step_in_fp16_on_a_sharded_batch(make_engine, reference):
    metrics, gradient = first_gradient(fused_step(make_engine(replicas=2), "fp16"), some_rows())
    assert metrics.loss == pytest.approx(reference[0].loss, rel=1e-3)
    assert relative_error(gradient, reference[1]) < 0.04


@pytest.mark.slow("tensorflow")
def test_fp8_measures_its_ranges_in_a_skipped_step_and_then_trains(make_engine, reference, fp8_from_float32):
    step = fused_step(make_engine(replicas=2), "fp8", "train.fp8_output_layer=true")
    assert not run_step(step, some_rows()).is_finite
    metrics, gradient = first_gradient(step, some_rows())
    assert metrics.loss == pytest.approx(reference[0].loss, rel=0.02)
    assert 0.01 < relative_error(gradient, reference[1]) < 0.35
    inspection = step.trainer.inspect(stage(step, some_rows()))
    in_fp8 = [matmul for matmul in inspection.matmuls if matmul.dtype.startswith("float8")]
    weights = step.task.model.weight_shapes()
    assert sum(m.flops for m in in_fp8) == 6 * 64 * sum(np.prod(shape) for shape in weights.values() if len(shape) == 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "operations"),
    [
        (("train.recompute=true",), ()),
        (("model.norm=post", "model.output_bias=true", "train.fp8_output_layer=true"), ()),
        ((*FLAN_T5, "model.head_size=16", "train.fp8_output_layer=true"), ()),
        (("train.rdrop_weight=1", "train.fp8_output_layer=true"), ()),
        (LSTM, ()),
        (ROTARY_GROUPED, ()),
        (("model.type=conv_decoder",), ()),
        ((), ("norm",)),
        ((), ("attention", "activation")),
    ],
    ids=["recomputed", "post-norm", "flan-t5", "r-drop", "lstm", "rotary", "plugin", "norm alone", "without the norm"],
)
def test_every_weight_s_gradient_has_its_true_scale_in_fp8(engine, fp8_from_float32, settings, operations):
    """A tensor that one kernel hands over in fp8, and the next does not expect, is off by a power of two."""
    import_plugin(EXAMPLE_PLUGIN)
    settings = (*settings, "optimizer.clip_norm=0")
    wanted = first_gradient(make_step(engine, *settings), some_rows())[1]
    step = fused_step(engine, "fp8", *settings, operations=operations)
    guessed = step.trainer.read_state()["fp8"]["ranges"].copy()
    run_step(step, some_rows())
    assert (step.trainer.read_state()["fp8"]["ranges"] != guessed).mean() > 0.9
    ours = first_gradient(step, some_rows())[1]
    ratios = {name: np.linalg.norm(ours[name]) / np.linalg.norm(wanted[name]) for name in wanted}
    assert ratios == pytest.approx(dict.fromkeys(wanted, 1), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp8"])
@pytest.mark.parametrize("more", [(), ("train.recompute=true", "train.lora.targets=cross_attention")], ids=str)
@pytest.mark.parametrize("dropout", [0.1, 0], ids=["dropout", "merged"])
def test_adapters_get_the_reference_s_gradients_from_the_fused_kernels(
    engine, fp8_from_float32, precision, more, dropout
):
    settings = (f"train.lora.dropout={dropout}", "optimizer.clip_norm=0", "train.fp8_output_layer=true", *more)
    stored = {"weights": with_trained_adapters(make_task(engine.runtime, *settings))}
    wanted = first_gradient(make_step(engine, *settings, stored=stored), some_rows())[1]
    step = fused_step(engine, precision, *settings, stored=stored)
    if precision == "fp8":
        run_step(step, some_rows())
    ours = first_gradient(step, some_rows())[1]
    assert relative_error(ours, wanted) < (0.4 if precision == "fp8" else 1e-4)
    assert all(0.6 < np.linalg.norm(ours[name]) / np.linalg.norm(wanted[name]) < 1.4 for name in wanted)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["[]", "[target_embedding]"])
def test_chunks_give_the_same_step_and_amax_in_fp8_with_smaller_matmuls(engine, fp8_from_float32, frozen, request):
    def outcome():
        step = fused_step(engine, "fp8", "train.fp8_output_layer=true", f"train.freeze={frozen}")
        run_step(step, some_rows())
        gradient, amax = first_gradient(step, some_rows())[1], step.trainer.read_state()["fp8"]["ranges"]
        flops = [matmul.flops for matmul in step.trainer.inspect(stage(step, some_rows())).matmuls]
        return gradient, amax, 2 * 64 * 32 * 128 in flops

    gradient, amax, had_all_logits = outcome()
    request.getfixturevalue("small_chunks")
    in_chunks = outcome()
    assert relative_error(in_chunks[0], gradient) < 0.05 and had_all_logits and not in_chunks[2]
    np.testing.assert_allclose(in_chunks[1], amax, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("operations", [("attention", "loss"), ("norm", "activation")], ids=str)
def test_fused_and_reference_operations_mix_and_are_recomputed(engine, reference, operations):
    step = fused_step(engine, "fp32", "train.recompute=true", operations=operations)
    assert relative_error(first_gradient(step, some_rows(), micro_batches=2)[1], reference[1]) < 1e-4


@pytest.mark.slow("jax")
@pytest.mark.parametrize(
    "settings",
    [(*FLAN_T5, "model.head_size=16"), pytest.param(ROTARY_GROUPED, marks=pytest.mark.slow)],
    ids=["flan-t5", "rotary"],
)
def test_a_recomputed_step_with_every_fused_kernel(engine, settings):
    wanted = first_gradient(make_step(engine, *settings), some_rows())[1]
    step = fused_step(engine, "fp32", *settings, "train.recompute=true")
    ours = first_gradient(step, some_rows())[1]
    assert max(relative_error(ours[name], wanted[name]) for name in wanted) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp8"])
@pytest.mark.parametrize(
    "settings",
    [GEMMA, (*CAUSAL_LM, "model.qkv_bias=true"), (*GEMMA, "train.lora.rank=2", "train.recompute=true")],
    ids=["gemma", "qwen2", "lora"],
)
def test_a_language_model_gets_the_reference_s_gradients(engine, fp8_from_float32, precision, settings):
    settings, rows = (*settings, "optimizer.clip_norm=0"), some_rows(joined=True)
    stored = {"weights": with_trained_adapters(make_task(engine.runtime, *settings))}
    wanted = first_gradient(make_step(engine, *settings, stored=stored), rows)[1]
    step = fused_step(engine, precision, *settings, stored=stored)
    if precision == "fp8":
        run_step(step, rows)
    ours = first_gradient(step, rows)[1]
    assert relative_error(ours, wanted) < (0.4 if precision == "fp8" else 1e-4)
    assert all(0.6 < np.linalg.norm(ours[name]) / np.linalg.norm(wanted[name]) < 1.4 for name in wanted)
