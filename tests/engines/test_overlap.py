"""The path on which GPUs sum inside the step, as far as a CPU can follow it."""

import re

import numpy as np
import pytest
from keras import ops

from tests.steps import (
    flat,
    make_program,
    make_step,
    relative_error,
    some_rows,
    stage,
)
from tests.support import T5
from tfmp.engines import summing

pytestmark = pytest.mark.engine


@pytest.fixture
def overlapping_step(make_engine, backend, monkeypatch):
    monkeypatch.setattr(summing, "_BUCKET_BYTES", 2**15)
    if backend == "tensorflow":
        monkeypatch.setattr("tfmp.engines.tensorflow.trainer.has_own_gpus", lambda _: True)
    step = make_step(make_engine(replicas=2, xla=True), "train.reduce_in_16_bits=true")
    step.trainer._overlaps = True
    return step


def test_the_step_lowers_with_an_all_reduce_for_each_bucket_and_two_readings_of_the_clock(overlapping_step, backend):
    trainer, staged = overlapping_step.trainer, stage(overlapping_step, some_rows())
    if backend == "jax":
        text = trainer.step_function(staged).trace(trainer._state, *staged).lower().as_text("hlo")
    else:
        text = trainer._parts[0].experimental_get_compiler_ir(trainer._variables[0], staged[0][0], staged[1][0])("hlo")
    summed = re.findall(r"= (\w+)\[(\d+)\]\S* all-reduce\(", text)
    names = {"bfloat16": "bf16", "float32": "f32"}
    assert len(summed) > 2
    assert sorted(summed) == sorted(
        (names[dtype], str(length)) for dtype, length in summing.Buckets(overlapping_step.program.summed()).sizes()
    )
    assert len(re.findall(r"custom-call\(.*read_clock", text)) == 2


@pytest.mark.slow("tensorflow")
def test_the_last_micro_batch_counts_once_and_the_wait_follows_the_metrics(overlapping_step, engine, monkeypatch):
    """Both replicas get the same rows, so doubling can stand in for the sum that TensorFlow's XLA lacks on a CPU."""
    readings = iter([2**31 - 10, -(2**31) + 990])
    monkeypatch.setattr(summing, "_read_clock", lambda _: ops.convert_to_tensor([next(readings)], "int32"))
    if engine.runtime.backend == "tensorflow":
        monkeypatch.setattr("tfmp.engines.tensorflow.trainer.sum_in_xla", lambda _, bucket: 2 * bucket)
    rows, plain = np.concatenate([some_rows()[:3]] * 2), make_step(engine)
    wanted = engine.fetch(plain.trainer.step(stage(plain, rows)))
    *metrics, waited = engine.fetch(overlapping_step.trainer.step(stage(overlapping_step, rows, micro_batches=3)))
    assert metrics == pytest.approx(wanted, rel=2e-3)
    assert waited == pytest.approx(1000 * 1024e-9)
    ours, theirs = (flat(step.trainer.read_state()["adam_mean"]) for step in (overlapping_step, plain))
    assert relative_error(ours, theirs) < 2**-8


def test_buckets_follow_the_backward_pass():
    """One that held an early gradient with a late one would keep all after it waiting."""
    program = make_program("fp8", *T5, "model.encoder_layers=2", "model.decoder_layers=2")
    names = summing.Buckets(program.summed())._shapes
    assert list(dict.fromkeys(".".join(name.split(".")[:2]) for name in names)) == [
        *(f"{side}.{part}" for side in ("decoder", "encoder") for part in ("norm", 1, 0, "position_bias")),
        *("target_embedding.table", "fp8.ranges", ""),
    ]
