"""Runs tfmp on a GPU from a test. Each command has a process of its own, since the test's is held to the CPU."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.listeners import STRANGER, callers_by_port
from tests.support import ROOT, UNOPTIMIZED
from tfmp.hardware.nvml import query_gpus
from tfmp.hardware.peaks import accelerated_precisions

ALL_FUSED = "attention, norm, activation, loss"


def gpu_environment(**variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["XLA_FLAGS"] = environment["XLA_FLAGS"].replace(UNOPTIMIZED, "")
    return environment | {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **variables}


def start_on_gpu(cli, *arguments, module="tfmp", **variables):
    command = [sys.executable, "-m", module, *cli.arguments(*arguments, "--device", "gpu")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=gpu_environment(**variables), **pipes)


def on_gpu(cli, *arguments, **options):
    with start_on_gpu(cli, *arguments, **options) as process:
        out, err = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def train_on_two_workers(cli, arguments):
    """The chief's log, and the listeners that a stranger reached while they trained."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = ("train", *arguments, "--distributed", "--coordinator", f"127.0.0.1:{port}", "--num_workers", 2)
    network = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with ExitStack() as running:
        chief, other = (
            running.enter_context(start_on_gpu(cli, *job, "--worker_index", n, NCCL_HOSTID=f"worker{n}", **network))
            for n in range(2)
        )
        log, callers = "", {}
        for line in chief.stderr:
            log += line
            if line.startswith("Trial sum:"):
                callers = callers_by_port([chief.pid, other.pid], [STRANGER])
        other_log = other.communicate()[1]
    assert (chief.returncode, other.returncode, other_log) == (0, 0, ""), log
    assert len(callers) > 2, "NCCL's listeners were not found"
    return log, [port for port, sources in callers.items() if sources]


def require_precision(precision):
    if precision not in accelerated_precisions(query_gpus().gpus[0].capability):
        pytest.skip(f"this GPU has no {precision}")


def assert_agree(ours, theirs, loss, grad_norm):
    """From step 2, since fp8 skips the first."""
    for key, tolerance in (("loss", loss), ("grad_norm", grad_norm)):
        got, wanted = ([event[key] for event in logged[1:]] for logged in (ours, theirs))
        print(key, max(abs(a / b - 1) for a, b in zip(got, wanted, strict=True)))
        assert got == pytest.approx(wanted, rel=tolerance)
