import subprocess
import sys
from dataclasses import replace

import ctranslate2
import pytest
import sentencepiece

import tfmp
from tests.support import ROTARY_GROUPED, serving_example, tiny_arguments
from tfmp.checkpoints.trained import open_trained
from tfmp.data.demo import demo_pairs
from tfmp.errors import InputError
from tfmp.export.ctranslate2 import export_ctranslate2
from tfmp.export.huggingface import export_huggingface

pytestmark = pytest.mark.engine
SOURCES, TARGETS = map(list, zip(*demo_pairs("test")[:20], strict=True))
# With the shared run's defaults, these cover each value of each architecture option.
OPTIONS = {
    "post-norm": ("model.norm=post", "model.activation=gelu", "model.tie_embeddings=target", "model.norm_epsilon=0.1"),
    "untied": (
        "model.tie_embeddings=none",
        "model.output_bias=true",
        "model.positions=interleaved",
        "model.decoder_layers=2",
        "data.source_end_token=false",
    ),
}


def exported(cli, run, folder, *more):
    cli.ok("export", "--model_dir", run, "--format", "ctranslate2", "--output_dir", folder, *more)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))
    theirs, sources = ctranslate2.Translator(str(folder), compute_type="float32"), pieces.encode(SOURCES, out_type=str)
    scores = [sum(result.log_probs) for result in theirs.score_batch(sources, pieces.encode(TARGETS, out_type=str))]
    found = theirs.translate_batch(sources, beam_size=1, max_decoding_length=30)
    return scores, [pieces.decode(result.hypotheses[0]) for result in found]


@pytest.mark.slow("jax")
@pytest.mark.parametrize("variant", ["default", *(pytest.param(name, marks=pytest.mark.slow) for name in OPTIONS)])
def test_ctranslate2_scores_and_translates_as_we_do(cli, trained_run, tmp_path, variant):
    run = trained_run
    if variant in OPTIONS:
        run = tmp_path / "run"
        cli.ok("train", *tiny_arguments(run, *OPTIONS[variant], "train.max_steps=120", "optimizer.learning_rate=1e-2"))
    scores, translations = exported(cli, run, tmp_path / "out")
    ours = tfmp.Translator(run, device="cpu")
    assert scores == pytest.approx(ours.score(SOURCES, TARGETS), abs=0.01)
    assert translations == ours.translate(SOURCES, beam_size=1, max_output_length=30)


@pytest.mark.slow("jax")
def test_the_manual_s_ctranslate2_example(cli, trained_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cli.ok("export", "--model_dir", trained_run, "--format", "ctranslate2", "--output_dir", "ct2")
    exec(serving_example("ctranslate2").replace("Two dogs play.", SOURCES[0]), {})
    assert capsys.readouterr().out.splitlines() == tfmp.Translator(trained_run, device="cpu").translate(
        SOURCES[:1], beam_size=2, early_stop=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ctranslate2", "huggingface"])
def test_rotary_positions_and_grouped_heads_are_refused_by_name(trained_run, tmp_path, kind):
    trained = open_trained(trained_run)
    model = trained.config.model.model_copy(update={"positions": "rotary", "kv_heads": 1})
    export = {"ctranslate2": export_ctranslate2, "huggingface": export_huggingface}[kind]
    with pytest.raises(InputError, match=r"`model.positions: rotary`.*`model.kv_heads: 1`"):
        export(replace(trained, config=trained.config.model_copy(update={"model": model})), tmp_path)


@pytest.mark.slow
def test_a_rotary_model_with_grouped_heads_is_the_same_in_its_exports(cli, backend, tmp_path):
    run = tmp_path / "run"
    cli.ok("train", *tiny_arguments(run, *ROTARY_GROUPED, "train.max_steps=120", "optimizer.learning_rate=1e-2"))
    ours = tfmp.Translator(run, device="cpu")
    cli.ok("export", "--model_dir", run, "--format", "keras", "--output_dir", tmp_path / "exported")
    script = f"""{serving_example("keras")}
inputs = {{"source_ids": numpy.array([source]), "target_ids": numpy.array([target])}}
print(model.predict(inputs, verbose=0)[0, range(len(target)), target].sum())
"""
    score = float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()[-1])
    assert [score] == pytest.approx(ours.score(["Two dogs play."], ["Zwei Hunde spielen."]), abs=1e-3)
    if backend == "tensorflow":
        import tensorflow as tf

        cli.ok("export", "--model_dir", run, "--format", "saved_model", "--output_dir", tmp_path / "served")
        served = tf.saved_model.load(str(tmp_path / "served" / "1"))
        found = served.signatures["serving_default"](text=tf.constant(SOURCES))["translation"].numpy()
        assert [text.decode() for text in found] == ours.translate(SOURCES)
        assert len(set(found)) > 10


def test_quantised_exports_are_smaller_and_close(cli, trained_run, tmp_path):
    kinds = ("float32", "float16", "int8", "bfloat16")
    scores = [exported(cli, trained_run, tmp_path / kind, "--quantization", kind)[0] for kind in kinds]
    sizes = [(tmp_path / kind / "model.bin").stat().st_size for kind in kinds]
    assert sizes[0] > sizes[1] == sizes[3] > sizes[2]
    assert [sum(each) for each in scores[1:]] == pytest.approx([sum(scores[0])] * 3, rel=0.03)
    arguments = ("--model_dir", trained_run, "--format", "keras", "--output_dir", tmp_path / "int8")
    assert "not an empty folder" in cli.refused("export", *arguments)


@pytest.mark.slow
def test_a_keras_file_opens_in_a_fresh_process_as_the_manual_shows_and_takes_any_shape(cli, trained_run, tmp_path):
    cli.ok("export", "--model_dir", trained_run, "--format", "keras", "--output_dir", tmp_path / "exported")
    example = serving_example("keras")
    script = f"""{example}
for rows in (3, 5):  # in batches of 2, and so of several sizes
    inputs = {{"source_ids": source + [-1] * rows, "target_ids": target + [-1] * 2 * rows}}
    output = model.predict({{key: numpy.array([ids] * rows) for key, ids in inputs.items()}}, batch_size=2, verbose=0)
    print(output[-1, range(len(target)), target].sum())
"""
    finished = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    expected = tfmp.Translator(trained_run, device="cpu").score(["Two dogs play."], ["Zwei Hunde spielen."])
    assert list(map(float, finished.stdout.split())) == pytest.approx(expected * 3, abs=1e-3)
