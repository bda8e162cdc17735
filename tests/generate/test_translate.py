import json
import lzma
import math

import pytest
import sacrebleu

import tfmp
from tests.data.corpus_files import as_tsv
from tests.support import LSTM, tiny_arguments
from tfmp.data.demo import demo_pairs

pytestmark = pytest.mark.engine
SOURCES, TARGETS = map(list, zip(*demo_pairs("validation")[:20], strict=True))
MIXED = [" ".join(source.split()[: 1 + number % 11]) for number, source in enumerate(SOURCES)]


@pytest.fixture(scope="module")
def translator(trained_run):
    return tfmp.Translator(trained_run, device="cpu")


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.mark.slow("jax")
def test_13_lines_in_are_13_lines_out_whatever_they_hold(cli, trained_run, translator, tmp_path):
    lines = [*MIXED[:6], "", "books " * 5000, " \t ", "a\u2028b\x85c\rd\x0ce", *MIXED[6:9]]
    arguments = ("--input", write(tmp_path / "in", lines), "--output", tmp_path / "out", "--max_input_length", 32)
    log = cli.ok("translate", "--model_dir", trained_run, *arguments).err
    out = (tmp_path / "out").read_text(encoding="utf-8").splitlines()
    assert len(out) == 13
    assert out[:6] + out[10:] == translator.translate(MIXED[:9])
    assert (out[6], out[8]) == ("", "")
    assert len(out[7]) > 1000
    assert "Line 8 has 5,000 tokens" in log


@pytest.mark.slow
def test_the_text_does_not_depend_on_the_batch_size(translator):
    loaded = translator._loaded
    texts = []
    for size in (1, 7, 64):
        settings = loaded.config.decoding.model_copy(update={"batch_size": size})
        texts.append([[h.text for h in found] for found in loaded.decoder.translate(loaded.weights, MIXED, settings)])
    assert texts[0] == texts[1] == texts[2]
    assert len({found[0] for found in texts[0]}) > 5


@pytest.mark.slow("jax")
def test_one_beam_equals_greedy_search_with_everything_recomputed(translator):
    loaded, tokenizers = translator._loaded, translator._loaded.tokenizers
    source, ids, end = tokenizers.finish_source(tokenizers.source.encode(SOURCES[:1])[0]), [], tokenizers.target.end_id
    while end not in ids:
        scores = loaded.scorer.score(
            loaded.weights, [(source, [*ids, token]) for token in range(len(tokenizers.target))]
        )
        ids.append(int(scores.argmax()))
    (found,) = translator.search(SOURCES[:5], beam_size=1)[0]
    assert found.text == tokenizers.target.decode(ids[:-1])
    assert found.log_probability == pytest.approx(scores.max(), abs=1e-4)


@pytest.mark.slow("jax")
def test_a_pipe_is_answered_line_by_line_with_n_best_and_scores(cli, trained_run, translator):
    process = cli.start("translate", "--model_dir", trained_run, "--n_best", 2, "--with_scores", "--device", "cpu")
    for source, expected in zip(SOURCES[:2], translator.search(SOURCES[:5]), strict=False):
        print(source, file=process.stdin, flush=True)
        fields = process.stdout.readline().rstrip("\n").split("\t")
        assert fields[1::2] == [hypothesis.text for hypothesis in expected[:2]]
        assert float(fields[0]) == pytest.approx(expected[0].score, abs=1e-3)
    assert process.communicate()[0] == ""
    assert process.returncode == 0


@pytest.mark.slow("jax")
def test_score_and_evaluate_count_every_pair_once_long_and_blank_ones_too(cli, trained_run, translator, tmp_path):
    sources, targets = [*SOURCES, "", SOURCES[0]], [*TARGETS, "", " ".join(TARGETS)]
    files = ("--source", write(tmp_path / "en", sources), "--target", write(tmp_path / "de", targets))
    scores = [float(line) for line in cli.ok("score", "--model_dir", trained_run, *files).out.splitlines()]
    alone = [translator.score([source], [target])[0] for source, target in zip(sources, targets, strict=True)]
    assert scores == pytest.approx(alone, rel=1e-4, abs=1e-4)
    assert len(translator._loaded.scorer.shapes) == 2
    assert all(rows * width <= 2048 for rows, width in translator._loaded.scorer.shapes)

    results = json.loads(cli.ok("evaluate", "--model_dir", trained_run, *files, "--json").out)
    tokens = sum(len(ids) + 1 for ids in translator._loaded.tokenizers.target.encode(targets))
    assert results["loss"] == pytest.approx(-sum(scores) / tokens)
    assert results["perplexity"] == pytest.approx(math.exp(results["loss"]))
    assert results["bleu"] == pytest.approx(sacrebleu.corpus_bleu(translator.translate(sources), [targets]).score)
    assert "tok:13a" in results["bleu_signature"]


