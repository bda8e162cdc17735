"""Three workers with made-up work and no framework, in a private network."""

import pytest

from tests.namespace import private_network

pytestmark = pytest.mark.waits
WORKER = """
import ctypes, os, pathlib, signal, sys
from tfmp.distributed import joining
from tfmp.distributed.membership import Address, Membership
from tfmp.distributed.supervisor import run_as_worker
from tfmp.errors import HardwareError, OutOfMemoryError, TfmpError
from tfmp.watchdog import time_limit

def work(team):
    team.wait_for_all()
    if team.index == 1:
        {action}
    assert team.gather(team.index) == [0, 1, 2]

signal.signal(signal.SIGINT, signal.default_int_handler)  # it starts ignored in a background job
joining.JOIN_SECONDS = {join_seconds}
try:
    member = Membership(Address("127.0.0.1", 29500), 3, int(sys.argv[1]), "flags")
    ending = run_as_worker(member, pathlib.Path(sys.argv[2]), 2, work)
    print(ending.code, ending.message)
except TfmpError as error:
    print(error.exit_code, error)
"""
STRANGER = """
import json, os, socket, stat, struct, sys, time
def call(*messages):
    with socket.create_connection(("127.0.0.1", 29500), source_address=("127.0.0.2", 0)) as caller:
        caller.sendall(b"".join(struct.pack("!i", len(message)) + message for message in messages))
        return b"".join(iter(lambda: caller.recv(999), b""))
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
answer = call(json.dumps({"index": 1, "purpose": "training", "workers": 3}).encode())
print(oct(stat.S_IMODE(os.stat(sys.argv[1]).st_mode)), answer.endswith(b"#FAILURE#"))
"""


@pytest.fixture
def endings(tmp_path):
    def run(action="pass", indices=(0, 1, 2), join_seconds=30, folders=(tmp_path,) * 3):
        with private_network() as start:
            script = WORKER.format(action=action, join_seconds=join_seconds)
            workers = [start("-c", script, str(index), folder) for index, folder in zip(indices, folders, strict=False)]
            return [worker.communicate(timeout=60)[0] for worker in workers]

    return run


@pytest.mark.parametrize(
    ("action", "beginning"),
    [
        ("ctypes.PyDLL(None).sleep(4)", "0 "),  # past the timeout, and holding the interpreter's lock
        ("raise OutOfMemoryError('Lower it.')", "2 On worker 1: Lower it."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "3 Worker 1 was lost: its process was ended by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "3 Worker 1 was lost: it gave no sign of life for 2 s"),
        ("os._exit(9)", "3 Worker 1 was lost: its process exited with 9"),
        ("with time_limit(1, lambda: HardwareError('Hung.')): ctypes.CDLL(None).sleep(99)", "3 On worker 1: Hung."),
        ("1 / 0", "1 Worker 1 failed.\nTraceback"),
        ("os.kill(os.getpid(), signal.SIGINT)", "75 Stopped by a signal"),
    ],
)
def test_all_workers_end_alike(endings, action, beginning):
    assert [ending[: len(beginning)] for ending in endings(action)] == [beginning] * 3


def test_a_worker_that_never_comes_is_named(endings):
    chief, other = endings(indices=(0, 1), join_seconds=2)
    assert chief.startswith("3 Worker(s) 2 did not join")
    assert other.startswith("3 Worker 1 could not join")


def test_an_index_taken_twice_is_refused(endings):
    assert endings(indices=(0, 1, 1), join_seconds=3)[0].startswith("2 Two workers have the index 1")


def test_a_worker_that_does_not_share_the_run_directory_is_told_so(endings, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / ".secret-29500").write_bytes(bytes(32))
    chief, _, lost = endings(join_seconds=5, folders=(tmp_path, tmp_path, tmp_path / "elsewhere"))
    assert lost.startswith("2 Worker 2 cannot read the secret") and "all workers share" in lost
    assert chief.startswith("3 Worker(s) 2 did not join")


def test_a_caller_without_the_secret_cannot_take_a_worker_s_place(tmp_path):
    with private_network() as start:
        script = WORKER.format(action="pass", join_seconds=30)
        workers = [start("-c", script, "0", tmp_path)]
        assert start("-c", STRANGER, tmp_path / ".secret-29500").communicate(timeout=30) == ("0o600 True\n", "")
        workers += [start("-c", script, str(index), tmp_path) for index in (1, 2)]
        outputs = [worker.communicate(timeout=60) for worker in workers]
    assert [out for out, _ in outputs] == ["0 \n"] * 3
    assert "Refused a call from 127.0.0.2" in outputs[0][1]
    assert list(tmp_path.iterdir()) == []
