import signal
import subprocess
import sys
import time

import pytest

from tests.processes import jobs
from tests.support import ROOT
from tfmp.engines import Runtime
from tfmp.errors import HardwareError
from tfmp.processes.child import run_job
from tfmp.training import faults

pytestmark = pytest.mark.waits
WAITING = """
from tfmp.errors import HardwareError
from tfmp.watchdog import time_limit
with time_limit(1.5, lambda: HardwareError("It has hung.")):
    print(flush=True)
    input()
"""


def test_a_caller_in_python_gets_the_hang_as_an_error():
    with pytest.raises(HardwareError, match="It has hung"):
        run_job(jobs.hang)


def test_time_for_which_the_job_is_suspended_does_not_count():
    with subprocess.Popen(
        [sys.executable, "-c", WAITING], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGSTOP)
        time.sleep(2)
        job.send_signal(signal.SIGCONT)
        time.sleep(0.4)
        job.communicate(b"\n")
    assert job.returncode == 0


def test_a_queue_of_slow_steps_gets_their_usual_time_on_top(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(faults.time, "monotonic", lambda: now[0])
    guard = faults.HangGuard(600, Runtime("jax"), None, None)

    def allowed(queued):
        for _ in range(queued):
            guard.note_queued()
        with guard.watching() as limit:
            return limit.seconds

    assert allowed(1) == 600
    now[0] = 100
    guard.note_settled()
    assert (allowed(16), allowed(10_000)) == (600 + 15 * 100, 600 + 64 * 100)
