"""Sends a run to MLflow and Weights & Biases, as `train.report_to` asks.

Each client lives in a process of its own, which follows `metrics.jsonl` (`tracker_process.py`). So training never
waits for a client, shares no stream, signal or lock with one, and can end one that hangs.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.errors import InputError, StoppedError
from tfmp.frameworks import pip_command
from tfmp.logs import log, waiting_for

_TITLES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}
PATIENCE_SECONDS = 20.0  # for one call of a client, and for the last metrics of a run that has finished
HURRIED_SECONDS = 5.0  # for the last metrics after a signal or a failure, or if the tracker is known to be down
_POLL_SECONDS = 0.05


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a folder of logs called `wandb` has no origin
            raise InputError(
                f"`train.report_to` has {name}, whose client is not installed. "
                f"Run `{pip_command(f'.[{name}]')}` in a clone of tfmp, or remove it from the list."
            )


class Trackers:
    """For the chief, once the run's config is stored and `metrics.jsonl` has been cut back to the checkpoint."""

    def __init__(self, run: RunDirectory, names: Sequence[str]) -> None:
        self._trackers = [_Tracker(run, name) for name in dict.fromkeys(names)]

    def close(self) -> None:
        """The exception that is being raised, if any, says how the run ended."""
        trackers, self._trackers = self._trackers, []
        error, began = sys.exception(), time.monotonic()
        is_stopped = isinstance(error, StoppedError | KeyboardInterrupt)
        ending = "stopped" if is_stopped else "failed" if error else "finished"
        try:
            for tracker in trackers:
                tracker.announce(ending)
            for tracker in trackers:
                tracker.wait(began, is_hurried=error is not None)
        finally:
            for tracker in trackers:
                tracker.end()


class _Tracker:
    def __init__(self, run: RunDirectory, name: str) -> None:
        self._title = _TITLES[name]
        self._is_down = self._has_all = self._has_warned = self._is_warning_current = False
        environment, root = dict(os.environ), Path(__file__).resolve().parents[2]
        if root.name not in ("site-packages", "dist-packages"):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tfmp.training.tracker_process", name, run.path, str(PATIENCE_SECONDS)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a client's own messages may hold credentials
            start_new_session=True,  # with no terminal, a client cannot prompt
        )
        self._listener = threading.Thread(target=self._listen, name=f"tfmp-{name}", daemon=True)
        self._listener.start()

    def announce(self, ending: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(ending.encode())

    def wait(self, began: float, is_hurried: bool) -> None:
        with waiting_for(self._title):
            while self._listener.is_alive():
                if time.monotonic() - began > (HURRIED_SECONDS if is_hurried or self._is_down else PATIENCE_SECONDS):
                    return
                self._listener.join(_POLL_SECONDS)

    def end(self) -> None:
        if not self._has_all and not self._is_warning_current:
            self._has_warned = self._is_warning_current = True
            log.warning(
                f"{self._title} may lack the last metrics, as it did not take them in time. metrics.jsonl has them "
                "all, and the same command sends the rest."
            )
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                kind, text = json.loads(line)
                if kind == "done":
                    self._has_all = True
                    return
                if kind == "down":
                    self._note_down(text)
                elif kind == "up":
                    self._note_up()
                elif kind == "entry":
                    log.info(f"Tracker:   {self._title}, {text}")
                else:
                    log.warning(f"{self._title}: {text}")
        self._note_down("its client's process has ended")

    def _note_down(self, cause: str) -> None:
        self._is_down = True
        if not self._has_warned:
            self._has_warned = self._is_warning_current = True
            log.warning(
                f"{self._title} is not getting the metrics ({cause}). Training does not need it, and metrics.jsonl "
                "has them all. The rest is sent when it answers again, or when you next run the same command."
            )

    def _note_up(self) -> None:
        if self._is_warning_current:
            log.info(f"{self._title} answers again, and has been sent what it missed.")
        self._is_down = self._is_warning_current = False
