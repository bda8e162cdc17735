import keras
import numpy as np
import pytest
from keras import ops

from tfmp.config import OptimizerConfig
from tfmp.layers.weights import WeightSpec
from tfmp.training.optimizers import Optimizer, muon_steps
from tfmp.training.precision import INITIAL, LARGEST, SMALLEST, Backoff, LogMax

pytestmark = pytest.mark.engine


def tensors(nest):
    return keras.tree.map_structure(lambda array: ops.convert_to_tensor(array, "float32"), nest)


def specs_of(weights):
    return {
        name: WeightSpec(w.shape, is_decayed="bias" not in name, is_dense_matrix="kernel" in name)
        for name, w in weights.items()
    }


def initial_state(weights, settings):
    return tensors(Optimizer(settings, specs_of(weights), "float32").initial_state(weights, {}))


def update(state, gradients, rate, settings):
    norm = ops.sqrt(sum(ops.sum(gradient**2) for gradient in gradients.values()))
    optimizer = Optimizer(settings, specs_of(state["weights"]), "float32")
    moments, steps = optimizer.moments_and_steps(state, gradients, norm, tensors(rate))
    return moments | optimizer.take_steps(state, steps, tensors(rate))


def test_agrees_with_keras_adamw():
    generator = np.random.default_rng(0)
    weights = {"kernel": generator.standard_normal((4, 3), "f"), "bias": generator.standard_normal(3, "f")}
    settings = OptimizerConfig(weight_decay=0.1, clip_norm=2.0, epsilon=1e-3)
    variables = [keras.Variable(value.copy(), name=name) for name, value in weights.items()]
    oracle = keras.optimizers.AdamW(0.05, 0.1, settings.beta1, settings.beta2, 1e-3, global_clipnorm=2.0)
    oracle.exclude_from_weight_decay(var_names=["bias"])
    state = initial_state(weights, settings)
    for size in (0.1, 5, 1, 0.01, 3, 1):
        gradients = tensors({name: size * generator.standard_normal(w.shape, "f") for name, w in weights.items()})
        state = update(state, gradients, 0.05, settings)
        oracle.apply([gradients[name] for name in weights], variables)
    for variable in variables:
        np.testing.assert_allclose(state["weights"][variable.name], variable.numpy(), atol=1e-6)


@pytest.mark.parametrize("factor", [1, 2.5])
def test_agrees_with_keras_muon(factor):
    generator = np.random.default_rng(0)
    shapes = {"a.kernel": (4, 6), "b.kernel": (4, 6), "tall.kernel": (7, 3), "embedding.table": (5, 4), "a.bias": (6,)}
    weights = {name: generator.standard_normal(shape, "f") for name, shape in shapes.items()}
    settings = OptimizerConfig(name="muon", muon_rate_factor=factor, weight_decay=0.1, clip_norm=2.0, epsilon=1e-3)
    variables = [keras.Variable(value.copy(), name=name) for name, value in weights.items()]
    adam = {"adam_beta_2": settings.beta2, "adam_weight_decay": 0.1, "epsilon": 1e-3}
    adam["adam_lr_ratio"] = 1 / factor  # Keras's rate is that of the matrices, and also scales their weight decay
    adam["adam_weight_decay"] /= factor
    oracle = keras.optimizers.Muon(0.05 * factor, weight_decay=0.1 / factor, global_clipnorm=2.0, **adam)
    oracle.exclude_from_weight_decay(var_names=["bias"])
    state = initial_state(weights, settings)
    assert set(state["adam_mean"]) == {"embedding.table", "a.bias"}
    for size in (0.1, 5, 0.01, 1):
        gradients = tensors({name: size * generator.standard_normal(w.shape, "f") for name, w in weights.items()})
        state = update(state, gradients, 0.05, settings)
        oracle.apply([gradients[name] for name in weights], variables)
    for variable in variables:
        np.testing.assert_allclose(state["weights"][variable.name], variable.numpy(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_muon_in_16_bits_steps_along_the_gradient_s_singular_vectors(dtype):
    gradient = 1e-7 * np.random.default_rng(0).standard_normal((48, 192), "f")  # too small for fp16 itself
    steps = muon_steps(tensors({"w": gradient}), dtype)
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    along = left.T @ ops.convert_to_numpy(steps["w"]) @ right.T / (0.2 * 192**0.5)
    assert 0.65 < np.diag(along).min() <= np.diag(along).max() < 1.25
    assert np.abs(along - np.diag(np.diag(along))).max() < 0.05


def test_the_moving_average_follows_the_weights():
    settings, expected = OptimizerConfig(ema_decay=0.2), 1.0
    state = initial_state({"w": np.ones(1, "f")}, settings)
    for decay in (2 / 11, 0.2, 0.2):
        state = update(state, tensors({"w": np.ones(1)}), 0.1, settings)
        expected = decay * expected + (1 - decay) * float(state["weights"]["w"][0])
    assert float(state["ema"]["w"][0]) == pytest.approx(expected)


def scales(engine, scaler, largest_gradients, **start):
    """The scale in force at each step, where a gradient overflows once scaled past fp16's range."""

    def adjust(scalars, largest):
        return scaler.adjust(scalars, largest * scaler.scale(scalars) <= 65504, {"w": largest})

    compiled, scalars, seen = engine.compile(adjust), tensors(scaler.initial_state | start), []
    for largest in largest_gradients:
        seen.append(float(scaler.scale(scalars)))
        scalars = compiled(scalars, tensors(largest))
    return np.array(seen)


def test_backoff_halves_on_overflow_and_doubles_after_2000_clean_steps(engine):
    seen = scales(engine, Backoff(INITIAL), [np.inf] + [0.001] * 2001)
    assert (seen[0], seen[1], seen[2000], seen[2001]) == (2**14, 2**13, 2**13, 2**14)
    at_the_top = {"backoff.scale": LARGEST, "backoff.clean_steps": 1999.0}
    assert scales(engine, Backoff(INITIAL), [0.0] * 2, **at_the_top)[-1] == LARGEST


@pytest.mark.parametrize("scaler", [Backoff, LogMax])
def test_endless_overflow_leaves_the_scale_at_its_floor(engine, scaler):
    assert scales(engine, scaler(INITIAL), [np.inf] * 30)[-1] == SMALLEST


def test_logmax_keeps_three_deviations_of_headroom(engine):
    largest = 2 ** np.random.default_rng(0).normal(-4, 1, 1500)
    seen = scales(engine, LogMax(INITIAL), largest)
    assert set(np.log2(seen[500:])) <= {16, 17}  # log2(65504) + 4 - 3.09, rounded down
    assert np.mean(largest * seen > 65504) < 0.005


@pytest.mark.parametrize(
    ("decay", "expected"), [("inverse_sqrt", [0.1, 1, 0.5]), ("cosine", [0.1, 1, 0.5]), ("constant", [0.1, 1, 1])]
)
def test_schedules(decay, expected):
    settings = OptimizerConfig(learning_rate=1, warmup_steps=10, decay=decay)
    assert [settings.rate_at(step, 69) for step in (1, 10, 40)] == pytest.approx(expected)
