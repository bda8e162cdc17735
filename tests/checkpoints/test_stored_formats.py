"""Run directories of every released format must open, whole, for good. Never regenerate these fixtures."""

import json
import shutil

import pytest

import tfmp
from tests.support import FIXTURES, ROOT, events
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import open_trained

pytestmark = pytest.mark.engine
STORED = FIXTURES / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))


def test_format_1_translates_and_scores_as_it_always_has():
    translator = tfmp.Translator(STORED / "run", device="cpu")
    assert translator.translate(EXPECTED["sources"]) == EXPECTED["translations"]
    assert translator.score(EXPECTED["sources"], EXPECTED["translations"]) == pytest.approx(
        EXPECTED["scores"], abs=1e-3
    )


def test_format_1_resumes_on_the_same_rows_with_the_same_dropout(cli, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    cli.ok("train", "--config", run / "config.yml", "--set", "train.max_steps=315", "--set", "train.log_every=1")
    assert [event["loss"] for event in events(run, "train")[-15:]] == pytest.approx(EXPECTED["next_losses"], rel=1e-3)
    assert RunDirectory(run).read_config().decoding.early_stop


@pytest.mark.slow("tensorflow")
def test_format_1_resumes_from_the_files_that_began_it_and_keeps_their_defaults(cli, tmp_path):
    """They name no tokenizer and no search."""
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    began_with = (run / "config.yml").read_text().partition("decoding:")[0].replace("model_dir: .", f"model_dir: {run}")
    (tmp_path / "mine.yml").write_text(began_with.replace("  sentencepiece_model: sentencepiece.model\n", ""))
    resume = ("train", "--config", tmp_path / "mine.yml", "--set", "train.max_steps=301", "--set")
    assert "was trained with 200" in cli.refused(*resume, "data.vocab_size=456")
    assert "resuming from step 300" in cli.ok(*resume, "data.vocab_size=200").err
    decoding = RunDirectory(run).read_config().decoding
    assert (decoding.early_stop, decoding.max_input_length) == (True, 256)


def test_format_1_finds_better_scores_once_its_search_is_told_to_go_on():
    translator = tfmp.Translator(STORED / "run", device="cpu")
    old, new = (
        [found[0].score for found in translator.search(EXPECTED["sources"], early_stop=stop)] for stop in (None, False)
    )
    assert new != old and all(later >= earlier - 1e-5 for earlier, later in zip(old, new, strict=True))


def test_format_2_resumes_a_keras_model_at_its_place_and_keeps_its_best(cli, tmp_path):
    run, nets = shutil.copytree(FIXTURES / "format_2" / "keras", tmp_path / "run"), ROOT / "tests" / "tasks" / "nets.py"
    own = ("--model", f"{nets}:linear", "--data", f"{nets}:points", "--with_eval")
    log = cli.ok("train", "--config", run / "config.yml", *own, "--set", "train.max_steps=12").err
    losses = [event["loss"] for event in events(run, "train")[-5:]]
    assert losses == pytest.approx([0.1365, 0.1434, 0.0347, 0.1494, 0.0675], abs=1e-4)
    assert "not exactly" not in log and "model.keras (step 5, the best" in log


@pytest.mark.slow("tensorflow")
def test_format_2_merges_an_adapter_into_its_base_and_resumes_it(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "format_2" / "lora", tmp_path / "run")
    ours, base = open_trained(run).weights, open_trained(STORED / "run").weights
    assert sum(abs(ours[name] - base[name]).sum() for name in base) == pytest.approx(43.8604, abs=1e-3)
    cli.ok("train", "--config", run / "config.yml", "--set", "train.max_steps=23")
    assert [event["loss"] for event in events(run, "train")] == pytest.approx([1.8062, 1.8624, 1.8821], abs=1e-3)
