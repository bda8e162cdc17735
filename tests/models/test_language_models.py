"""Imported language models against what `transformers` computed, and what training and the search do with one."""

import json

import numpy as np
import pytest

import tfmp
from tests.pretrained import LANGUAGE_MODELS, answers, change_json, change_weights, copied, imported
from tests.steps import first_gradient, make_step, relative_error, some_rows, stage
from tests.support import GEMMA, NO_DROPOUT, events
from tfmp.checkpoints.trained import open_trained

pytestmark = pytest.mark.engine
IN_CI = {"llama": "jax", "gemma3": "tensorflow"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow(*{"jax", "tensorflow"} - {IN_CI.get(name)}))
        for name in LANGUAGE_MODELS
    ],
)
def test_scores_and_greedy_output_are_those_of_transformers(name, tmp_path):
    ours, theirs = tfmp.Translator(imported(name, tmp_path / "run"), device="cpu"), answers(name)
    sources, targets, scores, greedy = ([a[key] for a in theirs] for key in ("source", "target", "score", "greedy"))
    assert ours.score(sources, targets) == pytest.approx(scores, abs=0.01)
    assert ours.translate(sources[:6], beam_size=1, max_output_length=12) == greedy[:6]


@pytest.mark.slow
def test_beams_that_share_a_prompt_score_as_their_texts_do_and_sampling_works(tmp_path):
    ours = tfmp.Translator(imported("gemma3", tmp_path / "run"), device="cpu")
    sources = [answer["source"] for answer in answers("gemma3")[:5]] * 3
    found = [each[0] for each in ours.search(sources, beam_size=3, batch_size=4)]
    texts = [each.text for each in found]
    assert [each.log_probability for each in found] == pytest.approx(ours.score(sources, texts), abs=1e-3)
    assert ours.translate(sources, sampling_topk=1) == ours.translate(sources, beam_size=1) == texts


@pytest.mark.slow
@pytest.mark.parametrize(("name", "end", "other"), [("qwen3", "<|close|>", "<end>"), ("qwen2", "<end>", "\u010a")])
def test_any_end_token_stops_it_and_so_does_a_line_break_without_a_template(tmp_path, name, end, other):
    """The model is made to write the other token where it would have ended."""
    folder, tokens = copied(name, tmp_path), open_trained(imported(name, tmp_path / "plain")).tokenizers.target.tokens

    def swapped(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
        rows = [tokens.index(end), tokens.index(other)]
        weights["lm_head.weight"][rows] = weights["lm_head.weight"][rows[::-1]]

    change_weights(folder, swapped)
    change_json(folder / "config.json", tie_word_embeddings=False)
    ours = tfmp.Translator(
        imported(folder, tmp_path / "run", "--prompt", "Into German: {source}\nGerman:"), device="cpu"
    )
    sources, greedy = ([answer[key] for answer in answers(name)[1:5]] for key in ("source", "greedy"))
    for search in ({"beam_size": 1}, {"beam_size": 2}, {"sampling_topk": 1}):
        assert ours.translate(sources, **search) == greedy


@pytest.mark.slow
def test_logits_and_the_last_block_for_the_targets_alone_give_the_same_gradient_with_smaller_matmuls(
    engine, monkeypatch
):
    """The last block's first layer is as wide as the vocabulary."""
    from tfmp.models.causal_lm.blocks import FeedForward

    rows, outcomes = some_rows(joined=True), []
    for capacity, mixes_positions in ((None, True), (10, True), (10, False)):
        monkeypatch.setattr(FeedForward, "mixes_positions", mixes_positions)
        step = make_step(engine, *GEMMA, *NO_DROPOUT[:2])
        step.task.model.target_capacity = capacity
        flops = [matmul.flops for matmul in step.trainer.inspect(stage(step, rows)).matmuls]
        a_prompt_token = step.task.model.training_flops(16)[0]
        outcomes.append((*first_gradient(step, rows), flops.count(2 * 4 * 10 * 32 * 128), a_prompt_token))
    for metrics, gradient, *_ in outcomes[1:]:
        assert metrics.loss == pytest.approx(outcomes[0][0].loss)
        assert relative_error(gradient, outcomes[0][1]) < 1e-5
    assert [outcome[2] for outcome in outcomes] == [0, 3, 6]
    assert outcomes[1][3] - outcomes[2][3] == 6 * 3 * 32 * 64


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["finetune.yml", "lora.yml"])
def test_it_learns_a_new_direction_from_its_prompt_and_resumes_exactly(cli, tmp_path, preset):
    pairs = [(answer["source"], answer["target"]) for answer in answers("qwen3")[:5]]
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    corpora = [{"path": "pairs.tsv"}, {"path": "pairs.tsv", "reverse": True}]
    data = {"train": corpora, "eval": corpora[1], "source_language": "en", "target_language": "de", "max_length": 128}
    data |= {"prompt": "Into {target_language}: {source}", "filters": {"eval_overlap": False}}
    train = {"init_from": str(imported("qwen3", tmp_path / "base")), "batch_tokens": 384, "effective_batch_tokens": 384}
    settings = {
        "data": data,
        "train": train | {"eval_every": 60, "save_every": 60},
        "optimizer": {"learning_rate": 0.02, "warmup_steps": 5},
    }
    (tmp_path / "mine.yml").write_text(json.dumps(settings))
    for name, steps in (("whole", 120), ("parts", 7), ("parts", 120)):
        flags = (
            "--model_dir",
            tmp_path / name,
            "--set",
            f"train.max_steps={steps}",
            *["--with_eval"] * (name == "whole"),
        )
        log = cli.ok("train", "--config", preset, tmp_path / "mine.yml", "--device", "cpu", *flags).err
    assert "with logits at 32 positions of each" in log
    np.testing.assert_equal(*(open_trained(tmp_path / name, "120").weights for name in ("whole", "parts")))
    before, *_, after = events(tmp_path / "whole", "eval")
    assert before["chrf"] < 30 < 95 < after["chrf"]
    ours, (english, german) = tfmp.Translator(tmp_path / "parts", device="cpu"), pairs[3]
    assert ours.translate([german], target_language="en") == [english]
    assert ours.translate([english], target_language="de-DE") == [german]
    assert "The average's" in cli.ok("average", "--model_dir", tmp_path / "whole", "--last", 2, "--device", "cpu").err
    other = ("--model_dir", tmp_path / "parts", "--set", "data.prompt='{source}'", "--set", "train.max_steps=121")
    assert "cannot resume exactly" in cli.refused("train", "--config", preset, tmp_path / "mine.yml", *other)
