"""The scheduler examples and docker/run.sh, against stand-ins for the programs that they call."""

import os
import signal
import subprocess

import pytest

from tests.support import ROOT

STAND_INS = {
    "tfmp": """
        echo "tfmp $*" >>calls
        if [ "$1" = "$WAIT_IN" ]; then
          trap 'trap "" TERM; sleep 0.2; echo stopped >>calls; exit 75' TERM
          echo waiting
          for _ in $(seq 200); do sleep 0.05; done
        fi
        if [ "$1" = check ]; then exit "${CHECK:-0}"; else exit "${TRAIN:-0}"; fi""",
    "srun": """
        echo "${SRUN_CPUS_PER_TASK:-}" >cpus
        while [[ $1 == --* ]]; do shift; done
        trap 'kill -KILL $!; exit 137' TERM  # as the real one does
        "$@" & wait $!""",
    "squeue": 'echo "${STATE:-RUNNING}"',
    "scontrol": 'echo "scontrol $*" >>calls',
    "docker": 'printf "%s\\n" "$@" >>calls',
}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "2"}
CONDOR = {"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-b2"}
FLAGS = "--config a.yml --num_gpus 2"
CHECK = f"tfmp check {FLAGS}"
JOBS = [("slurm.sbatch", SLURM), ("slurm_distributed.sbatch", SLURM), ("htcondor.sh", CONDOR)]


@pytest.fixture
def launch(tmp_path):
    """Gives the exit code and the calls made. With WAIT_IN, sends SIGTERM once that command runs."""
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(script, send=os.kill, number=signal.SIGTERM, **variables):
        (tmp_path / "calls").write_text("")
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        command = ["bash", ROOT / script, "--config", "a.yml"]
        with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, process_group=0) as process:
            if process.stdout.readline() == b"waiting\n":
                send(process.pid, number)
        return process.returncode, (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize(("script", "given"), JOBS)
def test_a_job_checks_then_trains_on_the_gpus_given(launch, script, given):
    train = f"tfmp train {'--distributed ' * ('distributed' in script)}{FLAGS} --with_eval"
    assert launch(f"examples/{script}", TFMP_TRAIN_FLAGS="--with_eval", **given) == (0, [CHECK, train])
    assert launch(f"examples/{script}", CHECK="3", **given) == (3, [CHECK])
    code, calls = launch(f"examples/{script}")
    assert code and not calls


@pytest.mark.parametrize("script", ["slurm.sbatch", "slurm_distributed.sbatch"])
@pytest.mark.parametrize(
    ("outcome", "code", "requeued"),
    [
        ({"TRAIN": "75"}, 75, True),
        ({"CHECK": "75"}, 75, True),
        ({"TRAIN": "75", "STATE": "COMPLETING"}, 75, False),
        ({"TRAIN": "4"}, 4, False),
    ],
)
def test_slurm_requeues_only_a_stopped_job_that_was_not_cancelled(launch, script, outcome, code, requeued):
    exit_code, calls = launch(f"examples/{script}", **SLURM, **outcome)
    assert (exit_code, "scontrol requeue 7" in calls) == (code, requeued)


@pytest.mark.parametrize("command", ["check", "train"])
def test_an_eviction_reaches_tfmp(launch, command):
    code, calls = launch("examples/htcondor.sh", WAIT_IN=command, **CONDOR)
    assert (code, calls[-2:]) == (75, [f"tfmp {command} {FLAGS}", "stopped"])


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGUSR1), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM)]
)
def test_slurm_saves_whether_the_script_or_every_process_is_signalled(launch, send, number):
    code, calls = launch("examples/slurm.sbatch", send, number, WAIT_IN="train", **SLURM)
    assert (code, calls[-2:]) == (75, ["stopped", "scontrol requeue 7"])


def test_srun_is_told_the_cores_of_a_task(launch, tmp_path):
    launch("examples/slurm_distributed.sbatch", SLURM_CPUS_PER_TASK="16", **SLURM)
    assert (tmp_path / "cpus").read_text() == "16\n"


def test_a_restart_under_htcondor_appends_to_the_log(launch, tmp_path):
    for _ in range(2):
        launch("examples/htcondor.sh", TFMP_LOG="log", TFMP_COMMAND="echo", **CONDOR)
    assert (tmp_path / "log").read_text().count(f"train {FLAGS}") == 2


def test_docker_gets_the_gpus_the_user_and_each_folder_once(launch, tmp_path):
    code, words = launch("docker/run.sh", CUDA_VISIBLE_DEVICES="1,3", TFMP_VOLUMES=str(tmp_path))
    assert (code, words[-3:]) == (0, ["tfmp:tensorflow", "--config", "a.yml"])
    assert words[words.index("--gpus") + 1] == '"device=1,3"'
    assert words[words.index("--user") + 1] == f"{os.getuid()}:{os.getgid()}"
    folders = [tmp_path, tmp_path / "tensorflow_datasets", tmp_path / ".cache" / "tfmp"]
    assert [word for word in words if ":/" in word] == [f"{folder}:{folder}" for folder in folders]
    assert "--gpus" not in launch("docker/run.sh", CUDA_VISIBLE_DEVICES="")[1]
    assert launch("docker/run.sh", TFMP_VOLUMES="missing") == (2, [])
