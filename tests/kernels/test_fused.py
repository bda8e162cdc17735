"""Each fused kernel against its reference: in Triton's interpreter, which has no bf16."""

from dataclasses import replace

import numpy as np
import pytest
from keras import ops

pytest.importorskip("triton")

from tests.kernels import triton_interpreter
from tests.kernels.interpreted import (
    DROPOUT,
    assert_matches_reference,
    fused,
    normal,
    values_and_gradients,
    with_epilogues,
)
from tests.steps import (
    relative_error,
)
from tfmp.kernels import interface
from tfmp.kernels.fp8 import INPUT, NORM_POWER, AmaxHistory
from tfmp.kernels.fp8.casts import Fp8Outputs, transpose
from tfmp.kernels.fp8.history import initial_history
from tfmp.kernels.fused_attention import visible_spans
from tfmp.kernels.interface import (
    QKV,
    Activation,
    Adapter,
    AttentionMask,
    AttentionOptions,
    DenseWeights,
    LossTerms,
    NormWeights,
    OutputWeights,
)
from tfmp.kernels.reference import ReferenceKernels, visible_pairs
from tfmp.kernels.tensors import split_columns
from tfmp.kernels.triton.attention import Settings
from tfmp.kernels.triton.launch import Noise

pytestmark = pytest.mark.engine


def attend(kernels, inputs, last, options, mask, dropout):
    return kernels.projection(kernels.attention(kernels.project_qkv(inputs, options), options, mask, dropout), last)


