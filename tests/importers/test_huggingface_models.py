"""Imported models against what `transformers` computed."""

import json

import ctranslate2
import numpy as np
import pytest

import tfmp
from tests.pretrained import FOLDER, MODELS, answers, change_json, change_weights, copied, imported, multilingual_marian
from tfmp.layers.positions import distance_buckets

pytestmark = pytest.mark.engine


IN_CI = {"marian": "jax", "t5": "tensorflow", "flan_t5": "jax", "bart": "jax", "nllb": "tensorflow"}


def slow_elsewhere(name):
    return pytest.param(name, marks=pytest.mark.slow(*{"jax", "tensorflow"} - {IN_CI.get(name)}))


@pytest.mark.parametrize("name", list(map(slow_elsewhere, MODELS)))
def test_scores_and_greedy_output_are_those_of_transformers_in_tfmp_and_in_ctranslate2(cli, name, tmp_path):
    ours, theirs = tfmp.Translator(imported(name, tmp_path / "run"), device="cpu"), answers(name)
    sources, targets, scores, greedy = ([a[key] for a in theirs] for key in ("source", "target", "score", "greedy"))
    assert ours.score(sources, targets) == pytest.approx(scores, abs=0.01)
    assert [ours.score(sources[at : at + 1], targets[at : at + 1])[0] for at in (3, 6)] == pytest.approx(
        scores[3:7:3], abs=0.01
    )
    assert ours.translate(sources[:6], beam_size=1, max_output_length=12) == greedy[:6]

    cli.ok("export", "--model_dir", tmp_path / "run", "--format", "ctranslate2", "--output_dir", tmp_path / "ct2")
    exported, tokens = ctranslate2.Translator(str(tmp_path / "ct2")), np.array(ours._loaded.tokenizers.target.tokens)
    opens = ours._loaded.tokenizers.opening_length  # the caller then ends the source, too
    ends = {"source_ids": None if opens else -1, "target_ids": -1}
    pieces = [[tokens[answer[key][:end]].tolist() for answer in theirs] for key, end in ends.items()]
    # Marian's banned padding token gets no probability there.
    tolerance = {"rel": 0.002, "abs": 0.01} if name == "marian" else {"abs": 0.01}
    assert [sum(each.log_probs) for each in exported.score_batch(*pieces)] == pytest.approx(scores, **tolerance)
    forced = [target[:opens] for target in pieces[1]] if opens else None
    found = exported.translate_batch(pieces[0], forced, beam_size=1, max_decoding_length=12 + opens)
    assert [each.hypotheses[0][opens:] for each in found] == [tokens[each["greedy_ids"]].tolist() for each in theirs]


@pytest.mark.slow
def test_languages_are_given_for_each_call_and_a_sentence_stays_within_the_learned_positions(cli, tmp_path):
    cli.ok("import_hf", "--model", FOLDER / "mbart", "--output_dir", run := tmp_path / "run")
    (text := tmp_path / "in").write_text("red dog.\n")
    translate = ("translate", "--model_dir", run, "--input", text, "--source_language", "en")
    assert "--target_language" in cli.refused(*translate)
    assert [cli.ok(*translate, "--target_language", code).out for code in ("de", "en_XX")] == [
        "rot Hund.\n",
        "red dog.\n",
    ]
    pair = ("--model_dir", run, "--source", text, "--target", text, "--source_language", "en", "--target_language")
    assert float(cli.ok("score", *pair, "en").out) > float(cli.ok("score", *pair, "de").out) + 3
    assert json.loads(cli.ok("evaluate", *pair, "en", "--json").out)["chrf"] == 100

    ours, long = tfmp.Translator(run, device="cpu"), "red dog " * 200
    languages = {"source_language": "en", "target_language": "de"}
    assert ours.translate([long], max_input_length=1000, max_output_length=1000, beam_size=1, **languages)[0]
    with pytest.raises(tfmp.TfmpError, match=r"model's positions \(320\)"):
        ours.score([long], ["rot"], **languages)


@pytest.mark.slow("jax")
def test_the_stored_prefix_applies_unless_another_is_given_and_a_banned_token_is_never_written(tmp_path):
    def favour_padding(weights):
        weights["final_logits_bias"][0, -1] = 100

    change_weights(folder := copied("marian", tmp_path), favour_padding)
    ours = tfmp.Translator(imported(folder, tmp_path / "run", "--source_prefix", ">>deu<< "), device="cpu")
    stored, same, none = (ours.score(["three."], ["drei."], source_prefix=prefix) for prefix in (None, ">>deu<< ", ""))
    assert stored == same != none
    assert ours.translate(["runs tree."], beam_size=1) == ["läuft Baum."]


def test_distances_fall_in_t5_s_buckets():
    both_ways, back = distance_buckets(32, 128, looks_ahead=True), distance_buckets(32, 128, looks_ahead=False)
    assert [both_ways[128 + offset] for offset in (0, -7, -11, -12, -16, -64, -128, 1, 8, 128)] == [
        0,
        7,
        8,
        9,
        10,
        14,
        15,
        17,
        24,
        31,
    ]
    assert [back[128 + offset] for offset in (5, 0, -15, -18, -19, -112, -113)] == [0, 0, 15, 16, 17, 30, 31]


