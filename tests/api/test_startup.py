"""A real run on the CPU, whose start takes it for a roomy GPU with made-up timings."""

import gc
import os
import shutil
import signal
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

from tests.diagnostics.benchmarks.made_up import GIB, GPU, gpu_query_of, measurement
from tests.support import events, tiny_arguments
from tfmp.api import startup, train_seq2seq
from tfmp.checkpoints.metrics_file import read_events
from tfmp.kernels.reference import ReferenceKernels
from tfmp.kernels.target import Target
from tfmp.processes import side_by_side
from tfmp.tasks.seq2seq.task import Seq2SeqTask
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.trainer import Session

pytestmark = pytest.mark.engine


@pytest.mark.slow("jax")
def test_the_step_is_prepared_while_the_others_work_and_takes_autotune_s_choice(cli, tmp_path, monkeypatch):
    prepared, is_prepared = [], threading.Event()
    start, example_batch = side_by_side.SideBySide.__init__, Seq2SeqTask.example_batch

    def note_prepared(self):
        prepared.append(self.shape.batch_tokens)
        is_prepared.set()
        return example_batch(self)

    def measure(_, work, *__, **___):
        assert is_prepared.wait(120)
        return measurement(work, 1 + abs(work.shape.batch_tokens - 256))

    roomy = gpu_query_of("H100", (9, 0), memory=79 * GIB)
    monkeypatch.setattr(side_by_side.SideBySide, "__init__", lambda self, *_: start(self, GPU, roomy))
    monkeypatch.setattr(side_by_side, "run_in_child", measure)
    monkeypatch.setattr(Seq2SeqTask, "example_batch", note_prepared)
    monkeypatch.setenv("TFMP_CACHE_DIR", str(tmp_path / "cache"))
    settings = ("train.batch_tokens=auto", "train.effective_batch_tokens=512")
    cli.ok("train", *tiny_arguments(tmp_path / "run", *settings), "--mixed_precision")
    (began,), (baseline,) = (events(tmp_path / "run", kind) for kind in ("start", "baseline"))
    assert prepared == [512]
    assert (began["batch"]["rows"], began["batch"]["micro_batches"]) == (8, 2)
    assert baseline["step_seconds"] == 257


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_first_step_runs_while_fp32_compiles_and_the_second_waits_for_its_timing(
    cli, tmp_path, monkeypatch, is_stopped
):
    steps, start, queue, ended = [], side_by_side.SideBySide.__init__, Session._queue, threading.Event()

    is_compiling = threading.Event()

    def note_step(self, *arguments, **keywords):
        is_compiling.set()
        time.sleep(0.6)  # in which fp32 must not be timed
        queue(self, *arguments, **keywords)
        steps.append(self.step)

    def measure(_, work, __, share, **___):
        assert is_compiling.wait(120)
        with share.timing():
            if is_stopped:
                os.kill(os.getpid(), signal.SIGTERM)
                ended.wait(120)
            time.sleep(0.3)
            steps.append("fp32")
        return measurement(work, 2)

    roomy = gpu_query_of("H100", (9, 0), memory=79 * GIB)
    monkeypatch.setattr(side_by_side.SideBySide, "__init__", lambda self, *_: start(self, GPU, roomy))
    monkeypatch.setattr(side_by_side, "run_in_child", measure)
    monkeypatch.setattr(Session, "_queue", note_step)
    monkeypatch.setenv("TFMP_CACHE_DIR", str(tmp_path / "cache"))
    cli.run("train", *tiny_arguments(tmp_path / "run", "train.max_steps=2", "train.log_every=2"), "--mixed_precision")
    taken, logged = list(steps), [event["event"] for event in read_events(tmp_path / "run" / "metrics.jsonl")]
    ended.set()
    assert taken == ([1] if is_stopped else [1, "fp32", 2])
    assert logged == ["start", *["baseline"] * (not is_stopped), "train", "checkpoint"]


@pytest.mark.slow
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_step_that_was_loaded_during_the_comparison_is_kept_only_if_its_kernels_pass(
    cli, trained_run, tmp_path, monkeypatch, request, is_faulty
):
    hoped, start, built = KernelChoice(("norm",), target=Target((9, 0), 87)), side_by_side.SideBySide.__init__, []

    steps, is_built, load = [], threading.Event(), train_seq2seq.Seq2SeqStartup._load

    def note_step(*arguments):
        loaded = load(*arguments)
        steps.append(weakref.ref(loaded[0].trainer))
        return loaded

    def build(choice):
        built.append((choice.fused, sum(step() is not None for step in steps)))
        is_built.set()
        return ReferenceKernels()

    def compare(*_):
        assert is_built.wait(120)
        return hoped.without({"norm": "it is wrong"} if is_faulty else {})

    def losses(name):
        shutil.copytree(trained_run, tmp_path / name)
        cli.ok("train", *tiny_arguments(tmp_path / name, "train.max_steps=202"), "--nobaseline")
        return events(tmp_path / name, "train")[-1]["loss"]

    plain, roomy = losses("plain"), gpu_query_of("H100", (9, 0), memory=79 * GIB)
    monkeypatch.setattr(side_by_side.SideBySide, "__init__", lambda self, *_: start(self, GPU, roomy))
    monkeypatch.setattr(train_seq2seq, "choose_kernels", lambda *_: hoped)
    monkeypatch.setattr(train_seq2seq, "verified_kernels", compare)
    monkeypatch.setattr(KernelChoice, "build", build)
    monkeypatch.setattr(train_seq2seq.Seq2SeqStartup, "_load", note_step)
    request.addfinalizer(gc.enable)
    gc.disable()
    assert losses("early") == plain
    assert built == [(("norm",), 0), *[((), 0)] * is_faulty]  # with no earlier step alive


@pytest.mark.slow("jax")
def test_evaluation_compiles_in_the_background_and_changes_no_result(cli, tmp_path, monkeypatch):
    from tfmp.generate.predictor import Ensemble

    tracers, build, start = [], Ensemble.__init__, side_by_side.SideBySide.__init__

    def note_tracer(self, *arguments):
        tracers.append(threading.current_thread().name.rpartition("_")[0])
        build(self, *arguments)

    def train(name):
        settings = ("train.max_steps=20", "train.eval_every=20", "train.eval_metric=bleu", "xla=true")
        cli.ok("train", *tiny_arguments(tmp_path / name, *settings, "decoding.max_output_length=8"), "--with_eval")
        return [
            (event["loss"], event.get("bleu")) for kind in ("train", "eval") for event in events(tmp_path / name, kind)
        ]

    monkeypatch.setattr(Ensemble, "__init__", note_tracer)
    in_turn, programs = train("in_turn"), len(tracers)
    roomy = gpu_query_of("H100", (9, 0), memory=79 * GIB)
    monkeypatch.setattr(side_by_side.SideBySide, "__init__", lambda self, *_: start(self, GPU, roomy))
    assert train("beside") == in_turn
    assert programs >= 2 and tracers == ["tfmp-evaluation"] * programs + ["tfmp-precompiling"] * programs


def test_workers_fuse_only_what_all_of_them_can():
    process_group = SimpleNamespace(gather=lambda own: [own, {"norm": "it is wrong"}])
    agreed = startup.fused_on_every_worker(KernelChoice(("attention", "norm")), process_group)
    assert (agreed.fused, agreed.reasons) == (("attention",), {"norm": "on worker 1 it is wrong"})
