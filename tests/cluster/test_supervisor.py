"""Three workers with made-up work and no framework, in a private network."""

import pytest

from tests.namespace import private_network

pytestmark = pytest.mark.waits
WORKER = """
import ctypes, os, signal, sys
from tfmp.cluster import joining
from tfmp.cluster.membership import Address, Membership
from tfmp.cluster.supervisor import run_as_worker
from tfmp.errors import OutOfMemoryError, TfmpError

def work(team):
    team.wait_for_all()
    if team.index == 1:
        {action}
    assert team.gather(team.index) == [0, 1, 2]

signal.signal(signal.SIGINT, signal.default_int_handler)  # it starts ignored in a background job
joining.JOIN_SECONDS = {join_seconds}
try:
    ending = run_as_worker(Membership(Address("127.0.0.1", 29500), 3, int(sys.argv[1]), "flags"), 2, work)
    print(ending.code, ending.message)
except TfmpError as error:
    print(error.exit_code, error)
"""


def endings(action="pass", indices=(0, 1, 2), join_seconds=30):
    with private_network() as start:
        script = WORKER.format(action=action, join_seconds=join_seconds)
        workers = [start("-c", script, str(index)) for index in indices]
        return [worker.communicate(timeout=60)[0] for worker in workers]


@pytest.mark.parametrize(
    ("action", "beginning"),
    [
        ("ctypes.PyDLL(None).sleep(4)", "0 "),  # past the timeout, and holding the interpreter's lock
        ("raise OutOfMemoryError('Lower it.')", "2 On worker 1: Lower it."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "3 Worker 1 was lost: its process was ended by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "3 Worker 1 was lost: it gave no sign of life for 2 s"),
        ("os._exit(9)", "3 Worker 1 was lost: its process exited with 9"),
        ("1 / 0", "1 Worker 1 failed.\nTraceback"),
        ("os.kill(os.getpid(), signal.SIGINT)", "75 Stopped by a signal"),
    ],
)
def test_all_workers_end_alike(action, beginning):
    assert [ending[: len(beginning)] for ending in endings(action)] == [beginning] * 3


def test_a_worker_that_never_comes_is_named():
    chief, other = endings(indices=(0, 1), join_seconds=2)
    assert chief.startswith("3 Worker(s) 2 did not join")
    assert other.startswith("3 Worker 1 could not join")


def test_an_index_taken_twice_is_refused():
    assert endings(indices=(0, 1, 1), join_seconds=3)[0].startswith("2 Two workers have the index 1")
