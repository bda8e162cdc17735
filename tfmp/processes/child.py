"""Runs a function in a fresh process, so that its settings and GPU memory end with it."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tfmp.errors import CrashError, TfmpError

Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1


def run_in_child(
    function: Callable[..., Result], *arguments: Any, environment: Mapping[str, str], on_start: Callable[[Any], None]
) -> Result:
    """Raises the child's TfmpError. The child's stderr is shown only if it crashes. `on_start` gets its Popen."""
    package_parent = str(Path(__file__).resolve().parents[2])
    environment = dict(environment)
    if "site-packages" not in package_parent and "dist-packages" not in package_parent:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [package_parent, environment.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="tfmp-") as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((function, arguments)))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(exchange)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=None if os.environ.get("TFMP_FRAMEWORK_LOGS") else subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C goes to the parent, which then ends the child
        )
        try:
            on_start(process)
            last_words = (process.communicate()[1] or "")[-3000:]
        finally:
            process.kill()
        outcome = pickle.loads(exchange.read_bytes()) if process.returncode == 0 else None
    if isinstance(outcome, TfmpError):
        raise outcome
    if outcome is not None:
        return outcome
    if process.returncode < 0:
        raise CrashError(
            f"A measuring process was ended by {signal.Signals(-process.returncode).name}. If the host ran out "
            f"of memory, free some; else check the driver and the framework's install.\n{last_words}".strip()
        )
    raise RuntimeError(f"{function.__name__} failed in its own process:\n{last_words}")


def _serve(exchange: Path) -> None:
    if sys.platform == "linux":  # a killed parent must not leave a child on the GPU
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    function, arguments = pickle.loads(exchange.read_bytes())
    try:
        outcome = function(*arguments)
    except TfmpError as error:
        outcome = error
    exchange.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
    os._exit(0)  # a framework takes seconds to tear itself down