def test_unequal_files_give_no_score(cli, trained_run, tmp_path):
    files = ("--source", write(tmp_path / "en", SOURCES), "--target", write(tmp_path / "de", TARGETS[1:]))
    outcome = cli.run("score", "--model_dir", trained_run, *files)
    assert (outcome.code, outcome.out) == (2, "")


def test_every_reference_counts(cli, trained_run, translator, tmp_path):
    exact, junk = write(tmp_path / "exact", translator.translate(SOURCES)), write(tmp_path / "junk", ["x"] * 20)
    files = (
        "--model_dir",
        trained_run,
        "--source",
        write(tmp_path / "en", SOURCES),
        "--target",
        exact,
        "--target",
        junk,
    )
    results = json.loads(cli.ok("evaluate", *files, "--json").out)
    assert (results["bleu"], results["bleu_signature"][:7]) == (pytest.approx(100), "nrefs:2")
    assert "--target is given twice" in cli.refused("score", *files)


def test_score_and_evaluate_read_what_training_reads_and_put_the_prefix_first(cli, trained_run, translator, tmp_path):
    rows = [
        ("de", "en"),
        *((target, source.removeprefix("We ")) for source, target in zip(SOURCES, TARGETS, strict=True)),
    ]
    (tmp_path / "a.tsv.xz").write_bytes(lzma.compress(as_tsv([*rows[:3], ("a bad row",), *rows[3:]]).encode()))
    arguments = ("--model_dir", trained_run, "--source", tmp_path / "a.tsv.xz", "--set", "skip_bad_rows=true")
    arguments += ("--source_prefix", "We ")
    sources = [f"We {source}" for _, source in rows[1:]]
    scores = [float(line) for line in cli.ok("score", *arguments).out.splitlines()]
    assert math.isnan(scores.pop(2)) and scores == pytest.approx(translator.score(sources, TARGETS), abs=1e-3)
    results = json.loads(cli.ok("evaluate", *arguments, "--json").out)
    assert results["pairs"] == 20
    assert results["bleu"] == pytest.approx(sacrebleu.corpus_bleu(translator.translate(sources), [TARGETS]).score)


def test_a_pair_too_long_to_score_is_refused_by_its_number_before_any_score(cli, trained_run, tmp_path):
    text = write(tmp_path / "text", [SOURCES[0], "books " * 4200])
    outcome = cli.run("score", "--model_dir", trained_run, "--source", text, "--target", text)
    assert (outcome.code, outcome.out) == (2, "")
    assert "Pair 2 of" in outcome.err and "--max_scored_length (4,096)" in outcome.err


def test_without_splitting_a_line_longer_than_any_in_training_is_still_translated_sentence_by_sentence(
    translator, capsys
):
    found = translator.translate([" ".join(SOURCES[:8])], split_sentences=False)
    assert found == [" ".join(translator.translate(SOURCES[:8]))]
    assert "translated in 8 parts" in capsys.readouterr().err


@pytest.mark.slow
def test_the_lstm_learns_and_searches_in_fp16_and_is_refused_by_ctranslate2(cli, tmp_path):
    settings = ("train.max_steps=150", "optimizer.learning_rate=2e-2", "model.dropout=0", *LSTM)
    cli.ok("train", *tiny_arguments(tmp_path, *settings))
    translations = tfmp.Translator(tmp_path, device="cpu", precision="fp16").translate(SOURCES[:4])
    assert sacrebleu.corpus_chrf(translations, [TARGETS[:4]]).score > 50
    arguments = ("--model_dir", tmp_path, "--format", "ctranslate2", "--output_dir", tmp_path / "out")
    assert "`model.type: lstm`" in cli.refused("export", *arguments)
    assert not (tmp_path / "out").exists()
