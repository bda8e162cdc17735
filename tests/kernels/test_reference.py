"""Each hand-written gradient against autodiff of the plain formula."""

import numpy as np
import pytest
from keras import ops

from tests.steps import relative_error
from tfmp.kernels.interface import RELU, AttentionMask, Dropout, OutputWeights
from tfmp.kernels.output_layer import smoothed_loss
from tfmp.kernels.recurrence import lstm
from tfmp.kernels.reference import activate, attend, layer_norm, visible_pairs
from tfmp.kernels.tensors import drop

pytestmark = pytest.mark.engine
SEGMENTS = np.array([[1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 1, 1]], np.int32)


def dropout():
    return Dropout(0.3, ops.convert_to_tensor(np.array([5, -9], np.int32)), "site")


def assert_same_values_and_gradients(engine, ours, plain, output_shape, *shapes):
    generator = np.random.default_rng(0)
    arrays = [np.asarray(generator.standard_normal(shape), np.float32) for shape in (output_shape, *shapes)]
    results = [engine.fetch(engine.compile(engine.with_gradients(f))(*engine.put(arrays))) for f in (ours, plain)]
    (output, gradients), (expected, expected_gradients) = results
    for got, wanted in zip([output, *gradients], [expected, *expected_gradients], strict=True):
        assert relative_error(got, wanted) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
def test_attention(engine, causal):
    def mask():
        return visible_pairs(AttentionMask(ops.convert_to_tensor(SEGMENTS), ops.convert_to_tensor(SEGMENTS), causal))

    def plain(*inputs):
        query, key, value = (ops.reshape(x, (6, 2, 2, 4)) for x in inputs)
        scores = ops.where(mask(), ops.einsum("qbhd,kbhd->bhqk", query, key), -1e9)
        return ops.reshape(ops.einsum("bhqk,kbhd->qbhd", drop(ops.softmax(scores), dropout()), value), (6, 2, 8))

    assert_same_values_and_gradients(engine, lambda *x: attend(*x, 2, mask(), dropout()), plain, *[(6, 2, 8)] * 4)


def test_layer_norm(engine):
    def plain(x, gamma, beta):
        return (x - ops.mean(x, -1, keepdims=True)) / ops.sqrt(ops.var(x, -1, keepdims=True) + 1e-3) * gamma + beta

    assert_same_values_and_gradients(engine, lambda *x: layer_norm(*x, 1e-3), plain, (2, 6, 8), (2, 6, 8), 8, 8)


def test_relu_with_dropout(engine):
    ours, plain = (lambda x: activate(x, RELU, dropout())), (lambda x: drop(ops.relu(x), dropout()))
    assert_same_values_and_gradients(engine, ours, plain, (2, 6, 8), (2, 6, 8))


def test_loss_gives_padding_ids_no_probability_and_no_smoothing_mass(engine):
    labels, weights = np.array([0, 3, 6, 2], np.int32), np.array([1, 0.5, 2, 0], np.float32)

    def ours(hidden, table, bias):
        return smoothed_loss(hidden, OutputWeights(table, bias, 7), labels, weights, 0.1)

    def plain(hidden, table, bias):
        wanted = (np.eye(7)[labels] * 0.9 + 0.1 / 7).astype(np.float32) * weights[:, None]
        return -ops.sum(wanted * ops.log_softmax(ops.matmul(hidden, ops.transpose(table[:7])) + bias[:7]))

    assert_same_values_and_gradients(engine, ours, plain, (), (4, 8), (16, 8), 16)


def test_lstm_with_resets(engine):
    continues = np.array([0, 1, 1, 0, 1], np.float32).reshape(5, 1, 1, 1) * np.ones((5, 2, 3, 1), np.float32)

    def plain(inputs, kernel):
        hidden = cell = ops.zeros((2, 3, 4))
        hiddens = []
        for time in range(5):
            i, f, g, o = ops.split(inputs[time] + ops.matmul(hidden * continues[time], kernel), 4, axis=-1)
            cell = ops.sigmoid(f + 1) * cell * continues[time] + ops.sigmoid(i) * ops.tanh(g)
            hidden = ops.sigmoid(o) * ops.tanh(cell)
            hiddens.append(hidden)
        return ops.stack(hiddens)

    shapes = ((5, 2, 3, 4), (5, 2, 3, 16), (2, 4, 16))
    assert_same_values_and_gradients(engine, lambda x, kernel: lstm(x, kernel, continues), plain, *shapes)