def enlarge(weights):
    weights["encoder.block.1.layer.1.DenseReluDense.wi.weight"] *= 300
    weights["encoder.block.1.layer.1.DenseReluDense.wo.weight"] *= 1000


@pytest.mark.slow
def test_a_model_that_outgrows_fp16_is_refused_before_it_trains_or_translates(cli, tmp_path):
    change_weights(folder := copied("t5", tmp_path), enlarge)
    run = imported(folder, tmp_path / "parent")
    (tmp_path / "in").write_text("one red dog.\n")
    arguments = ("--model_dir", run, "--input", tmp_path / "in", "--precision", "fp16", "--device", "cpu")
    assert "line 1 is not finite in fp16" in cli.refused("translate", *arguments)
    corpus = f"data.train=[{{source: {tmp_path / 'in'}, target: {tmp_path / 'in'}}}]"
    settings = [
        part
        for each in (corpus, f"train.init_from={run}", "data.max_length=16", "train.batch_tokens=32")
        for part in ("--set", each)
    ]
    arguments = ("--config", "finetune.yml", "--model_dir", tmp_path / "run", "--precision", "fp16", "--device", "cpu")
    message = cli.refused("train", *arguments, *settings, code=4)
    assert "encoder.1.ffn is the first layer to overflow" in message and "--precision bf16" in message
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.slow
def test_renormalize_logits_gives_a_banned_token_no_say_and_is_exported(cli, tmp_path):
    def search(bias):
        folder = copied("marian", tmp_path / str(bias))
        change_weights(folder, lambda weights: weights["final_logits_bias"][0, -1:].fill(bias))
        change_json(folder / "generation_config.json", renormalize_logits=True)
        run = imported(folder, tmp_path / str(bias) / "run")
        return tfmp.Translator(run, device="cpu").search([">>deu<< cat tree two one."])[0]

    favoured, never = search(30), search(-30)
    assert [each.text for each in favoured] == [each.text for each in never]
    assert [each.score for each in favoured] == pytest.approx([each.score for each in never], abs=1e-3)
    cli.ok("export", "--model_dir", tmp_path / "30/run", "--format", "huggingface", "--output_dir", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["renormalize_logits"]


@pytest.mark.slow("jax")
def test_a_multilingual_model_is_refused_a_source_without_one_of_its_codes(cli, tmp_path):
    run = imported(folder := multilingual_marian(tmp_path), tmp_path / "run")
    (text := tmp_path / "in").write_text(">>deu<< three.\n\n>>xyz<< three.\n")
    pairs = ("--source", text, "--target", text)
    for command, *files in (("translate", "--input", text), ("score", *pairs), ("evaluate", *pairs)):
        message = cli.refused(command, "--model_dir", run, *files)
        assert "Line 3" in message and ">>deu<<, >>fra<<" in message
    ours = tfmp.Translator(run, device="cpu")
    with pytest.raises(tfmp.TfmpError, match=">>fra<<"):
        ours.translate(["three."])
    first, second, both = ours.translate([">>deu<< red tree.", ">>deu<< five.", ">>deu<< red tree. five."])
    assert both == f"{first} {second}" and ours.translate(["five."], target_language="de") == [second]
    arguments = ("--model", folder, "--output_dir", tmp_path / "other", "--source_prefix", ">>de<< ")
    assert ">>deu<<, >>fra<<" in cli.refused("import_hf", *arguments)
    text.write_text("three.\n")
    settings = ("--set", f"data.train=[{{source: {text}, target: {text}}}]", "--set", f"train.init_from={run}")
    arguments = ("--config", "finetune.yml", "--model_dir", tmp_path / "tuned", "--device", "cpu", *settings)
    assert ">>deu<<, >>fra<<" in cli.refused("train", *arguments)


@pytest.mark.slow("jax")
def test_a_t5_whose_input_table_is_stored_under_the_decoder_alone(tmp_path):
    def as_madlad(weights):
        weights["decoder.embed_tokens.weight"] = weights.pop("shared.weight")
        weights.pop("encoder.embed_tokens.weight", None)

    change_weights(folder := copied("flan_t5", tmp_path), as_madlad)
    sources, targets, scores = ([a[key] for a in answers("flan_t5")[:3]] for key in ("source", "target", "score"))
    ours = tfmp.Translator(imported(folder, tmp_path / "run"), device="cpu")
    assert ours.score(sources, targets) == pytest.approx(scores, abs=0.01)


def test_float16_is_not_exported_for_a_model_that_outgrows_it_and_bfloat16_is(cli, tmp_path):
    change_weights(folder := copied("t5", tmp_path), enlarge)
    run = imported(folder, tmp_path / "run")
    arguments = ("export", "--model_dir", run, "--format", "ctranslate2", "--output_dir", tmp_path / "out")
    message = cli.refused(*arguments, "--quantization", "float16")
    assert "encoder.1.ffn" in message and "bfloat16" in message and not (tmp_path / "out").exists()
    cli.ok(*arguments, "--quantization", "bfloat16")
    (found,) = ctranslate2.Translator(str(tmp_path / "out")).score_batch([["\u2581one"]], [["\u2581eins"]])
    assert np.isfinite(found.log_probs).all()
