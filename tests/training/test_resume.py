import os
import shutil
import signal

import numpy as np
import pytest

from tests.steps import flat
from tests.support import events, tiny_arguments
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.tasks.seq2seq.validation import Validator

pytestmark = pytest.mark.engine
# In warm-up throughout, with dropout on; an epoch is 12 steps. No evaluation can gain 100, so patience is used.
SETTINGS = (
    "precision=fp16",
    "optimizer.warmup_steps=50",
    "optimizer.loss_scale=logmax",
    "optimizer.ema_decay=0.9",
    "train.log_every=1",
    "train.eval_every=5",
    "train.eval_metric=loss",
    "train.early_stopping={patience: 9, min_improvement: 100}",
)


def train(cli, folder, steps, *more):
    arguments = tiny_arguments(folder, *SETTINGS, f"train.max_steps={steps}", *more)
    return cli.ok("train", *arguments, "--with_eval", "--nobaseline")


@pytest.fixture(scope="module")
def first_seven(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seven") / "run"
    train(cli, folder, 7)
    return folder


def test_7_and_13_steps_are_20_even_in_a_moved_directory(cli, first_seven, tmp_path):
    train(cli, tmp_path / "whole", 20)
    moved = shutil.copytree(first_seven, tmp_path / "moved")
    with (moved / "metrics.jsonl").open("a") as metrics:  # as a kill after the last checkpoint leaves it
        metrics.write('{"event": "train", "step": 8, "loss": 0}\n{"event": "tra')
    log = cli.ok(
        "train", "--config", moved / "config.yml", "--set", "train.max_steps=20", "--with_eval", "--nobaseline"
    )
    assert "resuming from step 7; changed: train.max_steps 7 -> 20" in log.err

    whole, resumed = (RunDirectory(tmp_path / name).newest_intact() for name in ("whole", "moved"))
    assert set(whole.state) == {"weights", "adam_mean", "adam_square", "ema", "scalars"}
    for group in whole.state:
        assert np.array_equal(flat(whole.state[group]), flat(resumed.state[group])), group
    assert whole.manifest.progress.cursor == resumed.manifest.progress.cursor
    assert whole.manifest.progress.cursor.epoch == 1
    assert whole.manifest.progress.selection == resumed.manifest.progress.selection
    assert whole.manifest.progress.selection.evaluations_without_gain == 3
    keys = ("step", "loss", "learning_rate", "loss_scale", "grad_norm", "padding")
    logged = [[[event[key] for key in keys] for event in events(run, "train")] for run in (tmp_path / "whole", moved)]
    assert logged[0] == logged[1]


@pytest.mark.slow
def test_muon_takes_over_with_a_warning_and_then_resumes_exactly(cli, first_seven, tmp_path):
    whole, parted = (shutil.copytree(first_seven, tmp_path / name) for name in ("whole", "parted"))
    assert "The matrices' moments start from zero" in train(cli, whole, 11, "optimizer.name=muon").err
    train(cli, parted, 9, "optimizer.name=muon")
    assert "start from zero" not in train(cli, parted, 11, "optimizer.name=muon").err
    ours, theirs = (RunDirectory(run).newest_intact().state for run in (parted, whole))
    assert ours["muon_momentum"].keys() == {name for name in ours["weights"] if name.endswith(".kernel")}
    for group in theirs:
        assert np.array_equal(flat(ours[group]), flat(theirs[group])), group


@pytest.mark.slow("tensorflow")
def test_another_precision_and_replica_count_keep_the_optimizer(cli, first_seven, tmp_path):
    folder = shutil.copytree(first_seven, tmp_path / "run")
    before = RunDirectory(folder).newest_intact().state
    train(cli, folder, 8, "precision=bf16", "num_gpus=2")
    after = RunDirectory(folder).newest_intact().state
    assert after["scalars"]["updates"] == before["scalars"]["updates"] + 1
    assert np.all(flat(after["adam_square"]) >= 0.979 * flat(before["adam_square"]))
    assert events(folder, "start")[-1]["batch"]["tokens"] == 512


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.encoder_layers=2", "`model.encoder_layers` is 2 here and 1 there"),
        ("data.vocab_size=200", "`data.vocab_size` is 200"),
        ("data.source_end_token=false", "the tokenizer"),
        ("data.train.0.split=train", "The training data"),
        ("seed=2", "`seed` is 2"),
    ],
)
def test_a_change_that_would_make_another_run_is_refused_by_name(cli, first_seven, change, named):
    before = (first_seven / "config.yml").read_text()
    assert named in cli.refused("train", *tiny_arguments(first_seven, "train.max_steps=9", change))
    assert (first_seven / "config.yml").read_text() == before


