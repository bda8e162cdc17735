"""The two engines against each other, each in a process where the other cannot be imported."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.steps import relative_error
from tests.support import ROOT, events, tiny_arguments
from tfmp.checkpoints.run_directory import RunDirectory

pytestmark = pytest.mark.framework


def train_without(absent, folder, steps):
    script = f"import sys; sys.modules[{absent!r}] = None; from tfmp.cli.main import run; run()"
    command = [sys.executable, "-c", script, "train", *tiny_arguments(folder, f"train.max_steps={steps}")]
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_each_runs_alone_and_resumes_the_other_to_the_same_weights(tmp_path):
    train_without("jax", tmp_path / "tensorflow", 4)
    shutil.copytree(tmp_path / "tensorflow", tmp_path / "jax")
    train_without("jax", tmp_path / "tensorflow", 10)
    train_without("tensorflow", tmp_path / "jax", 10)

    folders = (tmp_path / "tensorflow", tmp_path / "jax")
    assert [events(folder, "start")[-1]["backend"] for folder in folders] == ["tensorflow", "jax"]
    losses = [[event["loss"] for event in events(folder, "train")] for folder in folders]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    ours, theirs = (RunDirectory(folder).newest_intact().state for folder in folders)
    assert relative_error(ours["adam_mean"], theirs["adam_mean"]) < 1e-4
    assert relative_error(ours["weights"], theirs["weights"]) < 1e-4
