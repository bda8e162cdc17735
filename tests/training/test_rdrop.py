"""R-Drop's loss and gradient, against their definitions."""

import numpy as np
import pytest
from keras import ops

from tests.steps import first_gradient, make_step, relative_error, some_rows
from tfmp.data.rows import Plane
from tfmp.kernels.interface import OutputWeights
from tfmp.kernels.output_layer import disagreement
from tfmp.models.rdrop import both_passes

pytestmark = pytest.mark.engine
RDROP = ("train.rdrop_weight=2", "optimizer.clip_norm=0")


@pytest.fixture(scope="module")
def whole(engine):
    return first_gradient(make_step(engine, *RDROP), some_rows())


def test_the_disagreement_is_the_kl_divergence_both_ways_over_the_real_vocabulary(engine):
    generator = np.random.default_rng(0)
    inputs = [generator.standard_normal(shape, "f") for shape in ((4, 3, 8), (16, 8), (16,))]
    weights = np.tile(generator.random((2, 3), "f"), (2, 1))

    def ours(hidden, table, bias):
        return disagreement(hidden, OutputWeights(table, bias, 11), ops.convert_to_tensor(weights))

    def defined(hidden, table, bias):
        logs = ops.log_softmax((ops.einsum("rsd,vd->rsv", hidden, table) + bias)[..., :11])
        return ops.sum(ops.sum(ops.exp(logs) * (logs - ops.roll(logs, 2, axis=0)), axis=-1) * weights)

    arguments = engine.put([np.float32(3), *inputs])
    (loss, gradients), (wanted_loss, wanted) = (
        engine.fetch(engine.compile(engine.with_gradients(function))(*arguments)) for function in (ours, defined)
    )
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    for gradient, expected in zip(gradients, wanted, strict=True):
        np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.slow("jax")
def test_the_loss_is_the_mean_of_two_passes_plus_their_weighted_disagreement(engine, whole):
    rows = some_rows()
    doubled, keys = (ops.convert_to_numpy(x) for x in both_passes(rows, rows[:, Plane.DROPOUT_KEY, 0]))
    doubled = doubled.copy()
    doubled[:, Plane.DROPOUT_KEY] = keys[:, None]
    mean = first_gradient(make_step(engine), doubled)[0].loss
    halved = first_gradient(make_step(engine, "train.rdrop_weight=1"), rows)[0].loss
    assert halved - mean > 0.01
    assert whole[0].loss - mean == pytest.approx(2 * (halved - mean), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("fp16", 0.04)])
def test_replicas_and_micro_batches_give_the_same_update(make_engine, whole, precision, error):
    step = make_step(make_engine(precision, replicas=2), *RDROP, "optimizer.loss_scale=1024")
    metrics, gradient = first_gradient(step, some_rows(), 2)
    assert metrics.loss == pytest.approx(whole[0].loss, rel=error)
    assert relative_error(gradient, whole[1]) < error
