"""What `prepare` knows, `train` says at every start; and what the system refuses gets a message."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.data.corpus_files import as_tsv, save
from tests.support import FIXTURES, events, tiny_arguments
from tfmp.data import statistics, token_cache
from tfmp.data.demo import demo_pairs

pytestmark = pytest.mark.framework
GREEK = [("one two", "\u03ad\u03bd\u03b1 \u03b4\u03cd\u03bf")] * 5


def warnings_of(outcome):
    return [line for line in outcome.err.splitlines() if line.startswith("warning")]


def test_train_gives_prepare_s_warnings_at_every_start_without_working_them_out_again(cli, tmp_path, monkeypatch):
    lengths = [2 + number * number % 17 for number in range(400)]
    shifted = [("we " * a, "wir " * b) for a, b in zip(lengths, lengths[3:], strict=False)]
    save(tmp_path / "a.tsv", as_tsv((*pair, "a licence") for pair in shifted))
    save(tmp_path / "b.tsv", as_tsv(GREEK))
    save(tmp_path / "val.tsv", as_tsv([*shifted[:2], ("a bad row",), *demo_pairs("test")[:2]]))
    model = FIXTURES / "format_1" / "run" / "sentencepiece.model"
    settings = (f"data.train=[{{path: {tmp_path}/a.tsv}}, {{path: {tmp_path}/b.tsv}}]", "data.max_length=64")
    settings += (f"data.eval={{path: {tmp_path}/val.tsv, skip_bad_rows: true}}", f"data.sentencepiece_model={model}")
    arguments = tiny_arguments(tmp_path / "run", *settings, "train.max_steps=1", "train.eval_metric=loss", "xla=false")
    arguments += ["--set", "data.filters.eval_overlap=false"]
    first = warnings_of(cli.ok("train", *arguments, "--with_eval"))
    for phrase in ("has 3 columns", "are unknown", "look misaligned", "also occur in training", "1 bad row", "alters"):
        assert any(phrase in warning for warning in first), phrase
    assert [event["pairs"] for event in events(tmp_path / "run", "eval")] == [4]
    monkeypatch.setattr(token_cache, "read_bare_pairs", lambda *_: pytest.fail("read again"))
    monkeypatch.setattr(statistics, "find_misalignment", lambda *_: pytest.fail("measured again"))
    assert warnings_of(cli.ok("train", *arguments)) == warnings_of(cli.ok("prepare", *arguments)) == first


def test_fine_tuning_on_a_new_script_loses_no_text_and_says_what_it_costs(cli, trained_run, tmp_path):
    save(tmp_path / "a.tsv", as_tsv(GREEK))
    settings = (f"train.init_from={trained_run}", f"data.train=[{{path: {tmp_path}/a.tsv}}]")
    outcome = cli.ok("prepare", *tiny_arguments(tmp_path / "run", *settings), "--json")
    assert (json.loads(outcome.out)["unknown_rate"], "single bytes" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"data.{key}=1e12" for key in ("vocab_size", "max_length")),
        *(f"model.{key}=1e12" for key in ("hidden_size", "ffn_size", "encoder_layers")),
        *(f"train.{key}=1e15" for key in ("batch_tokens", "effective_batch_tokens")),
        "decoding.beam_size=1e9",
        "num_gpus=1e9",
        "train.max_steps=1e400",
    ],
)
def test_an_absurd_size_is_refused_by_its_key(cli, tmp_path, setting):
    assert f"`{setting.partition('=')[0]}`" in cli.refused("prepare", *tiny_arguments(tmp_path, setting))


@pytest.mark.slow
def test_a_model_too_large_for_the_host_gets_a_message(cli, tmp_path):
    settings = ("model.hidden_size=1e6", "model.ffn_size=1e7", "xla=false")
    assert "memory" in cli.refused("train", *tiny_arguments(tmp_path, *settings))


@pytest.mark.parametrize("where", ["--config={}", "--set=data.train=[{{path: {}/a.tsv}}]", "--model_dir={}/run"])
def test_a_path_that_cannot_be_looked_at_is_named(cli, tmp_path, where):
    """Too long a name fails where a folder without permission does, and for root too."""
    path = tmp_path / ("x" * 300)
    assert str(path) in cli.refused("train", *tiny_arguments(tmp_path / "run"), where.format(path))


@pytest.mark.parametrize(
    ("module", "answer"), [("tfmp.cli.translate", "raise"), ("tfmp.config", "raise ImportError('it failed')")]
)
def test_a_signal_at_start_up_exits_75_whatever_the_interrupted_import_raises(tmp_path, module, answer):
    script = f"""
import os, sys
class Interrupted:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                exec("os.kill(os.getpid(), {signal.SIGTERM.value}); sum(range(10**5))")
            except KeyboardInterrupt:
                {answer}
sys.meta_path.insert(0, Interrupted())
from tfmp.cli.main import run
run()
"""
    save(tmp_path / "launch.py", script)
    command = [sys.executable, "-m", "launch", "prepare", "--config", "demo.yml"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, "Traceback" in finished.stderr) == (75, False)


def test_a_report_on_a_long_run_holds_few_points_and_every_skipped_step(tmp_path, monkeypatch):
    from tfmp.report import history

    monkeypatch.setattr(history, "_MOST_LOG_LINES", 100)
    run = shutil.copytree(FIXTURES / "format_1" / "run", tmp_path / "run")
    lines = ({"event": "train", "step": step, "skipped_steps": step % 2} for step in range(1, 1002))
    save(run / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    (found,) = history.read_histories([run])
    assert (len(found.events) <= 100, found.latest("train")["step"]) == (True, 1001)
    assert sum(found.values("train", history.field("skipped_steps"))) == 501
