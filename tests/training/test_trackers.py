"""The real clients, each in the process that tfmp starts for it. Only loopback ports of these tests are used."""

import json
import os
import shutil
import socket
import sqlite3
import struct
import sys
import time
from contextlib import closing, contextmanager, suppress

import pytest

from tests.support import events, tiny_arguments
from tfmp.checkpoints.manifest import FORMAT, Progress
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import TrainConfig
from tfmp.errors import StoppedError
from tfmp.training import trackers
from tfmp.training.metrics.reporter import Reporter
from tfmp.training.tracker_entries import Source
from tfmp.training.tracker_process import without_credentials

pytestmark = pytest.mark.framework
BOTH = ("mlflow", "wandb")


@pytest.fixture(autouse=True)
def local_trackers(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_")) or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    for name in ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.chdir(tmp_path)
    for name in ("PATIENCE_SECONDS", "HURRIED_SECONDS"):  # the machine may be busy
        monkeypatch.setattr(trackers, name, 120)


@pytest.fixture
def port():
    """Refuses connections until a test has it listen, and then never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


@contextmanager
def reporting(folder, names, step=0):
    run = RunDirectory(folder)
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": FORMAT}))
    run.config_file.write_text("seed: 1\n")
    with closing(Reporter(run, Progress(step=step), "cpu", TrainConfig(report_to=names), None)) as reporter:
        yield reporter


def sql(query):
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        return database.execute(query).fetchall()


def in_mlflow(key):
    return sql(f"select step, value from metrics where key = '{key}' order by timestamp, step")


def wandb_records(folder):
    """An offline run is a LevelDB log: blocks of 32 KiB, in which a record may come in several pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        content, at, record = file.read_bytes(), 7, b""
        while at + 7 <= len(content):
            _, length, piece = struct.unpack_from("<IHB", content, at)
            record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if piece in (1, 4):
                yield Record.FromString(record)
                record = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def in_wandb(folder, key):
    rows = [values(record.history.item) for record in wandb_records(folder)]
    return [(row["step"], row[key]) for row in rows if key in row]


def test_both_receive_a_run_and_its_resume(cli, tmp_path):
    def train(steps, *more):
        return cli.ok("train", *tiny_arguments("run", f"train.max_steps={steps}", "train.log_every=1", *more))

    train(2)
    assert "Nothing to do" in train(2, "train.report_to=[mlflow, wandb]").err
    assert len(in_mlflow("train/loss")) == len(in_wandb(tmp_path, "train/loss")) == 2
    resumed = train(4, "train.report_to=[mlflow, wandb]")
    assert not resumed.out and "warning: MLflow" not in resumed.err and "warning: Weights" not in resumed.err

    losses = [(event["step"], event["loss"]) for event in events("run", "train")]
    assert len(losses) == 4
    assert in_mlflow("train/loss") == in_wandb(tmp_path, "train/loss") == losses
    assert sql("select name, status from runs") == [("run", "FINISHED")]
    assert sql("select value from params where key = 'train.max_steps'") == [("2",)]
    assert sql("select value from tags where key = 'changed.train.max_steps'") == [("4",)]
    records = list(wandb_records(tmp_path))
    entries = [record.run for record in records if record.HasField("run")]
    assert len({entry.run_id for entry in entries}) == 1 and entries[0].display_name == "run"
    configs = [values(record.config.update) for record in records]
    assert [config["train.max_steps"] for config in configs if "train.max_steps" in config] == [2, 4]
    assert not [file for record in records for file in record.files.files]


@pytest.mark.slow
def test_steps_that_are_trained_again_are_sent_only_if_they_differ(tmp_path):
    with suppress(StoppedError), reporting(tmp_path / "run", BOTH) as reporter:
        for step in (1, 2, 3):
            reporter.record("train", step, {"loss": step})
        raise StoppedError("Stopped.")
    assert sql("select status from runs") == [("KILLED",)]
    with reporting(tmp_path / "run", BOTH, step=1) as reporter:
        reporter.record("train", 2, {"loss": 2})
        reporter.record("train", 3, {"loss": 0.5})
        reporter.record("eval", 3, {"loss": 1, "metrics": {"top@5": 0.75}, "samples": [{"source": "private"}]})
    assert in_mlflow("train/loss") == in_wandb(tmp_path, "train/loss") == [(1, 1), (2, 2), (3, 3), (3, 0.5)]
    assert in_mlflow("eval/top_5") == in_wandb(tmp_path, "eval/top@5") == [(3, 0.75)]
    assert b"private" not in b"".join(
        file.read_bytes() for file in [*tmp_path.rglob("*.wandb"), tmp_path / "mlflow.db"]
    )


def test_a_tracker_that_comes_back_gets_what_it_missed_and_a_deleted_entry_is_replaced(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "trackers").mkdir()
    (tmp_path / "run" / "trackers" / "mlflow.json").write_text(json.dumps({"id": "0" * 32, "folder": "gone"}))
    (tmp_path / "mlflow.db").write_text("This is no database, so the client fails until it is removed.")
    log, deadline = "", time.monotonic() + 120

    def wait_for(text):
        nonlocal log
        while text not in (log := log + capsys.readouterr().err):
            assert time.monotonic() < deadline, log
            time.sleep(0.05)

    with reporting(tmp_path / "run", ["mlflow"]) as reporter:
        reporter.record("train", 1, {"loss": 1})
        wait_for("warning: MLflow is not getting the metrics")
        (tmp_path / "mlflow.db").write_text("")
        wait_for("MLflow answers again")
        assert in_mlflow("train/loss") == [(1, 1)]
        assert sql("select status from runs") == [("RUNNING",)]
        sql("update runs set lifecycle_stage = 'deleted'")
        reporter.record("train", 2, {"loss": 2})
    log += capsys.readouterr().err
    assert log.count("is not getting") == 1 and log.count("is deleted or missing") == 2
    query = "select step from metrics join runs using (run_uuid) where lifecycle_stage = 'active' order by step"
    assert sql(query) == [(1,), (2,)]


def test_a_tracker_that_is_down_or_not_logged_in_is_said_once(tmp_path, port, monkeypatch, capfd):
    address = f"127.0.0.1:{port.getsockname()[1]}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
    monkeypatch.setenv("WANDB_MODE", "online")
    with reporting(tmp_path / "run", BOTH) as reporter:
        reporter.record("train", 1, {"loss": 1})
    out, log = capfd.readouterr()
    mlflow, wandb = sorted(log.splitlines())
    assert mlflow.startswith("warning: MLflow is not getting") and address in mlflow
    assert wandb.startswith("warning: Weights & Biases is not getting") and "login" in wandb
    assert not out and "hunter2" not in log
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


def test_a_tracker_that_hangs_does_not_hold_up_a_stop(tmp_path, port, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port.getsockname()[1]}")
    monkeypatch.setattr(trackers, "HURRIED_SECONDS", 0.2)
    port.listen()
    port.settimeout(120)
    with suppress(StoppedError), reporting(tmp_path / "run", ["mlflow"]) as reporter:
        connection, _ = port.accept()
        began = time.monotonic()
        reporter.record("train", 1, {"loss": 1})
        raise StoppedError("Stopped.")
    assert time.monotonic() - began < 5
    assert capsys.readouterr().err.count("warning: MLflow may lack the last metrics") == 1
    with connection:
        connection.settimeout(5)
        while connection.recv(4096):  # it ends, since the client is gone
            pass


def test_a_copy_gets_its_own_entry_and_a_moved_run_keeps_its_own(tmp_path):
    def source(name):
        return Source(tmp_path / name, "mlflow", {}, lambda *_: None)

    source("run").store_id("abc123")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert (source("run").stored_id(), source("copy").stored_id()) == ("abc123", None)
    (tmp_path / "run").rename(tmp_path / "moved")
    assert source("moved").stored_id() == "abc123"


def test_credentials_are_taken_out_of_messages(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:hun/ter2@db/runs?sslpassword=sesame")
    monkeypatch.setenv("WANDB_API_KEY", "k3y")
    message = without_credentials(f"{os.environ['MLFLOW_TRACKING_URI']} has the bad port 'hun', and k3y is wrong")
    assert message == "postgresql://db/runs has the bad port '***', and *** is wrong"


def test_a_missing_client_or_an_unknown_tracker_is_refused_before_any_work(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install '.[wandb]'" in cli.refused("train", *tiny_arguments("run", "train.report_to=wandb"))
    assert "mlflow" in cli.refused("train", *tiny_arguments("run", "train.report_to=[comet]"))
    assert not (tmp_path / "run").exists()
