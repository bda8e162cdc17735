"""The scheduler examples and docker/run.sh, against stand-ins for the programs that they call."""

import itertools
import os
import signal
import subprocess
import time

import pytest

from tests.support import ROOT

STAND_INS = {
    "tfmp": """
        echo "tfmp $*" >>calls
        if [ "$1" = "$WAIT_IN" ]; then
          [ -n "${UNREADY:-}" ] || trap 'trap "" TERM USR1; sleep 0.2; echo stopped >>calls; exit 75' TERM USR1
          echo waiting
          for _ in {1..200}; do sleep 0.05; done
        fi
        if [ "$1" = check ]; then exit "${CHECK:-0}"; else exit "${TRAIN:-0}"; fi""",
    # As in Slurm, the task is outside the script's process group, and srun answers SIGTERM by killing it.
    "srun": """
        if [ "$1" = --help ]; then echo "${SRUN_HELP:-}"; exit; fi
        [ -z "${SRUN_FAILS:-}" ] || exit 1
        echo "${SRUN_CPUS_PER_TASK:-}" >cpus
        trap 'kill -KILL $!; exit 137' TERM
        while [[ $1 == --* ]]; do
          if [[ $1 == --ignore-signals=TERM ]]; then [ -n "${SRUN_HELP:-}" ] || exit 255; trap : TERM; fi
          shift
        done
        setsid bash -c 'echo $$ >"task.$$"; mv "task.$$" "task-$1"; shift; exec "$@"' - "${2:-$1}" "$@" <&0 &
        while kill -0 $! 2>/dev/null; do wait $!; done
        wait $!""",
    "squeue": 'echo "${STATE:-RUNNING}"',
    "scontrol": 'echo "scontrol $*" >>calls',
    "docker": 'printf "%s\\n" "$@" >>calls; env >environment',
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
            process.communicate(timeout=20)  # until nothing that the script started is left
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


@pytest.fixture
def slurm(tmp_path):
    """Makes a sender that signals the job's step, if it has one, and also its script or all the script's processes."""

    def sender(also):
        def send(script, number):
            deadline = time.monotonic() + 5
            while not (tasks := [*tmp_path.glob("task-cat"), *tmp_path.glob("task-train")]):
                assert time.monotonic() < deadline, "the job started no step"
                time.sleep(0.01)
            os.kill(int(tasks[0].read_text()), number)
            if also:
                also(script, number)

        return send

    return sender


SAVED = (75, ["stopped", "scontrol requeue 7"])


@pytest.mark.parametrize("script", ["slurm.sbatch", "slurm_distributed.sbatch"])
@pytest.mark.parametrize(
    ("also", "number"),
    [
        pytest.param(None, signal.SIGTERM, id="pre-emption with a GraceTime"),
        pytest.param(None, signal.SIGUSR1, id="SIGUSR1 for the steps"),
        pytest.param(os.kill, signal.SIGTERM, id="SIGTERM for the steps and the script"),
        pytest.param(os.kill, signal.SIGUSR1, id="SIGUSR1 for the steps and the script"),
        pytest.param(os.killpg, signal.SIGTERM, id="a site that signals every process"),
    ],
)
def test_slurm_saves_whoever_is_signalled(launch, slurm, script, also, number):
    code, calls = launch(
        f"examples/{script}", slurm(also), number, WAIT_IN="train", SRUN_HELP="--ignore-signals", **SLURM
    )
    assert (code, calls[-2:]) == SAVED


@pytest.mark.parametrize(("script", "also"), [("slurm.sbatch", os.killpg), ("slurm_distributed.sbatch", None)])
def test_slurm_saves_with_an_srun_that_cannot_ignore_signals(launch, slurm, script, also):
    code, calls = launch(f"examples/{script}", slurm(also), WAIT_IN="train", **SLURM)
    assert (code, calls[-2:]) == SAVED


def test_the_signal_before_the_time_limit_saves_though_it_reaches_the_script_alone(launch):
    code, calls = launch("examples/slurm.sbatch", os.kill, signal.SIGUSR1, WAIT_IN="train", **SLURM)
    assert (code, calls[-2:]) == SAVED


@pytest.mark.parametrize("script", ["slurm.sbatch", "slurm_distributed.sbatch"])
def test_a_job_pre_empted_while_tfmp_starts_is_requeued(launch, slurm, script):
    code, calls = launch(f"examples/{script}", slurm(None), WAIT_IN="train", UNREADY="1", **SLURM)
    assert (code, calls[-1]) == (75, "scontrol requeue 7")


def test_one_node_trains_without_its_listener_and_says_so(launch, capfd):
    assert launch("examples/slurm.sbatch", SRUN_FAILS="1", **SLURM) == (0, [CHECK, f"tfmp train {FLAGS}"])
    assert "GraceTime will not save" in capfd.readouterr().err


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
    folders = [tmp_path, tmp_path / "tensorflow_datasets", tmp_path / ".cache/tfmp", tmp_path / ".cache/huggingface"]
    assert [word for word in words if ":/" in word] == [f"{folder}:{folder}" for folder in folders]
    assert "--gpus" not in launch("docker/run.sh", CUDA_VISIBLE_DEVICES="")[1]
    assert launch("docker/run.sh", TFMP_VOLUMES="missing") == (2, [])


def test_docker_gets_the_hubs_settings_and_no_secret_on_its_command_line(launch, tmp_path):
    (tmp_path / "token").touch()
    secrets = {"HF_TOKEN": "hf_secret", "https_proxy": "me:secret@proxy"}
    plain = {"HF_HUB_OFFLINE": "1", "NCCL_DEBUG": "INFO", "TFMP_BACKEND": "jax", "XLA_FLAGS": "--a --b"}
    paths = {"HF_HOME": "hub", "HF_HUB_CACHE": "models", "HF_TOKEN_PATH": "token"}
    code, words = launch("docker/run.sh", TFMP_VARIABLES="XLA_FLAGS", UNRELATED="1", **secrets, **plain, **paths)
    docker_has = dict(line.split("=", 1) for line in (tmp_path / "environment").read_text().splitlines())
    inside = {name: docker_has.get(name) for flag, name in itertools.pairwise(words) if flag == "--env"}
    paths = {name: str(tmp_path / path) for name, path in paths.items()}
    assert code == 0 and "secret" not in " ".join(words).replace(str(tmp_path), "")
    assert (secrets | plain | paths).items() <= inside.items()
    assert {"TFDS_DATA_DIR", "TFMP_CACHE_DIR", "UNRELATED"} - set(inside) == {"UNRELATED"}
    assert all(f"{path}:{path}{':ro' * path.endswith('token')}" in words for path in paths.values())
    assert launch("docker/run.sh", TFMP_VARIABLES="A=1") == (2, [])
