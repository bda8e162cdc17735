"""Rotary positions and grouped key-value heads, against a Transformer in NumPy that shares no code with tfmp's."""

import numpy as np
import pytest

from tests.steps import VOCABULARY, WIDTH, sentences
from tests.support import ROTARY_GROUPED, tiny_config
from tfmp.data.rows import Plane, rows_from_pairs
from tfmp.layers.context import DecodeSizes
from tfmp.models.model import build_model

pytestmark = pytest.mark.engine
HEADS, HEAD, BASE = 4, 16, 50.0


def oracle(weights, kv_heads, source, target):
    """Each target token's log-probability, for one pair, a head at a time."""

    def dense(x, name):
        return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    def norm(x, name):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return unit * weights[f"{name}.norm.gamma"] + weights[f"{name}.norm.beta"]

    def turned(x):
        angles = np.outer(np.arange(len(x)), BASE ** (-np.arange(0, HEAD, 2) / HEAD))
        z = (x[:, : HEAD // 2] + 1j * x[:, HEAD // 2 :]) * np.exp(1j * angles)
        return np.hstack([z.real, z.imag])

    def attention(x, name, memory=None):
        x = norm(x, name)
        layers = [(x, "qkv")] if memory is None else [(x, "query"), (memory, "key_value")]
        outputs = [dense(inputs, f"{name}.{role}") for inputs, role in layers]
        heads = [head for output in outputs for head in np.hsplit(output, output.shape[1] // HEAD)]
        contexts = []
        for index, query in enumerate(heads[:HEADS]):
            shared = HEADS + index * kv_heads // HEADS
            key, value = heads[shared], heads[shared + kv_heads]
            odds = np.exp((turned(query) @ turned(key).T if memory is None else query @ key.T) / np.sqrt(HEAD))
            odds = np.tril(odds) if name == "decoder.0.self_attention" else odds
            contexts.append(odds / odds.sum(1, keepdims=True) @ value)
        return dense(np.hstack(contexts), f"{name}.output")

    def stack(ids, name, memory=None):
        x = table[ids] * np.sqrt(table.shape[1])
        x = x + attention(x, f"{name}.0.self_attention")
        if memory is not None:
            x = x + attention(x, f"{name}.0.cross_attention", memory)
        x = x + dense(np.maximum(dense(norm(x, f"{name}.0.ffn"), f"{name}.0.ffn.inner"), 0), f"{name}.0.ffn.output")
        return norm(x, name)

    table = weights["target_embedding.table"][: VOCABULARY.target_size].astype(np.float64)
    logits = stack([VOCABULARY.start_id, *target[:-1]], "decoder", stack(source, "encoder")) @ table.T
    return logits[range(len(target)), target] - np.log(np.exp(logits).sum(1))


def model_and_weights(kv_heads):
    config = tiny_config(*ROTARY_GROUPED, f"model.kv_heads={kv_heads}", f"model.rotary_base={BASE}")
    model, generator = build_model(config.model, VOCABULARY, "fp32"), np.random.default_rng(0)
    # The biases too, since under rotation the keys' bias matters.
    weights = {
        weight.name: generator.standard_normal(tuple(weight.shape), np.float32) * 0.2 + ("gamma" in weight.name)
        for weight in model.weights
    }
    return model, weights


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_packed_pairs_score_as_in_numpy(engine, kv_heads):
    model, weights = model_and_weights(kv_heads)
    sources, targets = sentences([5, 7, 3]), sentences([6, 4, 6], seed=1)
    rows = rows_from_pairs(sources, targets, (1, WIDTH), [0, 0, 0])

    def score(weights, rows):
        with model.using(weights):
            return model.score(rows)

    ours = engine.fetch(engine.compile(score)(*engine.put((weights, rows))))[rows[:, Plane.TARGET_SEGMENTS] > 0]
    expected = np.concatenate([oracle(weights, kv_heads, *pair) for pair in zip(sources, targets, strict=True)])
    np.testing.assert_allclose(ours, expected, atol=5e-5)


@pytest.mark.parametrize("gathers", [False, True])
def test_sentences_at_different_positions_decode_as_in_numpy(engine, gathers):
    model, weights = model_and_weights(kv_heads=2)
    sources, targets, sizes = sentences([4, 4]), sentences([5, 5], seed=1), DecodeSizes(2, 1, 4, 8)
    inputs = np.array([[VOCABULARY.start_id, *target] for target in targets], np.int32)

    def start(weights, source_ids):
        with model.using(weights):
            return model.start_decoding(sizes)._replace(source=model.read_sources(source_ids))

    def advance(weights, ids, positions, state):
        with model.using(weights):
            return model.decode_step(ids, positions, state, sizes, gathers)

    held, advance = engine.put(weights), engine.compile(advance)
    state = engine.compile(start)(held, engine.put(np.array(sources, np.int32)))
    expected = [oracle(weights, 2, *pair) for pair in zip(sources, targets, strict=True)]
    for positions in np.array([[0, 0], [1, 0], [2, 0], [3, 1], [4, 2]], np.int32):  # the second starts late
        ours, state = advance(held, *engine.put((inputs[[0, 1], positions][:, None], positions)), state)
        chosen = engine.fetch(ours)[[0, 1], inputs[[0, 1], positions + 1]]
        np.testing.assert_allclose(chosen, [expected[index][at] for index, at in enumerate(positions)], atol=5e-5)


def test_the_flop_count_falls_by_the_smaller_projections():
    whole, grouped = (
        build_model(tiny_config(*ROTARY_GROUPED, f"model.kv_heads={count}").model, VOCABULARY, "fp32")
        for count in (4, 1)
    )
    saved = 6 * 32 * 2 * 3 * HEAD  # in one layer of keys and values. A source token passes two, and a target token one.
    assert np.subtract(whole.training_flops(WIDTH), grouped.training_flops(WIDTH)).tolist() == [2 * saved, saved]
