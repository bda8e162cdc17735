"""Two workers, each a process of its own in a private network."""

import json
import os
import re
import signal

import pytest

from tests.listeners import STRANGER
from tests.namespace import private_network
from tests.steps import relative_error
from tests.support import events, tiny_arguments
from tfmp.checkpoints.run_directory import RunDirectory

pytestmark = pytest.mark.engine
# Dropout is on, each worker accumulates two micro-batches, and an epoch is 12 steps.
SETTINGS = (
    "model.activation=gelu",  # rounding can flip a ReLU, and that moves a gradient by more than the tolerance
    "train.batch_tokens=64",
    "train.effective_batch_tokens=256",
    "train.log_every=1",
    "train.max_steps=100000",
    "train.eval_every=8",
    "train.eval_metric=loss",
    "optimizer.learning_rate=3e-4",
)


@pytest.fixture
def start_worker(cli):
    with private_network() as start:

        def start_worker(index, folder, *settings, flags=(), variables=None):
            place = ("--coordinator", "127.0.0.1:29500", "--num_workers", 2, "--worker_index", index)
            arguments = (*tiny_arguments(folder, *SETTINGS, *settings), *flags, *(() if variables else place))
            command = cli.arguments("train", "--distributed", *arguments)
            return start("-m", "tfmp", *command, env=os.environ | (variables or {}))

        def callers_by_port(workers):
            probe = start("-m", "tests.listeners", *(str(worker.pid) for worker in workers))
            return json.loads(probe.communicate(timeout=60)[0])

        start_worker.callers_by_port = callers_by_port
        yield start_worker


def tf_config(index):
    cluster = {"worker": ["127.0.0.1:29500", "127.0.0.1:29501"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}


def slurm(index):
    step = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "STEP_NODELIST": "127.0.0.1", "PROCID": index, "JOB_ID": 7}
    return {f"SLURM_{name}": str(value) for name, value in step.items()}


def read_until(worker, beginning):
    lines = []
    while not (lines and lines[-1].startswith(beginning)):
        lines.append(worker.stderr.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def finish(workers, code):
    """Their logs."""
    outputs = [worker.communicate(timeout=300) for worker in workers]
    logs = [err for _, err in outputs]
    assert [worker.returncode for worker in workers] == [code] * len(workers), logs
    # Only JAX's CPU transport may write to stdout, and its threads mix their lines.
    gloo = r"\[Gloo\] Rank|is connected to|peer ranks\.|Expected number of connected peer ranks is :|[\d\s]"
    assert not any(re.sub(gloo, "", out) for out, _ in outputs), outputs
    assert not any("Traceback" in log for log in logs), logs
    return logs


@pytest.mark.slow("jax")
def test_two_workers_are_one_process_through_a_signal_and_a_lost_chief(cli, start_worker, tmp_path):
    """One run shows several things, since each start loads the framework twice."""
    folder = tmp_path / "two"
    run = RunDirectory(folder)

    def start(*settings, variables=lambda _: None):
        return [start_worker(i, folder, *settings, flags=["--with_eval"], variables=variables(i)) for i in range(2)]

    chief, other = start()
    assert "2 replica(s) x 2 micro-batch(es)" in read_until(chief, "step 3 ")
    callers = start_worker.callers_by_port([chief, other])
    assert list(callers.values()).count([]) == 2  # the frameworks' servers
    assert not any(STRANGER in sources for sources in callers.values())
    other.send_signal(signal.SIGTERM)
    logs = finish([chief, other], 75)
    stopped_at = events(folder, "train")[-1]["step"]
    assert run.steps()[-1] == stopped_at
    assert f"Saved step {stopped_at}." in logs[0]
    assert logs[1] == ""

    chief, other = start(variables=tf_config)
    assert f"resuming from step {stopped_at}" in read_until(chief, f"step {stopped_at + 2} ")
    chief.kill()
    assert "Worker 0 was lost" in finish([other], 3)[0]

    last = (run.steps()[-1] // 8 + 2) * 8
    finish(start(f"train.max_steps={last}", variables=slurm), 0)
    alone = tiny_arguments(tmp_path / "one", *SETTINGS, f"train.max_steps={last}", "train.batch_tokens=256")
    cli.ok("train", *alone, "--with_eval")
    for kind, keys in (("train", ("step", "loss", "grad_norm", "padding")), ("eval", ("step", "loss"))):
        for key in keys:
            ours, theirs = ([event[key] for event in events(each, kind)] for each in (folder, tmp_path / "one"))
            assert ours == pytest.approx(theirs, rel=1e-4), (kind, key)
    ours, theirs = run.newest_intact(), RunDirectory(tmp_path / "one").newest_intact()
    assert ours.manifest.progress.cursor == theirs.manifest.progress.cursor
    assert relative_error(ours.state["adam_mean"], theirs.state["adam_mean"]) < 1e-3
    event = events(folder, "train")[-1]
    assert event["tokens_per_s"] == pytest.approx(event["steps_per_s"] * 2 * 256 * (1 - event["padding"]))
    assert len(list(folder.glob("events.*"))) == 3  # one for each start of the chief


@pytest.mark.slow
def test_workers_that_shard_the_optimizer_save_all_of_it_and_one_process_goes_on(cli, backend, start_worker, tmp_path):
    sharded = ("train.shard_optimizer=true", "train.max_steps=10", "num_gpus=2" if backend == "jax" else "xla=true")
    logs = finish([start_worker(index, tmp_path / "two", *sharded, flags=["--with_eval"]) for index in range(2)], 0)
    assert f"each replica holds 1/{4 if backend == 'jax' else 2} of its moments" in logs[0]
    for name in ("two", "one"):
        cli.ok("train", *tiny_arguments(tmp_path / name, *SETTINGS, "train.max_steps=14", "train.batch_tokens=256"))
    ours, theirs = ([event["loss"] for event in events(tmp_path / name, "train")] for name in ("two", "one"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = (RunDirectory(tmp_path / name).newest_intact().state for name in ("two", "one"))
    assert all(relative_error(ours[group], theirs[group]) < 1e-3 for group in theirs)


@pytest.mark.slow
def test_workers_sum_in_16_bits_and_stop_early_together(backend, start_worker, tmp_path):
    settings = ("precision=bf16", "train.reduce_in_16_bits=true", "train.eval_metric=chrf", "decoding.beam_size=1")
    settings += (
        "train.early_stopping={patience: 1, min_improvement: 100}",
        *("train.save_every=8", "train.average_last=2"),
        "num_gpus=2" if backend == "jax" else "xla=true",
    )
    logs = finish([start_worker(index, tmp_path, *settings, flags=["--with_eval"]) for index in range(2)], 0)
    assert "Finished at step 16: no gain in chrf" in logs[0]
    assert "summed in bfloat16" in logs[0]
    assert "Baseline:  none" in logs[0]
    assert "The average's chrf is" in logs[0]
    assert logs[1] == ""
    assert events(tmp_path, "train")[-1]["loss"] < events(tmp_path, "train")[0]["loss"]


@pytest.mark.slow("jax")
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.batch_tokens=128", "`train.batch_tokens` is 128 there and 64 on the chief"),
        ("data.train.0.split=train", "the training data's digest"),
    ],
)
def test_workers_that_differ_are_refused_before_anything_is_written(start_worker, tmp_path, change, named):
    logs = finish([start_worker(0, tmp_path), start_worker(1, tmp_path, change)], 2)
    assert all(named in log for log in logs)
    assert not RunDirectory(tmp_path).exists()
