import numpy as np
import pytest
from keras import ops

from tests.steps import (
    first_gradient,
    flat,
    make_program,
    make_step,
    relative_error,
    run_step,
    some_rows,
    with_program,
)
from tfmp.engines import summing
from tfmp.engines.base import LOSS
from tfmp.training.program import TrainingProgram

pytestmark = pytest.mark.engine
HALVED = "train.reduce_in_16_bits=true"


def test_large_buckets_hold_every_gradient_and_keep_the_loss_and_fp8_ranges_exact(engine, monkeypatch):
    monkeypatch.setattr(summing, "_BUCKET_BYTES", 2**14)
    program = make_program("fp8", HALVED)
    state = program.initial_state()
    generator = np.random.default_rng(0)
    given = {name: generator.random(w.shape, np.float32) for name, w in program.differentiated(state).items()}
    layout = summing.Buckets(program.summed())
    joined = layout.join(engine.put({LOSS: np.float32(1.2345)} | given))
    assert 2 < len(joined) <= 2 + 2 * len(flat(given)) // 2**14
    gradients = engine.fetch(layout.split(joined))
    assert gradients.pop(LOSS) == np.float32(1.2345)
    assert np.array_equal(gradients.pop("fp8.ranges"), given.pop("fp8.ranges"))
    assert 1e-4 < relative_error(gradients, given) < 2**-8


@pytest.mark.slow("tensorflow")
def test_a_sum_in_16_bits_rounds_the_gradient_and_not_the_loss(make_engine, monkeypatch):
    monkeypatch.setattr(summing, "_BUCKET_BYTES", 2**14)
    exact, halved = (first_gradient(make_step(make_engine(replicas=2), *more), some_rows()) for more in ((), (HALVED,)))
    assert halved[0].loss == pytest.approx(exact[0].loss, rel=1e-6)
    assert 1e-4 < relative_error(halved[1], exact[1]) < 0.01


class HasLargeGradients(TrainingProgram):
    """40,000 a replica at the first scale, which fp16 holds; their sum it does not."""

    def loss(self, weights, state, rows, scalars):
        return sum(map(ops.sum, weights.values())) * self.scaler.scale(state["scalars"]) * (40_000 / 2**14), {}


def test_a_sum_that_overflows_fp16_skips_the_step_and_lowers_the_scale(make_engine):
    step = make_step(make_engine("fp16", replicas=2), HALVED)
    with_program(step, HasLargeGradients)
    outcomes = [run_step(step, some_rows()) for _ in range(2)]
    assert [(metrics.is_finite, metrics.loss_scale) for metrics in outcomes] == [(0, 2**14), (1, 2**13)]


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_sum_in_bf16_keeps_bf16_s_range(make_engine, size):
    class HasEvenGradients(TrainingProgram):
        def loss(self, weights, state, rows, scalars):
            return sum(map(ops.sum, weights.values())) * size, {}

    step = make_step(make_engine("bf16", replicas=2, xla=True), HALVED, "optimizer.clip_norm=0")
    with_program(step, HasEvenGradients)
    np.testing.assert_allclose(flat(first_gradient(step, some_rows())[1]), 2 * size, rtol=0.01)
