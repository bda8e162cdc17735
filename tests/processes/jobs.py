"""What the processes of this folder's tests do."""

import ctypes
import os
import time

from tfmp.errors import HardwareError, OutOfMemoryError
from tfmp.watchdog import time_limit


def compile_with_others_and_time(folder, count, memory_share):
    """When its timing began and ended, when its compiling ended, and how many others it saw."""
    with memory_share.compiling():
        (folder / str(os.getpid())).touch()
        deadline = time.monotonic() + 60
        while len(list(folder.iterdir())) < count:
            assert time.monotonic() < deadline, "the others never compiled beside this one"
            time.sleep(0.01)
        compiled = time.monotonic()
    with memory_share.timing() as others:
        began = time.monotonic()
        time.sleep(0.1)
        return began, time.monotonic(), compiled, others


def hold_memory(memory_share):
    began = time.monotonic()
    time.sleep(1)
    return began, time.monotonic()


def need_memory(size, memory_share):
    if size > (memory_share.memory_limit or 40 * 2**30):
        raise OutOfMemoryError("full")
    return "fitted"


def never_end(folder, memory_share):
    (folder / str(os.getpid())).touch()
    time.sleep(600)


def hang():
    with time_limit(0.5, lambda: HardwareError("It has hung.")):
        ctypes.CDLL(None).sleep(600)
