import numpy as np
import pytest
from keras import ops

from tests.steps import VOCABULARY, WIDTH, sentences
from tests.support import FLAN_T5, LSTM, ROTARY_GROUPED, tiny_config
from tfmp.data.rows import Plane, rows_from_pairs
from tfmp.kernels.sinusoids import position_table
from tfmp.layers.context import DecodeSizes, Pass
from tfmp.layers.weights import WeightSpec, glorot_uniform, initial_weights
from tfmp.models.model import build_model

pytestmark = pytest.mark.engine
VARIANTS = {
    "pre-norm, tied": (),
    "post-norm, untied": ("model.norm=post", "model.tie_embeddings=none", "model.output_bias=true"),
    "lstm": LSTM,
    "flan-t5": FLAN_T5,
    "rotary, grouped": ROTARY_GROUPED,
}
SOURCES, TARGETS = sentences([5, 7, 3]), sentences([6, 4, 6], seed=1)


def model_and_weights(overrides, precision="fp32"):
    model = build_model(tiny_config(*overrides).model, VOCABULARY, precision)
    return model, initial_weights(model.weight_specs(), seed=1)


def scores(engine, model, weights, rows):
    def score(weights, rows):
        with model.using(weights):
            return model.score(rows)

    return engine.fetch(engine.compile(score)(*engine.put((weights, rows))))


@pytest.mark.parametrize("variant", ["post-norm, untied", "flan-t5", "rotary, grouped"])  # and see test_families
def test_a_pair_scores_the_same_packed_alone_and_decoded_with_a_cache(engine, variant):
    model, weights = model_and_weights(VARIANTS[variant])
    rows = rows_from_pairs(SOURCES * 2, TARGETS * 2, (5, WIDTH), [0, 0, 0, 1, 2, 3])
    by_token = scores(engine, model, weights, rows)
    packed, alone = (by_token[part][rows[part, Plane.TARGET_SEGMENTS] > 0] for part in (slice(0, 1), slice(1, 5)))
    np.testing.assert_allclose(packed, alone, atol=2e-5)
    assert not by_token[4].any()

    for gathers in (False, True):
        assert_decodes_to(packed, model, weights, gathers)


def assert_decodes_to(packed, model, weights, gathers):
    with model.using(weights):
        sizes = DecodeSizes(sentences=1, beams=2, width=7, capacity=8)
        source = model.read_sources(ops.convert_to_tensor(np.array([[*SOURCES[0], -1, -1]], np.int32)))
        state = model.start_decoding(sizes)._replace(source=source)
        for position, (last, label) in enumerate(zip([VOCABULARY.start_id, *TARGETS[0]], TARGETS[0], strict=False)):
            # The sentence changes its beam at every position, and the other beam holds something else.
            beam, ids = position % 2, np.roll([[last, 9]], position % 2)
            inputs = (ops.convert_to_tensor(x, "int32") for x in (ids, [position]))
            log_probabilities, state = model.decode_step(*inputs, state, sizes, gathers)
            state = state._replace(hypotheses={key: ops.flip(x, axis=1) for key, x in state.hypotheses.items()})
            probabilities = np.exp(ops.convert_to_numpy(log_probabilities)[beam])
            assert np.log(probabilities[label]) == pytest.approx(packed[position], abs=2e-5)
            assert probabilities.shape == (128,)
            assert not probabilities[VOCABULARY.target_size :].any()


def test_positions_256_and_257_differ_in_bf16():
    model, _ = model_and_weights((), "bf16")

    positions = ops.convert_to_tensor([[256, 257]], "int32")
    embedded = ops.convert_to_numpy(
        ops.cast(model.encoder.input_from(ops.zeros((1, 2, 32)), positions, 300, Pass(), ""), "float32")
    )
    np.testing.assert_allclose(embedded[0], position_table(300, 32, "concatenated")[256:258], atol=2**-8)
    assert np.abs(embedded[0, 0] - embedded[0, 1]).max() > 0.3


def test_initial_weights_depend_on_the_seed_and_the_name_only():
    specs = dict.fromkeys(("a.kernel", "b.kernel"), WeightSpec((8, 8), glorot_uniform))
    first = initial_weights(specs, 1)
    assert np.array_equal(first["b.kernel"], initial_weights({"b.kernel": specs["b.kernel"]}, 1)["b.kernel"])
    assert not np.array_equal(first["a.kernel"], first["b.kernel"])
    assert not np.array_equal(first["a.kernel"], initial_weights(specs, 2)["a.kernel"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_trace_serves_inputs_of_any_shape(engine, variant):
    model, weights = model_and_weights(VARIANTS[variant])

    def call(weights, inputs):
        with model.using(weights):
            return model(inputs)

    compiled = engine.compile_for_any_size(call)
    for rows, padding in ((1, 0), (3, 4)):
        pair = {"source_ids": SOURCES[0], "target_ids": TARGETS[0]}
        inputs = {key: np.array([ids + [-1] * padding] * rows, np.int32) for key, ids in pair.items()}
        output = engine.fetch(compiled(*engine.put((weights, inputs))))[-1, range(6), TARGETS[0]]
        if rows == 1:
            expected = scores(engine, model, weights, rows_from_pairs(SOURCES[:1], TARGETS[:1], (1, WIDTH)))[0, :6]
        np.testing.assert_allclose(output, expected, atol=2e-5)
