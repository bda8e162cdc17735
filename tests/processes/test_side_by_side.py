"""Real processes that share a made-up GPU."""

import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

from tests.processes import jobs
from tests.support import ROOT
from tfmp import logs
from tfmp.engines import Runtime
from tfmp.errors import OutOfMemoryError
from tfmp.hardware.nvml import GpuInfo, GpuQuery
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide

GIB = 2**30


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with SideBySide(Runtime("jax", "gpu"), GpuQuery([GpuInfo(0, "", "", (9, 0), 40 * GIB, 0, 0)])) as processes:
        yield processes


def start(processes, gib, job, *arguments):
    return in_background(lambda: processes.run("a job", gib * GIB, job, *arguments))


def test_they_compile_together_and_are_timed_alone(processes, tmp_path):
    started = [start(processes, 8, jobs.compile_with_others_and_time, tmp_path, 3) for _ in range(3)]
    spans = sorted(job.result() for job in started)
    assert max(compiled for _, _, compiled, _ in spans) <= spans[0][0]
    assert [earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)] == [True, True]
    assert spans[0][3] == 2  # the others, which are no strangers on the GPU


def test_those_that_do_not_fit_together_run_one_after_another(processes):
    started = [start(processes, gib, jobs.hold_memory) for gib in (25, 8)]
    first, second = sorted(job.result() for job in started)
    assert first[1] <= second[0]


def test_a_low_prediction_costs_a_second_try_with_the_whole_gpu(processes):
    assert processes.run("a job", GIB, jobs.need_memory, 30 * GIB) == "fitted"
    with pytest.raises(OutOfMemoryError):
        processes.run("a job", GIB, jobs.need_memory, 50 * GIB)


def test_the_caller_gets_a_seat_on_a_roomy_gpu_only(processes):
    assert processes.share_for_caller(3 * GIB, 25 * GIB) is None
    assert processes.fit_together(16 * GIB, 16 * GIB)
    assert processes.share_for_caller(3 * GIB, 10 * GIB).memory_limit == 38 * GIB
    assert not processes.fit_together(16 * GIB, 16 * GIB)
    with pytest.raises(OutOfMemoryError):  # the whole GPU is now what the caller leaves
        processes.run("a job", 36 * GIB, jobs.need_memory, 36 * GIB)


def test_the_caller_gets_no_seat_ahead_of_work_that_waits_for_the_whole_gpu(processes, tmp_path):
    start(processes, 1, jobs.never_end, tmp_path)
    while not processes.is_busy():
        time.sleep(0.01)
    start(processes, 30, jobs.never_end, tmp_path)
    time.sleep(0.2)
    assert processes.share_for_caller(GIB, GIB) is None


def test_a_caller_that_would_take_all_memory_at_once_gets_no_seat(processes, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    assert processes.share_for_caller(GIB, GIB) is None


def test_closing_ends_those_that_run_and_those_that_wait(processes, tmp_path):
    running = start(processes, 30, jobs.never_end, tmp_path)
    while not (started := list(tmp_path.iterdir())):
        time.sleep(0.01)
    waiting = start(processes, 30, jobs.never_end, tmp_path)
    processes.close()
    assert not Path("/proc", started[0].name).exists()
    assert (type(running.exception()), type(waiting.exception())) == (CancelledError, CancelledError)


def test_a_wait_is_reported_until_it_ends(monkeypatch, capsys):
    monkeypatch.setattr(logs.waiting_for, "FIRST_SECONDS", 0.01)
    said = ""
    with logs.waiting_for("the check"), logs.waiting_for("the data"):
        for _ in range(50):
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert "waiting for the check, the data" in said
    time.sleep(0.05)
    capsys.readouterr()
    time.sleep(0.05)
    assert capsys.readouterr().err == ""


def test_the_log_shows_while_a_framework_s_output_is_hidden():
    script = "import os, tempfile; from tfmp.logs import log, stderr_diverted_to\n"
    script += "with stderr_diverted_to(tempfile.TemporaryFile('w')): os.write(2, b'noise'); log.info('news')"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).stderr == b"news\n"
