import logging
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.steps import flat
from tests.support import events, tiny_arguments
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.data.stream import RowStream
from tfmp.errors import OutOfMemoryError
from tfmp.tasks.seq2seq import task
from tfmp.tasks.seq2seq.validation import Validator
from tfmp.training import trainer
from tfmp.training.metrics import throughput

pytestmark = pytest.mark.engine
FIELDS = {"step", "loss", "learning_rate", "grad_norm", "steps_per_s", "source_tokens_per_s", "target_tokens_per_s"}
FIELDS |= {"tokens_per_s", "speedup_vs_fp32", "mfu", "padding", "input_wait", "loss_scale", "skipped_steps", "gpus"}


def test_the_model_learns_and_every_sink_gets_the_same_figures(trained_run):
    logged = events(trained_run, "train")
    assert all(set(event) >= FIELDS for event in logged)
    assert logged[-1]["loss"] < logged[0]["loss"] / 2
    assert [logged[-1][key] for key in ("speedup_vs_fp32", "mfu", "loss_scale", "gpus", "communication_wait")] == [
        None
    ] * 5
    for event in logged[1:]:
        assert event["tokens_per_s"] == pytest.approx(event["steps_per_s"] * 2 * 512 * (1 - event["padding"]))
    records = LegacyEventFileLoader(str(next(trained_run.glob("events.*")))).Load()
    charted = [value.simple_value for record in records for value in record.summary.value if value.tag == "train/loss"]
    assert charted == pytest.approx([event["loss"] for event in logged])


@pytest.mark.slow
def test_two_replicas_evaluating_and_stopping_early(cli, tmp_path, monkeypatch):
    """One run shows several things, since each run compiles."""
    compiled, waits = [], []
    clock = SimpleNamespace(leap=0, perf_counter=lambda: time.perf_counter() + clock.leap)
    monkeypatch.setattr(throughput, "time", clock)
    evaluate, settle = Validator.evaluate, trainer.Session._settle

    def watched_evaluate(self, *arguments):
        logging.basicConfig(force=True)  # as a library might, mid-run
        clock.leap += 1000
        results = evaluate(self, *arguments)
        compiled.append((self._step.trainer.compilations(), len(self.scorer.shapes), len(self.decoder.shapes)))
        return results

    def watched_settle(self):
        waits.append(self.step)
        settle(self)

    monkeypatch.setattr(Validator, "evaluate", watched_evaluate)
    monkeypatch.setattr(trainer.Session, "_settle", watched_settle)
    settings = ("train.max_steps=90", "train.log_every=10", "train.eval_every=10", "train.eval_metric=chrf")
    settings += ("train.early_stopping={patience: 4, min_improvement: 100}", "train.keep_checkpoints=1", "num_gpus=2")
    log = cli.ok("train", *tiny_arguments(tmp_path, *settings, "decoding.beam_size=1"), "--with_eval").err
    logging.getLogger().handlers.clear()

    trained, evaluated = events(tmp_path, "train"), events(tmp_path, "eval")
    assert [event["step"] for event in evaluated] == [10, 20, 30, 40, 50]
    assert "no gain in chrf" in log
    assert all(event["pairs"] == 200 for event in evaluated)
    best = max(evaluated, key=lambda event: event["chrf"])["step"]
    assert RunDirectory(tmp_path).steps() == sorted({best, 50})
    assert len(set(compiled)) == 1
    assert set(waits) == {0, 1, 2, 10, 20, 30, 40, 50}  # the host waits for the device nowhere else
    assert log.count("step 40 |") == 1
    assert "512 source tokens and as many target tokens a step, padding included = 2 replica(s)" in log
    assert trained[-1]["tokens_per_s"] / trained[-1]["steps_per_s"] > 2 * 256
    assert trained[-1]["seconds_apart"]["evaluating"] // 1000 == 4  # each evaluation's leap, and none in training
    assert trained[-1]["training_seconds"] < 1000


