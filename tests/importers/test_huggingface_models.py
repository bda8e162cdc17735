"""Imported models against what `transformers` computed."""

import ctranslate2
import numpy as np
import pytest

import tfmp
from tests.pretrained import MODELS, answers, change_weights, copied, imported
from tfmp.models.positions import distance_buckets

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("name", MODELS)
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
    pieces = [[tokens[answer[key][:-1]].tolist() for answer in theirs] for key in ("source_ids", "target_ids")]
    # Marian's banned padding token gets no probability there.
    tolerance = {"rel": 0.002, "abs": 0.01} if name == "marian" else {"abs": 0.01}
    assert [sum(each.log_probs) for each in exported.score_batch(*pieces)] == pytest.approx(scores, **tolerance)
    found = exported.translate_batch(pieces[0], beam_size=1, max_decoding_length=12)
    assert [each.hypotheses[0] for each in found] == [tokens[answer["greedy_ids"]].tolist() for answer in theirs]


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


@pytest.mark.slow("jax")
def test_a_model_that_outgrows_fp16_is_refused_before_it_trains_or_translates(cli, tmp_path):
    def enlarge(weights):
        weights["encoder.block.1.layer.1.DenseReluDense.wi.weight"] *= 300
        weights["encoder.block.1.layer.1.DenseReluDense.wo.weight"] *= 1000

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
