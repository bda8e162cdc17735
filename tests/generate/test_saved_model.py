"""The SavedModel against `tfmp translate`, and its text operations against their Python originals."""

import json
import subprocess
import sys

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfmp
from tests.data.test_extension import parent_tokenizers
from tests.generate.test_sentences import EXAMPLES
from tests.pretrained import imported, multilingual_marian
from tests.support import serving_example
from tfmp.checkpoints.trained import open_trained
from tfmp.data.demo import demo_pairs
from tfmp.export.saved_model import parts as in_graph
from tfmp.export.saved_model.tokenizer import GraphTokenizer
from tfmp.export.saved_model.translator import ServedTranslator
from tfmp.generate import parts as in_python

pytestmark = pytest.mark.framework
SOURCES = [source for source, _ in demo_pairs("test")[:12]]
FRAGMENTS = [
    *("one", "two", "Dr", "Mrs", "A", "12", "x", "\u03a9", "\u00e9", "\u732b", "\U0001f600", "<extra_id_1>", ">>deu<<"),
    *(" ", " ", " ", "  ", "\t", "\u00a0", "\u3000", ".", ". ", "!", "?", "\u3002", '"', ")", "\u2581", "\0", "</s>"),
    *("The", "\n", "\x01", "\u200b", "\u300d", "\u3068"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join)


@pytest.mark.parametrize("kind", ["bytes", "list", "words", "marian", "t5"])
def test_the_graph_tokenizes_as_python_does(kind, tmp_path):
    original = parent_tokenizers(kind, tmp_path).target
    graph = GraphTokenizer(original)
    encode = tf.function(graph.encode, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)

    @given(st.lists(texts, min_size=1, max_size=3), st.lists(st.integers(0, len(original) - 1), max_size=12))
    def agree(lines, ids):
        assert encode(lines).to_list() == original.encode(lines)
        assert graph.decode(tf.ragged.constant([ids], tf.int32, ragged_rank=1)).numpy()[0].decode() == original.decode(
            ids
        )

    agree()


def test_the_graph_splits_and_joins_lines_as_python_does(tmp_path):
    original = parent_tokenizers("bytes", tmp_path).source
    graph = GraphTokenizer(original)

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def split(line):
        return in_graph.split_line(line, lambda x: tf.cast(graph.encode(x).row_lengths(), tf.int32), 40)

    def agree(line):
        parts = in_python.split_line(line, lambda text: len(original.encode([text])[0]), 40)
        assert tuple([text.decode() for text in each.numpy()] for each in split(line)) == parts
        if parts.texts:
            joined = in_graph.join_parts(*(tf.ragged.constant([each]) for each in parts))
            assert joined.numpy()[0].decode() == in_python.join_parts(*parts)

    for example in EXAMPLES:
        agree(example.replace("|", ""))
    given(texts)(agree)()


@pytest.mark.slow("tensorflow")
def test_a_multilingual_model_needs_a_code_and_gives_it_to_each_sentence(tmp_path):
    run = imported(multilingual_marian(tmp_path), tmp_path / "run")
    served, lines = ServedTranslator(open_trained(run)), [">>deu<< Three.  Red dog.", ">>fra<< \u200b", "\u2060"]
    found = [text.decode() for text in served.translate(lines)["translation"].numpy()]
    assert found == tfmp.Translator(run, device="cpu").translate(lines) and found[1:] == ["", ""]
    with pytest.raises(tf.errors.InvalidArgumentError, match=">>deu<<, >>fra<<"):
        served.translate(["three."])


@pytest.mark.slow
def test_without_tfmp_the_manual_s_program_translates_as_tfmp_does(cli, trained_run, tmp_path):
    lines = [
        *SOURCES,
        "",
        " \t\u200b",
        ". ".join(SOURCES).title(),
        "books " * 90,
        "\u732b\u304c\u597d\u304d\u3002" * 9,
        "\u043c\u0438\u0440 \u2581",
        f"  {SOURCES[0]}\t{SOURCES[1]}\n",
    ]
    cli.ok(
        "export", "--model_dir", trained_run, "--format", "saved_model", "--output_dir", tmp_path / "serving" / "mine"
    )
    example = serving_example("saved_model")
    script = f"""import json, sys
sys.modules["tfmp"] = sys.modules["sentencepiece"] = None
{example}
asked = ({lines!r}, [], [""], {lines[:1]!r})
found = [[text.decode() for text in translate(text=tf.constant(x, tf.string))["translation"].numpy()] for x in asked]
print(json.dumps([found, model.signatures["with_details"](text=tf.constant(asked[0]))["parts"].numpy().tolist()]))
"""
    finished = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    found, parts = json.loads(finished.stdout.splitlines()[-1])
    expected = tfmp.Translator(trained_run, device="cpu").translate(lines)
    assert found == [expected, [], [""], expected[:1]]
    assert parts[11:14] == [1, 0, 0] and min(parts[14:17]) > 2


@pytest.mark.slow("tensorflow")
def test_a_model_that_is_told_its_languages_is_served_in_the_run_s(tmp_path):
    run, lines = imported("m2m_100", tmp_path / "run"), ["two red dog.", "", "Three cat.  Red dog."]
    served = ServedTranslator(open_trained(run))
    found = [text.decode() for text in served.translate(lines)["translation"].numpy()]
    assert found == tfmp.Translator(run, device="cpu").translate(lines) and found[0] == "zwei rot Hund."


def test_a_tokenizer_that_tensorflow_cannot_run_is_refused(cli, tmp_path):
    run = imported("nllb", tmp_path / "run")
    message = cli.refused("export", "--model_dir", run, "--format", "saved_model", "--output_dir", tmp_path / "out")
    assert "tokenizer.json" in message and not (tmp_path / "out").exists()