def test_a_finished_run_is_left_alone_but_for_a_missing_average(cli, first_seven, tmp_path):
    run = RunDirectory(shutil.copytree(first_seven, tmp_path / "run"))
    assert "Nothing to do" in train(cli, run.path, 7, "train.average_last=2").err
    assert run.select("average")[0].manifest.averaged_steps == [7]  # step 5 was saved only for being the best


@pytest.mark.slow
def test_saves_for_a_best_score_neither_push_out_the_scheduled_ones_nor_are_averaged(cli, tmp_path):
    settings = ("train.eval_every=1", "train.save_every=4", "train.keep_checkpoints=3", "train.average_last=3")
    train(cli, tmp_path, 12, *settings, "precision=fp32", "train.early_stopping.patience=0")
    run = RunDirectory(tmp_path)
    assert len(events(tmp_path, "checkpoint")) > 8
    assert (run.steps(), run.select("average")[0].manifest.averaged_steps) == ([4, 8, 11, 12], [4, 8, 12])


@pytest.mark.parametrize("step", [5, 7])
@pytest.mark.slow("jax")
def test_a_signal_in_an_evaluation_saves_before_its_end_and_the_restart_evaluates(
    cli, first_seven, tmp_path, monkeypatch, step
):
    run, evaluate, calls = RunDirectory(tmp_path), Validator.evaluate, []

    def signalled(self, before, abandoned):
        calls.append(self)
        if len(calls) == (1 if step == 5 else 2):
            os.kill(os.getpid(), signal.SIGTERM)
            assert abandoned.wait(60)
            calls.append(run.steps())
        return evaluate(self, before, abandoned)

    arguments = tiny_arguments(tmp_path, *SETTINGS, "train.max_steps=7")
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "evaluate", signalled)
        assert f"Saved step {step}." in cli.refused("train", *arguments, "--with_eval", "--nobaseline", code=75)
    assert calls[-1][-1] == step
    with run.metrics_file.open("a") as metrics:  # as a restart leaves it that evaluates, and is killed before it saves
        metrics.write(f'{{"event": "eval", "step": {step}}}\n')
    train(cli, tmp_path, 7)
    whole, resumed = RunDirectory(first_seven).newest_intact(), run.newest_intact()
    assert np.array_equal(flat(whole.state["weights"]), flat(resumed.state["weights"]))
    assert whole.manifest.progress.selection == resumed.manifest.progress.selection
    assert [event["step"] for event in events(tmp_path, "eval")] == [5, 7]


def test_an_old_best_is_not_the_default_once_training_goes_on_unevaluated(cli, first_seven, tmp_path):
    run = RunDirectory(shutil.copytree(first_seven, tmp_path / "run"))
    cli.ok("train", *tiny_arguments(run.path, "train.max_steps=8"))
    assert [run.select(choice)[0].manifest.progress.step for choice in (None, "best")] == [8, 7]


@pytest.mark.slow("tensorflow")
def test_sigterm_saves_and_exits_75_after_about_ten_lines_of_start_up(cli, tmp_path):
    process = cli.start("train", *tiny_arguments(tmp_path, "train.max_steps=100000", "train.log_every=3"))
    start_up = []
    while not (line := process.stderr.readline()).startswith("step 3 "):
        assert line, start_up
        if not line.startswith(("  ...", "warning:")):  # a wait on a slow machine, or the demo's evaluation set
            start_up.append(line.split()[0])
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate()
    assert (process.returncode, out) == (75, "")
    assert "Run the same command" in err
    ours = [
        "Data:",
        "Tokenizer:",
        "Backend:",
        "Kernels:",
        "Device:",
        "Precision:",
        "TF32:",
        "Model:",
        "Batch:",
        "Run:",
        "Compiled",
    ]
    assert start_up == ours
    assert RunDirectory(tmp_path).steps() == [events(tmp_path, "train")[-1]["step"]]
