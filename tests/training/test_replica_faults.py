"""Faults that real GPUs and links have, planted on two logical devices."""

import subprocess
import sys

import pytest
from keras import ops

from tests.support import ROOT, events, tiny_arguments
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.engines.summing import Buckets
from tfmp.errors import HardwareError
from tfmp.training import parallel, trainer
from tfmp.training.parallel import TrialSum

pytestmark = pytest.mark.engine
LAYOUT = [("bfloat16", 20_000), ("bfloat16", 20_000), ("float16", 300), ("float32", 9)]
FAULTS = {
    "one value": lambda sums: [sums[0] + ops.cast(ops.arange(20_000) == 19_999, "bfloat16") * 2, *sums[1:]],
    "swapped": lambda sums: [sums[1], sums[0], *sums[2:]],
    "shifted": lambda sums: [ops.roll(sums[0], 4096, axis=0), *sums[1:]],
}


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.setattr("tfmp.engines.summing._BUCKET_BYTES", 40_000)
    split = Buckets.split
    return lambda fault: monkeypatch.setattr(Buckets, "split", lambda self, sums: split(self, fault(list(sums))))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_sum_passes_until_a_fault_is_planted(make_engine, plant, fault):
    engine = make_engine(replicas=2)
    assert TrialSum(engine, LAYOUT, 600).verify() > 0
    plant(FAULTS[fault])
    with pytest.raises(HardwareError, match="came out wrong on CPU:0, CPU:1"):
        TrialSum(engine, LAYOUT, 600).verify()


@pytest.mark.parametrize("replicas", [2, 7, 300])
def test_every_replica_adds_to_the_known_sums_and_they_are_exact_in_bfloat16(replicas):
    values = parallel._values(replicas)
    assert values.any(axis=1).all()
    assert 0 < values.sum(axis=0).min() <= values.sum(axis=0).max() <= 256


def test_a_wrong_sum_stops_the_run_before_it_writes_anything(cli, plant, tmp_path):
    plant(lambda sums: [bucket / 2 for bucket in sums])
    message = cli.refused("train", *tiny_arguments(tmp_path, "num_gpus=2"), code=3)
    assert "A trial sum over the replicas came out wrong" in message
    assert not RunDirectory(tmp_path).exists()


@pytest.mark.slow("jax")
def test_replicas_that_drift_apart_are_caught_and_never_saved(cli, tmp_path, monkeypatch):
    run_step = trainer.Session.run_step

    def corrupting(self, *arguments):
        run_step(self, *arguments)
        if self.step == 3:
            group = self.trainer.group
            bad = {"decoder.0.ffn.output.kernel": group("weights", 1)["decoder.0.ffn.output.kernel"] * 1.01}
            self.trainer.group = lambda name, replica=0: group(name, replica) | (bad if replica else {})

    monkeypatch.setattr(trainer.Session, "run_step", corrupting)
    message = cli.refused("train", *tiny_arguments(tmp_path, "num_gpus=2", "train.save_every=2"), code=3)
    assert "At step 4, decoder.0.ffn.output.kernel on CPU:1 is no longer" in message
    assert RunDirectory(tmp_path).steps() == [2]
    assert "known values came out right" in message
    assert all(0 < event["communication_wait"] <= 1 for event in events(tmp_path, "train"))
    assert "| communication wait " in message


HANGING = """
import ctypes, sys, time
from tfmp.checkpoints import writer
from tfmp.cli.main import run
from tfmp.engines import interconnect, opening
interconnect.SET_UP_SECONDS = 30 if "{where}" == "step" else 0
opening.load_framework(opening.choose_backend(None))
from tfmp.tasks.seq2seq import validation
from tfmp.training import parallel, trainer

def slow(function):
    return lambda *arguments: time.sleep(2.5) or function(*arguments)

def hanging(self, *arguments, run_step=trainer.Session.run_step):
    if self.step == 0:
        self.trainer.step = slow(self.trainer.step)
    elif self.step == 1:
        del self.trainer.step
        self.trainer.read_state = slow(self.trainer.read_state)
    elif self.step == 3:
        self._engine.fetch = lambda _: ctypes.CDLL(None).sleep(600)
    run_step(self, *arguments)

def never_arriving(self, verify=parallel.TrialSum.verify):
    self._trainer.step = lambda _: ctypes.CDLL(None).sleep(600)
    verify(self)

trainer.Session.run_step, parallel.TrialSum.verify = hanging, never_arriving
validation.Validator.evaluate = slow(validation.Validator.evaluate)
writer.write_checkpoint = slow(writer.write_checkpoint)
run()
"""


def hung(cli, where, *arguments):
    command = [sys.executable, "-c", HANGING.format(where=where), *cli.arguments("train", *arguments)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=180)
    assert finished.returncode == 3, finished.stderr
    return finished.stderr


@pytest.mark.slow("jax")
def test_a_hung_step_ends_the_job_and_slow_compiling_evaluating_and_saving_do_not(cli, tmp_path):
    """The checkpoint of step 3 is still being written when the time is up."""
    settings = ("train.step_timeout=1.5", "train.save_every=3", "train.eval_every=3", "train.eval_metric=loss")
    log = hung(cli, "step", *tiny_arguments(tmp_path, *settings), "--with_eval")
    assert "A step did not end within 1.5 s, so the CPU has hung. The same command goes on from step 3." in log
    assert RunDirectory(tmp_path).newest_intact().manifest.progress.step == 3


@pytest.mark.slow("tensorflow")
def test_a_sum_that_never_arrives_ends_the_job(cli, tmp_path):
    log = hung(cli, "sum", *tiny_arguments(tmp_path, "train.step_timeout=1", "num_gpus=2"))
    assert "A trial sum over the replicas did not arrive within 1 s" in log
