import numpy as np
import pytest
from keras import ops

from tests.steps import VOCABULARY, first_gradient, flat, make_step, relative_error, run_step, some_rows
from tests.support import tiny_config
from tfmp.engines import buckets
from tfmp.kernels.reference import ReferenceKernels
from tfmp.training.step.program import TrainingProgram

pytestmark = pytest.mark.engine
HALVED = "train.reduce_in_16_bits=true"


def test_large_buckets_hold_every_gradient_and_keep_the_loss_and_fp8_ranges_exact(engine, monkeypatch):
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", 2**14)
    program = TrainingProgram(tiny_config(HALVED), VOCABULARY, "fp8", ReferenceKernels())
    state = program.initial_state()
    generator = np.random.default_rng(0)
    given = {name: generator.random(w.shape, np.float32) for name, w in program.differentiated(state).items()}
    layout = buckets.Buckets(program, program.differentiated(state))
    joined = layout.join(ops.convert_to_tensor(np.float32(1.2345)), engine.put(given))
    assert 2 < len(joined) <= 2 + 2 * len(flat(given)) // 2**14
    loss, gradients = engine.fetch(layout.split(joined))
    assert loss == np.float32(1.2345)
    assert np.array_equal(gradients.pop("fp8.ranges"), given.pop("fp8.ranges"))
    assert 1e-4 < relative_error(gradients, given) < 2**-8


@pytest.mark.slow("tensorflow")
def test_a_sum_in_16_bits_rounds_the_gradient_and_not_the_loss(make_engine, monkeypatch):
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", 2**14)
    exact, halved = (first_gradient(make_step(make_engine(replicas=2), *more), some_rows()) for more in ((), (HALVED,)))
    assert halved[0].loss == pytest.approx(exact[0].loss, rel=1e-6)
    assert 1e-4 < relative_error(halved[1], exact[1]) < 0.01


class HasLargeGradients(TrainingProgram):
    """40,000 a replica at the first scale, which fp16 holds; their sum it does not."""

    def loss(self, weights, state, rows, scalars):
        return sum(map(ops.sum, weights.values())) * self.scaler.scale(state["scalars"]) * (40_000 / 2**14)


def test_a_sum_that_overflows_fp16_skips_the_step_and_lowers_the_scale(make_engine):
    step = make_step(make_engine("fp16", replicas=2), HALVED)
    step.program = HasLargeGradients(step.program.config, VOCABULARY, "fp16", ReferenceKernels())
    step.trainer = step.engine.trainer(step.program, step.program.initial_state())
    outcomes = [run_step(step, some_rows()) for _ in range(2)]
    assert [(metrics.is_finite, metrics.loss_scale) for metrics in outcomes] == [(0, 2**14), (1, 2**13)]


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_sum_in_bf16_keeps_bf16_s_range(make_engine, size):
    class HasEvenGradients(TrainingProgram):
        def loss(self, weights, state, rows, scalars):
            return sum(map(ops.sum, weights.values())) * size

    step = make_step(make_engine("bf16", replicas=2, xla=True), HALVED, "optimizer.clip_norm=0")
    step.program = HasEvenGradients(step.program.config, VOCABULARY, "bf16", ReferenceKernels())
    step.trainer = step.engine.trainer(step.program, step.program.initial_state())
    np.testing.assert_allclose(flat(first_gradient(step, some_rows())[1]), 2 * size, rtol=0.01)
