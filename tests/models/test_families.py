"""The contract that every registered model keeps, the example plugin among them."""

import pickle
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import ops

from tests.models.test_model import SOURCES, TARGETS, assert_decodes_to, scores
from tests.steps import VOCABULARY, WIDTH, first_gradient, make_step, some_rows
from tests.support import EXAMPLE_PLUGIN, FLAN_T5, GEMMA, tiny_config
from tfmp import layers
from tfmp.config import dump_config, load_config
from tfmp.config.families import import_plugin, model_types
from tfmp.data.rows import Plane, rows_from_pairs
from tfmp.diagnostics.benchmarks.memory import weight_count
from tfmp.errors import InputError
from tfmp.layers.weights import initial_weights
from tfmp.models import Transformer
from tfmp.models.blocks import measured_sizes
from tfmp.models.model import TranslationModel, build_model

pytestmark = pytest.mark.engine
import_plugin(EXAMPLE_PLUGIN)
every_family = pytest.mark.parametrize("family", model_types())


def settings_of(family):
    return f"model.type={family}", "model.ffn_size=null", "model.ffn_dropout=null", *GEMMA * (family == "causal_lm")


@every_family
def test_a_pair_scores_the_same_packed_alone_decoded_and_exported(engine, family, tmp_path):
    settings = tiny_config(*settings_of(family)).model
    model = build_model(settings, VOCABULARY, "fp32")
    weights = initial_weights(model.weight_specs(), seed=1)
    rows = rows_from_pairs(SOURCES * 2, TARGETS * 2, (4, 2 * WIDTH), [0, 0, 0, 1, 2, 3], settings.is_decoder_only)
    by_token = scores(engine, model, weights, rows)
    packed, alone = (by_token[part][rows[part, Plane.TARGET_SEGMENTS] > 0] for part in (slice(0, 1), slice(1, 4)))
    np.testing.assert_allclose(packed, alone, atol=2e-5)
    for gathers in (False, True):
        assert_decodes_to(packed, model, weights, gathers)
    if settings.is_decoder_only:  # which has no export to Keras
        return

    exported = TranslationModel(settings, VOCABULARY.source_size, VOCABULARY.target_size, VOCABULARY.start_id)
    for weight in exported.weights:
        weight.assign(weights[weight.name])
    exported.save(tmp_path / "model.keras")
    pair = {"source_ids": np.array([[*SOURCES[0], -1]]), "target_ids": np.array([TARGETS[0]])}
    output = ops.convert_to_numpy(keras.saving.load_model(tmp_path / "model.keras")(pair))
    np.testing.assert_allclose(output[0, range(6), TARGETS[0]], packed[:6], atol=2e-5)


@pytest.mark.slow("jax")
@every_family
def test_every_weight_gets_a_gradient_in_mixed_precision(make_engine, family):
    step = make_step(make_engine("bf16"), *settings_of(family), "train.recompute=true")
    metrics, gradients = first_gradient(step, some_rows(joined=family == "causal_lm"))
    assert metrics.is_finite
    assert {name for name, gradient in gradients.items() if gradient.any()} == set(step.task.model.weight_specs())


@every_family
def test_the_config_survives_storing_and_pickling(family, tmp_path):
    config = tiny_config(*settings_of(family))
    (stored := tmp_path / "config.yml").write_text(dump_config(config))
    for copy in (load_config([stored]), pickle.loads(pickle.dumps(config))):
        assert (type(copy.model), dict(copy.model)) == (type(config.model), dict(config.model))


@pytest.mark.parametrize(
    "settings", [*map(settings_of, model_types()), FLAN_T5, ("model.tie_embeddings=none", "model.kv_heads=1")]
)
def test_the_memory_prediction_counts_the_model_s_matrices(settings):
    model, vocabulary = tiny_config(*settings).model, replace(VOCABULARY, source_size=64, target_size=64)
    specs = build_model(model, vocabulary, "fp32").weight_specs()
    matrices = [spec for name, spec in specs.items() if len(spec.shape) > 1 and "position_bias" not in name]
    assert weight_count(model, vocabulary) == sum(spec.size for spec in matrices)


@pytest.mark.parametrize("settings", [(), FLAN_T5, ("model.activation=gelu",)])
def test_a_plugin_s_blocks_are_measured_as_the_transformer_states_its_own(settings):
    model = tiny_config(*settings).model
    assert [size[:3] for size in measured_sizes(model)["decoder.0"]] == [s[:3] for s in model.block_sizes("decoder")]


class Gated(layers.FeedForward):
    def call(self, x, rows):
        return super().call(x, rows) * x


class WithKerasLayer(layers.FeedForward):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extra = keras.layers.Dense(4, name="extra")


class CannotDecode(layers.Block):
    def __init__(self, name, policy, config):
        super().__init__(name, policy, config, 8)


def model_with(block, name="{}.own"):
    class Own(Transformer):
        def decoder_layer(self, layer, policy, index):
            return [block(name.format(layer), policy, self)]

    return build_model(Own(encoder_layers=1, decoder_layers=1), VOCABULARY, "fp32")


def test_a_block_with_another_call_is_handed_no_scaled_fp8_tensor():
    for block, handed in ((layers.FeedForward, {"decoder.0.own.inner", "decoder.0.own.output"}), (Gated, set())):
        assert {
            name for pair in model_with(block).decoder.norm_neighbours().values() for name in pair if name
        } == handed


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ((WithKerasLayer,), "holds extra, which tfmp can neither initialise nor store"),
        ((CannotDecode,), "has no `decode`"),
        ((layers.FeedForward, "ffn"), "keys of a checkpoint"),
        ((lambda *_: 1 / 0,), r"cannot build decoder.0 at .*test_families.py:\d+: ZeroDivisionError"),
    ],
)
def test_a_block_that_could_not_work_is_refused_before_training(arguments, part):
    with pytest.raises(InputError, match=part):
        model_with(*arguments)
