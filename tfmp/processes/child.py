"""Runs a function in a fresh process, so that its settings and GPU memory end with it.

Neither `concurrent.futures` nor loky can hand a child's stderr to its parent, or keep Ctrl-C from it while it saves.
"""

import ctypes
import functools
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tfmp.config import Config
from tfmp.engines.opening import loaded_backend
from tfmp.environment import set_up_environment
from tfmp.errors import CrashError, StoppedError, TfmpError, explaining_system_errors
from tfmp.logs import log
from tfmp.signals import heeding_interrupts, interrupt_on_signals
from tfmp.watchdog import end_hangs_with

Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1
_JOB = "--job"


def run_in_child(
    function: Callable[..., Result], *arguments: Any, environment: Mapping[str, str], on_start: Callable[[Any], None]
) -> Result:
    """Raises the child's TfmpError. The child's stderr is shown only if it crashes. `on_start` gets its Popen."""
    stderr = None if os.environ.get("TFMP_FRAMEWORK_LOGS") else subprocess.PIPE
    with _started(function, arguments, environment, stderr) as (process, exchange):
        on_start(process)
        return _outcome(function, process, exchange, (process.communicate()[1] or "")[-3000:])


def run_job(function: Callable[..., Result], *arguments: Any) -> Result:
    """A whole job, for a caller in Python. It logs as it goes, and an interrupt lets it save before it is raised."""
    environment = dict(os.environ)
    set_up_environment(environment)
    if backend := loaded_backend():
        # A config brings its plugin along, and so imports Keras before the job can choose.
        stated = next((each.backend for each in arguments if isinstance(each, Config)), None)
        environment["KERAS_BACKEND"] = stated or environment.get("TFMP_BACKEND") or backend
    with _started(function, arguments, environment, subprocess.PIPE, _JOB) as (process, exchange):
        try:
            last_words = _relay_log(process)
        except KeyboardInterrupt:
            process.terminate()
            _relay_log(process)
            raise
        return _outcome(function, process, exchange, last_words)


def _relay_log(process: "subprocess.Popen[str]") -> str:
    assert process.stderr is not None
    recent: deque[str] = deque(maxlen=30)
    for line in process.stderr:
        recent.append(line)
        text = line.rstrip("\n").removeprefix("warning: ")
        log.log(logging.WARNING if line.startswith("warning: ") else logging.INFO, text)
    process.wait()
    return "".join(recent)


@contextmanager
def _started(
    function: Callable[..., Any], arguments: Any, environment: Mapping[str, str], stderr: int | None, *flags: str
) -> Iterator[tuple["subprocess.Popen[str]", Path]]:
    package_parent = str(Path(__file__).resolve().parents[2])
    environment = {**environment, "PYTHONIOENCODING": "utf-8"}
    if "site-packages" not in package_parent and "dist-packages" not in package_parent:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [package_parent, environment.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="tfmp-") as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((function, arguments)))
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(exchange), *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C goes to the parent, which then ends the child
        ) as process:
            try:
                yield process, exchange
            finally:
                process.kill()


def _outcome(
    function: Callable[..., Result], process: "subprocess.Popen[str]", exchange: Path, last_words: str
) -> Result:
    outcome = pickle.loads(exchange.read_bytes()) if process.returncode == 0 else None
    if isinstance(outcome, TfmpError):
        raise outcome
    if outcome is not None:
        return outcome
    if process.returncode < 0:
        raise CrashError(
            f"A process of tfmp's was ended by {signal.Signals(-process.returncode).name}. If the host ran out "
            f"of memory, free some; else check the driver and the framework's install.\n{last_words}".strip()
        )
    raise RuntimeError(f"{function.__name__} failed in its own process:\n{last_words}")


def _serve(exchange: Path, is_job: bool) -> None:
    if is_job:
        interrupt_on_signals()
    if sys.platform == "linux":  # a killed parent must not leave a child on the GPU; a job may save first
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM if is_job else signal.SIGKILL))
    end_hangs_with(functools.partial(_exit_with, exchange))
    try:
        with heeding_interrupts(), explaining_system_errors():
            function, arguments = pickle.loads(exchange.read_bytes())
            outcome = function(*arguments)
    except TfmpError as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = StoppedError("Stopped by a signal.")
    _exit_with(exchange, outcome)


def _exit_with(exchange: Path, outcome: object) -> None:
    exchange.write_bytes(pickle.dumps(outcome))
    os._exit(0)  # a framework takes seconds to tear itself down


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), _JOB in sys.argv)
