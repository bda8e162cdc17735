"""The diagnostics for real, on a CPU."""

import json
import shutil

import keras
import numpy as np
import pytest
from keras import ops

import tfmp
from tests.support import TINY, events, tiny_arguments
from tfmp.api import check as checking
from tfmp.diagnostics.checks.check_step import check_step_placement
from tfmp.diagnostics.checks.verdict import Check
from tfmp.engines import Runtime, choosing
from tfmp.hardware import nvml

pytestmark = pytest.mark.engine


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def test_check_with_no_gpu_fails(cli, monkeypatch):
    monkeypatch.setattr(nvml, "query_gpus", nvml.GpuQuery)
    outcome = cli.run("check", "--json")
    report = json.loads(outcome.out)
    assert (outcome.code, report["ok"]) == (3, False)
    assert "--device cpu" in by_name(report)["gpu"]["remedy"]


@pytest.mark.slow
def test_check_names_the_key_for_a_hidden_size_of_100(cli):
    arguments = ("--config", TINY, "--set", "model.hidden_size=100", "--set", "data.train=null", "--mixed_precision")
    outcome = cli.ok("check", *arguments, "--json")
    checks = by_name(json.loads(outcome.out))
    passed = ("placement fp16", "placement bf16", "step placement", "matmul dtypes", "fp16 range", "bf16 gradients")
    assert [checks[name]["status"] for name in passed] == ["pass"] * 6
    assert checks["tensor cores eligible"]["status"] == "warn"
    assert "`model.hidden_size` (100) to a multiple of 16" in checks["tensor cores eligible"]["remedy"]
    assert checks["tensor cores observed"]["status"] == "skipped"
    assert "generated sentences" in outcome.err


@pytest.mark.slow
def test_benchmark_scales_over_logical_devices(cli):
    arguments = ("--config", TINY, "--precisions", "fp32", "--scaling", "--num_gpus", 2, "--steps", 2, "--json")
    printed = json.loads(cli.ok("benchmark", *arguments).out)
    one, two = printed["results"]
    assert [(arm["num_gpus"], arm["global_batch_tokens"], arm["tf32"]) for arm in (one, two)] == [
        (1, 256, False),
        (2, 512, False),
    ]
    assert two["scaling_efficiency"] == pytest.approx(two["tokens_per_s"] / one["tokens_per_s"] / 2)
    assert two["all_reduce_share"] > 0
    assert "learning_rate" in printed["recommendation"]


@pytest.mark.slow("jax")
def test_train_logs_its_speed_against_a_real_baseline(cli, tmp_path):
    log = cli.ok("train", *tiny_arguments(tmp_path), "--mixed_precision").err
    (baseline,), last = events(tmp_path, "baseline"), events(tmp_path, "train")[-1]
    assert (baseline["precision"], baseline["tf32"]) == ("fp32", False)
    assert last["speedup_vs_fp32"] == pytest.approx(baseline["step_seconds"] * last["steps_per_s"])
    assert f"{last['speedup_vs_fp32']:.2f}x fp32" in log


def test_check_step_finds_a_matmul_that_one_fp32_operand_widened():
    half, full = np.ones((4, 64, 64), np.float16), np.ones((4, 64, 100), np.float32)
    report = tfmp.check_step(lambda a, b: ops.matmul(ops.matmul(a, a), b), half, full, device="cpu")
    dtypes = by_name(report.to_dict())["matmul dtypes"]
    assert report.ok
    assert (dtypes["status"], dtypes["detail"][:22]) == ("warn", "61.0% fp32, 39.0% fp16")
    assert not tfmp.check_step(lambda a: a + 1, half, device="cpu").ok


def test_an_op_pinned_to_the_wrong_device_is_named(engine, backend):
    if backend == "jax":
        import jax

        arguments, step = [jax.device_put(np.ones((2, 8, 8), np.float16), jax.devices()[1])], lambda a: a @ a
    else:
        import tensorflow as tf

        def step(a):
            with tf.device("CPU:1"):
                pinned = tf.matmul(a, a)
            return tf.einsum("bij,bkj->bik", pinned, a)

        arguments = [tf.ones((2, 8, 8), tf.float16)]
    verdict = check_step_placement(engine.inspect(engine.compile(step, None), arguments), ["CPU:0"])
    assert verdict.status == "fail"
    assert verdict.detail.lower().replace(" ", "").count("batchmatmul") == 1
    assert "float16" in verdict.detail
    assert "runs on CPU:1, not on CPU:0" in verdict.detail
    assert "Einsum" not in verdict.detail


def test_the_callback_logs_in_fit(capsys):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    logger = tfmp.ThroughputLogger(items_per_step=8, log_every=4, num_gpus=0)
    model.fit(
        np.ones((80, 4)), np.ones(80), batch_size=8, epochs=2, validation_split=0.1, callbacks=[logger], verbose=0
    )
    assert [(record["epoch"], record["step"]) for record in logger.records] == [(1, 5), (1, 9), (2, 5), (2, 9)]
    assert all(record["items_per_s"] == 8 * record["steps_per_s"] > 0 for record in logger.records)
    assert capsys.readouterr().err.count("items/s") == 4


@pytest.mark.slow("jax")
@pytest.mark.parametrize("is_restart", [False, True])
def test_a_failed_gpu_check_stops_train_before_it_writes(cli, backend, trained_run, tmp_path, monkeypatch, is_restart):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and "lock" not in path.name}

    if is_restart:
        shutil.copytree(trained_run, tmp_path / "run")
    before = files()
    monkeypatch.setattr(choosing, "choose_runtime", lambda *_: (Runtime(backend, "gpu"), ""))
    monkeypatch.setattr(checking, "quick_checks", lambda *_: [Check("placement bf16", "fail", "ran on CPU:0")])
    assert "ran on CPU:0" in cli.refused("train", *tiny_arguments(tmp_path / "run", "train.max_steps=201"), code=3)
    assert files() == before
