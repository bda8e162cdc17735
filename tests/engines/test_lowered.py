"""Searches that a later process takes from the cache, as on a GPU."""

import os
import subprocess
import sys
import threading

import pytest

from tests.pretrained import LANGUAGE_MODELS, MODELS, answers, imported
from tfmp.checkpoints.trained import open_trained
from tfmp.data.glossary import read_glossary
from tfmp.engines import Runtime
from tfmp.generate.loaded import LoadedModel

pytestmark = pytest.mark.framework


@pytest.fixture
def traces(monkeypatch, make_engine):
    make_engine()
    from tfmp.generate import generator

    searches, search_all = [], generator.search_all
    monkeypatch.setattr(generator, "search_all", lambda *given: searches.append(given[-1]) or search_all(*given))
    return searches


def translated(run, cache, lines, precision="fp32", glossary=None, **changes):
    loaded = LoadedModel([open_trained(run)], Runtime("tensorflow", precision=precision, xla=True))
    loaded.engine.program_folder = cache
    found = loaded.decoder.translate(loaded.weights, lines, loaded.search_settings(changes), glossary=glossary)
    return [each[0].text for each in found], [each[0].score for each in found]


def test_a_function_is_traced_again_only_for_another_identity_or_shape_or_a_damaged_entry(make_engine, tmp_path):
    import numpy as np

    engine, traced = make_engine(xla=True), []
    engine.program_folder = tmp_path

    def result(factor, size):
        def scaled(weights, x):
            traced.append((factor, size))
            return weights["b"] - factor * weights["a"], x + 1

        arguments = engine.put(({"b": np.ones(size, "float32"), "a": np.full(size, 2, "float32")}, np.int32([4])))
        return [x.tolist() for x in engine.fetch(engine.compile_for_any_size(scaled, identity=[factor])(*arguments))]

    for _ in range(2):
        assert [result(2, 1), result(3, 1), result(2, 2)] == [[[-3], [5]], [[-5], [5]], [[-3, -3], [5]]]
    assert traced == [(2, 1), (3, 1), (2, 2)]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert result(2, 1) == result(2, 1) == [[-3], [5]] and len(traced) == 4


def test_shapes_that_are_loaded_side_by_side_run_at_the_same_time_and_are_not_traced_again(make_engine):
    import numpy as np
    import tensorflow as tf

    engine, traced, both, met = make_engine(xla=False), [], threading.Barrier(2), []

    def meet():
        met.append(len(met) >= 2 or both.wait(60) >= 0)
        return True

    def function(x):
        traced.append(x.shape[0])
        return x + 1, tf.numpy_function(meet, [], tf.bool)

    compiled, calls = engine.compile(function), [engine.put((np.ones(size, "float32"),)) for size in (1, 2)]
    engine.load_side_by_side(compiled, calls)
    assert met == [True, True]
    assert (engine.fetch(compiled(*calls[1]))[0].tolist(), traced) == ([2, 2], [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS + LANGUAGE_MODELS)
def test_each_family_gives_the_translations_of_transformers_without_tracing(name, tmp_path, traces):
    run, theirs = imported(name, tmp_path / "run"), answers(name)[:3]
    lines, greedy = ([answer[key] for answer in theirs] for key in ("source", "greedy"))
    first, count = translated(run, tmp_path / "cache", lines, beam_size=1), len(traces)
    assert first == translated(run, tmp_path / "cache", lines, beam_size=1)
    assert first[0] == greedy and len(traces) == count > 0


@pytest.mark.slow
def test_other_settings_never_get_a_search_that_was_kept(trained_run, tmp_path):
    (tmp_path / "terms.tsv").write_text("source\ttarget\ncat\tZebra\n")
    glossary = read_glossary(tmp_path / "terms.tsv", (None, None))
    for settings in (
        {"length_penalty": 0.0},
        {"length_penalty": 2.0},
        {"precision": "bf16"},
        {"sampling_topk": 3},
        {"sampling_topk": 50},
        {"glossary": glossary},
    ):
        (texts, scores), plain = (translated(trained_run, x, ["the cat sees"], **settings) for x in (tmp_path, None))
        assert texts == plain[0] and scores == pytest.approx(plain[1], rel=0.02 if "precision" in settings else 1e-5)


LATER_PROCESS = """
import sys
from pathlib import Path
from tfmp.checkpoints.trained import open_trained
from tfmp.engines import Runtime, open_engine
from tfmp.generate.loaded import LoadedModel

runtime = Runtime("tensorflow", xla=True)
type(open_engine(runtime)).program_folder = Path(sys.argv[2])
loaded = LoadedModel([open_trained(Path(sys.argv[1]))], runtime)
work = {
    "search": lambda: loaded.decoder.translate(loaded.weights, ["the cat"], loaded.search_settings({})),
    "score": lambda: loaded.score([("the cat", "die Katze")], "", (None, None)),
}
print(sorted((name, repr(work[name]())) for name in sys.argv[3:]))
"""


@pytest.mark.slow
def test_a_later_process_compiles_nothing_in_whatever_order_it_works(trained_run, tmp_path):
    def results_and_entries(*order):
        environment = os.environ | {"TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={tmp_path}"}
        environment["TF_DETERMINISTIC_OPS"] = "1"  # under which TensorFlow refuses some ways to lower
        command = [sys.executable, "-c", LATER_PROCESS, trained_run, tmp_path, *order]
        return subprocess.check_output(command, env=environment), sorted(tmp_path.iterdir())

    first = results_and_entries("search", "score")
    assert [entry.suffix for entry in first[1]].count(".lowered") == 2 <= len(list(tmp_path.glob("*.pb")))
    assert results_and_entries("score", "search") == first