@pytest.mark.slow
def test_a_starved_input_is_named_once_and_an_epoch_limit_ends_the_run(cli, tmp_path, monkeypatch):
    take, run_step = RowStream.take, trainer.Session.run_step
    compiled = []

    def slow_take(self, count):
        while self.cursor.rows_taken and not compiled:  # or the queue would fill while step 1 compiles
            time.sleep(0.01)
        time.sleep(0.2)  # well over a step, even on a busy machine
        return take(self, count)

    monkeypatch.setattr(RowStream, "take", slow_take)
    monkeypatch.setattr(trainer.Session, "run_step", lambda *arguments: compiled.append(run_step(*arguments)))
    settings = ("train.max_steps=1000", "train.max_epochs=2", "train.log_every=8")
    log = cli.ok("train", *tiny_arguments(tmp_path, *settings), "--profile_steps", "20:21").err
    assert max(event["input_wait"] for event in events(tmp_path, "train")) > 0.2
    assert log.count("Input is the limit") == 1
    assert "`train.max_epochs` (2) reached" in log
    assert RunDirectory(tmp_path).newest_intact().manifest.progress.cursor.epoch == 2
    assert list((tmp_path / "profile").rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("precision", "remedy", "skips"), [("fp16", "--precision bf16", 31), ("bf16", "learning_rate", 0)]
)
@pytest.mark.slow("jax")
def test_endless_overflow_exits_4_and_keeps_the_last_good_checkpoint(
    cli, tmp_path, monkeypatch, precision, remedy, skips
):
    batch_of = task.Seq2SeqTask.batch_of

    def poisoned(self, number, pairs):
        batch = batch_of(self, number, pairs)
        return replace(batch, scalars=batch.scalars * np.array([1, np.inf if number > 4 else 1], np.float32))

    monkeypatch.setattr(task.Seq2SeqTask, "batch_of", poisoned)
    settings = ("train.max_steps=100", "train.save_every=4", "train.log_every=1", f"precision={precision}")
    message = cli.refused("train", *tiny_arguments(tmp_path, *settings), "--nobaseline", code=4)
    assert remedy in message and "The first non-finite value arose in the loss" in message
    assert sum(event["skipped_steps"] for event in events(tmp_path, "train")) == skips
    kept = RunDirectory(tmp_path).newest_intact()
    assert np.isfinite(flat(kept.state["weights"])).all()
    assert kept.state["scalars"]["updates"] == 4


@pytest.mark.slow("jax")
def test_a_divergence_names_the_layer_where_it_began(cli, tmp_path, monkeypatch):
    def with_one_huge_matrix(shapes, seed):
        weights = initial_weights(shapes, seed)
        return weights | {"decoder.0.ffn.output.kernel": weights["decoder.0.ffn.output.kernel"] * 1e6}

    initial_weights = task.initial_weights
    monkeypatch.setattr(task, "initial_weights", with_one_huge_matrix)
    arguments = tiny_arguments(tmp_path, "precision=fp16", "train.max_steps=40")
    assert "arose in the output of decoder.0.ffn" in cli.refused("train", *arguments, "--nobaseline", code=4)


def test_fine_tuning_takes_architecture_weights_and_tokenizer_and_a_fresh_optimizer(cli, trained_run, tmp_path):
    settings = (
        f"train.init_from={trained_run}",
        "data.train.0.split=test",
        "data.eval=null",
        "data.vocab_size=900",
        "model=null",
        "train.max_steps=2",
    )
    assert "`data.vocab_size` (900) has no effect" in cli.ok("train", *tiny_arguments(tmp_path, *settings)).err
    assert "Nothing to do" in cli.ok("train", *tiny_arguments(tmp_path, *settings)).err
    assert (tmp_path / "sentencepiece.model").read_bytes() == (trained_run / "sentencepiece.model").read_bytes()
    assert events(tmp_path, "train")[0]["loss"] < events(trained_run, "train")[0]["loss"]
    assert RunDirectory(tmp_path).newest_intact().state["scalars"]["updates"] == 2


def test_an_evaluation_pair_beyond_the_token_budget_is_refused_at_the_start(cli, tmp_path):
    (tmp_path / "long.txt").write_text("short\n" + "word " * 500 + "\n")
    corpus = f"data.eval={{source: {tmp_path}/long.txt, target: {tmp_path}/long.txt}}"
    message = cli.refused("train", *tiny_arguments(tmp_path / "run", corpus), "--with_eval")
    assert "Pair 2" in message
    assert "train.batch_tokens" in message


@pytest.mark.slow("tensorflow")
def test_an_evaluation_that_runs_out_of_memory_loses_no_step(cli, tmp_path, monkeypatch):
    def run_out(self, *arguments):
        raise OutOfMemoryError("Lower it.")

    monkeypatch.setattr(Validator, "evaluate", run_out)
    assert "Lower it." in cli.refused("train", *tiny_arguments(tmp_path, "train.eval_every=3"), "--with_eval")
    assert RunDirectory(tmp_path).steps() == [3]