@pytest.mark.parametrize(
    ("width", "kind", "dropout", "operation"),
    [
        (80, "causal", DROPOUT, "attention"),
        (80, "cross", DROPOUT, "attention"),
        (16, "self", None, "attention"),
        (16, "cross", DROPOUT, "norm"),
    ],
)
def test_attention(engine, width, kind, dropout, operation):
    segments = np.stack([np.arange(width) // 7 + 1, np.ones(width)]).astype(np.int32)
    keys = np.roll(segments, 3, axis=1) if kind == "cross" else segments
    mask = AttentionMask(segments, keys, kind == "causal")

    def function(kernels, x, memory, kernel, bias, last):
        parts = [(x, slice(0, 32)), (memory, slice(32, 96))] if kind == "cross" else [(x + memory, slice(0, 96))]
        inputs = [(source, DenseWeights("", kernel[:, part] / 6, bias[part])) for source, part in parts]
        return attend(
            kernels,
            inputs,
            DenseWeights("", last, None),
            AttentionOptions(2, 2, 0.25 if dropout else 0.4),
            mask,
            dropout,
        )

    assert_matches_reference(
        engine, function, *normal((2, width, 32), (2, width, 32), (32, 96), 96, (32, 32)), kernels=fused(operation)
    )


def segments_of(width, *rows):
    """Each row is its sentences' lengths, and ends in padding."""
    return np.stack([np.pad(np.repeat(np.arange(len(row)) + 1, row), (0, width - sum(row))) for row in rows]).astype(
        np.int32
    )


@pytest.mark.slow("jax")
@pytest.mark.parametrize(
    ("width", "head", "kind", "is_biased"),
    [
        (200, 16, "causal", True),
        (200, 16, "self", True),
        (200, 16, "cross", False),
        (40, 128, "self", False),
        *(pytest.param(*case, False, marks=pytest.mark.slow) for case in ((530, 16, "causal"), (300, 16, "cross"))),
    ],
)
def test_attention_in_blocks(engine, width, head, kind, is_biased):
    segments = segments_of(width, [3, width // 2, 1, 7, width // 9], [width])
    # The second row's last blocks of keys are padding, which no query sees.
    keys = segments_of(width, [width // 2, 2, 30, 5, 1], [20]) if kind == "cross" else segments
    mask, hidden = AttentionMask(segments, keys, kind == "causal"), 2 * head

    def function(kernels, x, memory, kernel, bias, last, line=None):
        parts = [(x, slice(hidden)), (memory, slice(hidden, None))] if kind == "cross" else [(x + memory, slice(None))]
        inputs = [(source, DenseWeights("", kernel[:, part] / 4, bias[part])) for source, part in parts]
        options = AttentionOptions(2, 2, head**-0.5, line)
        return attend(kernels, inputs, DenseWeights("", last, None), options, mask, DROPOUT)

    shapes = [(2, width, 8), (2, width, 8), (8, 3 * hidden), 3 * hidden, (hidden, 8), *[(2, 2 * width)] * is_biased]
    assert_matches_reference(engine, function, *normal(*shapes))


@pytest.mark.slow("tensorflow")
@pytest.mark.parametrize(
    ("width", "kv_heads", "parts", "is_biased"),
    [(24, 2, 1, False), (24, 2, 2, False), (24, 1, 3, False), (70, 2, 1, True), (130, 2, 3, False)],
)
def test_grouped_heads(engine, width, kv_heads, parts, is_biased):
    """With two of four, the queries' buffer is as wide as the keys' and values'. The last two cases run in blocks."""
    segments, total = segments_of(width, [3, width // 2, 1, 7]), 16 * (4 + 2 * kv_heads)

    def function(kernels, x, kernel, bias, line=None):
        options = AttentionOptions(4, kv_heads, 0.25, line)
        columns = [slice(64), slice(64, None)] if parts == 2 else [slice(None)]
        inputs = [(x, DenseWeights("", kernel[:, part] / 3, bias[part])) for part in columns]
        if parts == 3:
            qkv = QKV(split_columns(kernels.projection(*inputs[0]), options.sizes(total)))
        else:
            qkv = kernels.project_qkv(inputs, options)
        dropout = replace(DROPOUT, row_keys=DROPOUT.row_keys[:1])
        return kernels.attention(qkv, options, AttentionMask(segments, segments, parts != 2), dropout)

    assert_matches_reference(engine, function, *normal((1, width, 8), (8, total), total, *[(4, 2 * width)] * is_biased))


@pytest.mark.parametrize(
    ("width", "head", "window"),
    [
        pytest.param(200, 16, 70, marks=pytest.mark.slow("jax")),
        pytest.param(300, 16, 200, marks=pytest.mark.slow),
        pytest.param(70, 256, 5, marks=pytest.mark.slow),
    ],
)
def test_a_window_and_the_widest_heads(engine, width, head, window):
    segments = segments_of(width, [3, width - 20, 7])
    mask, options = AttentionMask(segments, segments, True, window), AttentionOptions(2, 1, head**-0.5)
    assert_matches_reference(
        engine, lambda k, x: k.attention(QKV([x]), options, mask, None), *normal((1, width, 4 * head))
    )


@pytest.mark.parametrize("norms", [pytest.param(0, marks=pytest.mark.slow("jax")), 2])
def test_rotary_positions_with_and_without_the_heads_norms(engine, norms):
    """With more tokens than a tile has."""
    positions, frequencies = np.arange(70, dtype=np.int32).reshape(2, 35), np.geomspace(1, 0.01, 16, dtype=np.float32)
    segments, options = segments_of(35, [3, 20, 7], [35]), AttentionOptions(4, 2, 0.2)

    def function(kernels, x, kernel, bias, *gammas):
        rotary = interface.Rotary(frequencies, tuple(NormWeights(gamma, None, 1e-3) for gamma in gammas))
        layer = DenseWeights("", kernel / 3, bias)
        qkv = kernels.project_rotated(x, layer, ops.convert_to_tensor(positions), rotary, options)
        return kernels.attention(qkv, options, AttentionMask(segments, segments, True), DROPOUT)

    assert_matches_reference(engine, function, *normal((2, 35, 8), (8, 256), 256, *[32] * norms))


def test_padding_that_sees_no_key_stays_finite_and_moves_nothing(engine):
    """A full row of sources beside short targets, whose padding fills whole blocks and part of another."""
    queries, keys = segments_of(200, [9, 30]), segments_of(200, [150, 50])

    def function(kernels, x, memory, kernel, last):
        inputs = [(x, DenseWeights("", kernel[:, :16], None)), (memory, DenseWeights("", kernel[:, 16:] / 4, None))]
        output = attend(
            kernels,
            inputs,
            DenseWeights("", last, None),
            AttentionOptions(1, 1, 0.25),
            AttentionMask(queries, keys),
            None,
        )
        return output * (queries > 0)[..., None].astype(np.float32)

    assert_matches_reference(engine, function, *normal((1, 200, 8), (1, 200, 8), (8, 48), (16, 8)))


def test_a_block_visits_its_own_sentences_on_the_other_side_and_no_others():
    own, other = segments_of(200, [60, 10, 70, 5]), segments_of(200, [10, 100, 20, 30])
    spans = visible_spans(*map(ops.convert_to_tensor, (own, other)), Settings(1, 1, 16, 1.0, False, Noise()), 64)
    assert ops.convert_to_numpy(spans)[..., :2].tolist() == [[[0, 110], [10, 130], [110, 200], [160, 200]]]


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 5), (True, 150)])
@pytest.mark.parametrize("as_keys", [False, True])
def test_a_block_s_spans_are_what_any_of_it_sees_and_what_all_of_it_sees(causal, window, as_keys):
    segments = ops.convert_to_tensor(segments_of(300, [60, 10, 200, 5], [300]))
    visible = ops.convert_to_numpy(visible_pairs(AttentionMask(segments, segments, causal, window)))[:, 0]
    visible = visible.swapaxes(1, 2) if as_keys else visible
    spans = visible_spans(segments, segments, Settings(1, 1, 16, 1.0, causal, Noise(), window), 64, as_keys)

    def bounds(is_seen):
        return [np.flatnonzero(is_seen)[0], np.flatnonzero(is_seen)[-1] + 1] if is_seen.any() else [300, 0]

    blocks = [[row[start : start + 64] for start in range(0, 300, 64)] for row in visible]
    wanted = [[bounds(x.any(0)) + bounds(x.all(0) & (len(x) == 64)) for x in row] for row in blocks]
    assert ops.convert_to_numpy(spans).tolist() == wanted


@pytest.mark.parametrize("dropout", [DROPOUT, None])
def test_add_norm(engine, dropout):
    def function(kernels, residual, branch, bias, gamma, beta):
        return kernels.add_norm(residual, branch, bias, dropout, NormWeights(gamma, beta, 1e-3))

    assert_matches_reference(engine, function, *normal((2, 21, 48), (2, 21, 48), 48, 48, 48))


def test_first_norm(engine):
    assert_matches_reference(
        engine, lambda k, x, *w: k.first_norm(x, NormWeights(*w, 1e-3)), *normal((2, 21, 48), 48, 48)
    )


@pytest.mark.parametrize(
    ("activation", "size", "operation"),
    [
        (Activation("relu"), 532, "activation"),
        (Activation("gelu"), 16, "norm"),
        (Activation("gelu"), 24, "activation"),
        (Activation("swish"), 24, "activation"),
        (Activation("gelu_tanh", True), 532, "activation"),
        (Activation("relu", True), 24, "activation"),
    ],
    ids=str,
)
def test_feed_forward(engine, activation, size, operation):
    def function(kernels, x, inner, bias, outer):
        layers = DenseWeights("", inner, bias), DenseWeights("", outer, None)
        return kernels.feed_forward(x, *layers, activation, DROPOUT)

    wide = size * (1 + activation.is_gated)
    inputs = normal((2, 37, 8), (8, wide), wide, (size, 8))
    assert_matches_reference(engine, function, *inputs, kernels=fused(operation))


@pytest.mark.slow("tensorflow")
@pytest.mark.parametrize("dropout", [DROPOUT, pytest.param(None, marks=pytest.mark.slow)])
def test_a_relu_in_the_matmuls_epilogues(engine, dropout):
    """Two tiles of columns, each with two lanes for three bands of tokens, of which the last is short."""

    def function(kernels, x, inner, bias, outer):
        layers = DenseWeights("", inner, bias), DenseWeights("", outer, None)
        return kernels.feed_forward(x, *layers, Activation("relu"), dropout)

    x, inner, bias, outer = normal((2, 136, 128), (128, 512), 512, (512, 128))
    kernels = with_epilogues(launched := set())
    assert_matches_reference(engine, function, np.rint(x), np.rint(inner), np.rint(bias) + 0.5, outer, kernels=kernels)
    assert launched == {"relu_matmul"}


@pytest.mark.slow
def test_the_epilogues_in_fp8_give_the_results_and_the_amax_of_the_separate_passes(engine):
    inputs = (*normal((2, 136, 128), (128, 512), 512, (512, 128)), np.array([4, 4, 64, 64, 4, 1], np.float32))

    def outcome(kernels):
        def function(x, inner, bias, outer, amax):
            layers = DenseWeights("a", inner, bias), DenseWeights("b", outer, None)
            return kernels.in_fp8(AmaxHistory(amax, ["a", "b"])).feed_forward(x, *layers, Activation("relu"), DROPOUT)

        return values_and_gradients(engine, function, inputs)

    assert max(map(relative_error, outcome(with_epilogues(launched := set())), outcome(fused()))) < 1e-3
    assert launched == {"relu_matmul", "quantize_both_ways"}


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 300), (300, 8)])
def test_a_merged_adapter(engine, inputs, outputs):
    (kernel,), kernels = normal((inputs, outputs)), with_epilogues(launched := set())

    def function(kernels, x, bias, down, up):
        return kernels.dense(x, DenseWeights("", ops.convert_to_tensor(kernel), bias, Adapter(down, up)))

    given = normal((2, 37, inputs), outputs, (inputs, 6), (6, outputs))
    assert_matches_reference(engine, function, *given, kernels=kernels)
    assert launched == {"merge_adapter", "adapter_products"}


@pytest.mark.parametrize(("vocab_size", "padded", "rdrop_weight"), [(101, 128, 0), (9000, 9024, 0), (700, 704, 1.5)])
def test_loss(engine, vocab_size, padded, rdrop_weight):
    labels, weights = np.array([[0, vocab_size - 1, 6]] * 2, np.int32), np.array([[1, 0.5, 0]] * 2, np.float32)

    def function(kernels, hidden, table, bias):
        output = OutputWeights(table, bias, vocab_size)
        return 3 * kernels.loss(hidden, output, labels, weights, LossTerms(0.1, rdrop_weight))

    assert_matches_reference(engine, function, *normal((2, 3, 8), (padded, 8), padded))


def test_fp8_feed_forward_scales_each_tensor_and_measures_its_range(engine):
    x, inner, bias, outer = normal((2, 16, 32), (32, 48), 48, (48, 32))
    inputs = (x * 1e4, inner * 1e-5, bias * 0.1, outer)  # far outside fp8's range unless scaled
    ranges = np.array([4e4, 4e-5, 30, 4, 4, 1], np.float32)

    def function(kernels, x, inner, bias, outer):
        return kernels.feed_forward(
            x, DenseWeights("a", inner, bias), DenseWeights("b", outer, None), Activation("relu"), DROPOUT
        )

    *ours, measured = values_and_gradients(
        engine, lambda *x: function(fused().in_fp8(AmaxHistory(x[-1], ["a", "b"])), *x[:-1]), (*inputs, ranges)
    )
    theirs = values_and_gradients(engine, lambda *x: function(ReferenceKernels(), *x), inputs)
    errors = [relative_error(got, wanted) for got, wanted in zip(ours, theirs, strict=True)]
    assert 1e-3 < min(errors) <= max(errors) < 0.25, errors
    seen = ranges * measured ** (1 / NORM_POWER)
    np.testing.assert_allclose(seen[np.array([0, 1, 4])], [np.abs(inputs[i]).max() for i in (0, 1, 3)], rtol=1e-5)


def test_an_fp8_dense_layer_alone_takes_a_matrix_and_needs_no_other_fused_operation(engine):
    inputs, amax = normal((16, 32), (32, 48), 48), np.array([4, 4, 1], np.float32)

    def function(kernels, x, kernel, bias):
        return kernels.dense(x, DenseWeights("a", kernel, bias))

    *ours, _ = values_and_gradients(
        engine, lambda *x: function(fused("fp8 casts").in_fp8(AmaxHistory(x[-1], ["a"])), *x[:-1]), (*inputs, amax)
    )
    theirs = values_and_gradients(engine, lambda *x: function(ReferenceKernels(), *x), inputs)
    assert 1e-3 < max(relative_error(got, wanted) for got, wanted in zip(ours, theirs, strict=True)) < 0.1


@pytest.mark.slow("jax")
def test_the_tokens_weight_is_not_rounded_with_the_fp8_gradient_of_the_logits(engine):
    (hidden, table), labels = normal((1, 16, 16), (32, 16)), np.arange(16, dtype=np.int32)[None]

    def gradient(weight):
        def function(hidden, table, amax):
            kernels, weights = fused().in_fp8(AmaxHistory(amax, ["output"])), ops.full((1, 16), weight)
            return kernels.loss(hidden, OutputWeights(table, None, 32), labels, weights, LossTerms(0.0))

        return values_and_gradients(engine, function, (hidden, table, np.full(3, 4, np.float32)))[1] / weight

    assert relative_error(gradient(1.12), gradient(1.0)) < 1e-5


@pytest.mark.slow("tensorflow")
@pytest.mark.parametrize(
    ("is_fused", "rdrop_weight"), [(False, 0), (True, 0), (False, 1), pytest.param(True, 1, marks=pytest.mark.slow)]
)
def test_a_loss_in_chunks_is_the_whole_one(engine, is_fused, rdrop_weight, request):
    labels = np.arange(40, dtype=np.int32).reshape(2, 20)
    weights = np.tile(np.linspace(0, 1, 20, dtype=np.float32), (2, 1))

    def loss(hidden, table, bias):
        output, kernels = OutputWeights(table, bias, 50), fused() if is_fused else ReferenceKernels()
        targets = map(ops.convert_to_tensor, (labels, weights))
        return 3 * kernels.loss(hidden, output, *targets, LossTerms(0.1, rdrop_weight))

    inputs = normal((2, 20, 8), (64, 8), (64,))
    whole = values_and_gradients(engine, loss, inputs)
    request.getfixturevalue("small_chunks")
    assert max(map(relative_error, values_and_gradients(engine, loss, inputs), whole)) < 1e-5


def test_a_range_rises_past_a_tensor_that_saturated_when_it_was_handed_over(engine):
    ranges = np.array([1, 1, 1], np.float32)  # so the scale is 128, and 448 stands for 3.5 or more

    def measure(x):
        return triton_interpreter.launch(transpose(ops.cast(x, "float8_e4m3fn"), Fp8Outputs(ranges, INPUT, (0,))))[2]

    seen = [engine.fetch(engine.compile(measure)(*engine.put([np.full((16, 16), x, np.float32)]))) for x in (-416, 448)]
    assert np.ravel(seen).tolist() == [3.25, 14]


def test_stored_ranges_are_kept_unless_the_output_layer_has_joined_or_left():
    stored = {"ranges": np.full(6, 5, np.float32), "measured": np.ones((), np.float32)}
    assert initial_history(2, stored) is stored
    assert [(len(new["ranges"]), new["measured"]) for new in (initial_history(n, stored) for n in (1, 3))] == [
        (3, 0),
        (9, 0),
    ]


def test_fused_attention_without_biases(engine):
    segments = np.ones((2, 16), np.int32)

    def function(kernels, x, kernel, last):
        layers = [(x, DenseWeights("", kernel / 9, None))], DenseWeights("", last, None)
        return attend(kernels, *layers, AttentionOptions(2, 2, 1.0), AttentionMask(segments, segments), DROPOUT)

    assert_matches_reference(engine, function, *normal((2, 16, 24), (24, 96), (32, 24)))
