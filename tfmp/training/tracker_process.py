"""The process that follows a run's `metrics.jsonl` and feeds one tracker. `trackers.py` starts and ends it.

Its input ends with the run, after a word for how that ended. Its output is lines of `[kind, text]` for the log.
"""

import json
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.stored_settings import stored_settings
from tfmp.signals import stop_signals
from tfmp.training.metrics.scalars import scalars_of
from tfmp.training.tracker_entries import ENTRIES, Entry, Point, Source

_POLL_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_LINES_A_CALL = 50
_ORPHAN_SECONDS = 10
_SECRET_NAME = re.compile("(MLFLOW|WANDB|DATABRICKS)_.*(TOKEN|PASSWORD|SECRET|KEY)")


def without_credentials(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.fullmatch(name)]
    for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
        # A client that misreads a password with / or @ in it quotes the pieces, as if they were a host or a path.
        if user := re.search("://(.*)@", os.environ.get(name, "")):
            password = user[1].split(":", 1)[-1]
            secrets += [password, unquote(password), *re.split("[/@?#:]", password)]
    text = re.sub(r"://\S*@", "://", text)
    text = re.sub(r"\?\w+=\S*", "", text)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


class _Follower:
    def __init__(self, name: str, run: RunDirectory, patience: float, messages: IO[str]) -> None:
        self._name, self._run, self._patience, self._messages = name, run, patience, messages
        self._ended, self._ending = threading.Event(), "failed"
        self._said: set[tuple[str, str]] = set()
        self._is_down = False
        self._retry_seconds = _POLL_SECONDS

    def follow(self) -> None:
        threading.Thread(target=self._await_ending, daemon=True).start()
        while True:
            is_last_try = self._ended.is_set()
            try:
                self._feed()
            except Exception as error:  # a client may raise anything
                self._note_down(f"{type(error).__name__}: {error}")
                if is_last_try:
                    return
                self._ended.wait(self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
            else:
                self._say("done", "")
                return

    def _await_ending(self) -> None:
        if ending := sys.stdin.read():
            self._ending = ending
        else:  # the trainer was killed, so nothing else would end a client that hangs
            signal.alarm(_ORPHAN_SECONDS)
        self._ended.set()

    def _feed(self) -> None:
        """Every try reads from the first line, and the entry knows which points it has."""
        settings = stored_settings(self._run.config_file.read_text("utf-8"))
        if settings is None:
            raise ValueError(f"{self._run.config_file} is damaged")
        source = Source(self._run.path.resolve(), self._name, settings, self._say_once)
        with self._expecting_an_answer():
            entry = ENTRIES[self._name](source)
        with self._run.metrics_file.open("rb") as lines:
            while True:
                has_ended = self._ended.is_set()
                while events := list(islice(_new_events(lines), _LINES_A_CALL)):
                    with self._expecting_an_answer():
                        _send(entry, events)
                if self._is_down:
                    self._is_down, self._retry_seconds = False, _POLL_SECONDS
                    self._say("up", "")
                if has_ended:
                    break
                self._ended.wait(_POLL_SECONDS)
        entry.finish(self._ending)

    @contextmanager
    def _expecting_an_answer(self) -> Iterator[None]:
        timer = threading.Timer(self._patience, self._note_down, [f"no answer in {self._patience:g} s"])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _note_down(self, cause: str) -> None:
        self._is_down = True
        self._say("down", cause)

    def _say_once(self, kind: str, text: str) -> None:
        if (kind, text) not in self._said:
            self._said.add((kind, text))
            self._say(kind, text)

    def _say(self, kind: str, text: str) -> None:
        with suppress(BrokenPipeError):
            self._messages.write(json.dumps([kind, " ".join(without_credentials(text).split())[:400]]) + "\n")


def _new_events(lines: IO[bytes]) -> Iterator[dict]:
    while line := lines.readline():
        if not line.endswith(b"\n"):  # it is still being written
            lines.seek(-len(line), os.SEEK_CUR)
            return
        with suppress(ValueError):
            yield json.loads(line)


def _send(entry: Entry, events: list[dict]) -> None:
    points = []
    for event in events:
        kind, step, time = (event.pop(key) for key in ("event", "step", "time"))
        if kind == "start":
            facts = ("tfmp", "task", "model", "backend", "device", "gpu_names", "workers", "kernels")
            entry.describe({f"run.{key}": event[key] for key in facts if key in event})
        elif scalars := scalars_of(kind, event):
            points.append(Point(kind, step, time, scalars))
    entry.add([point for point in points if point.identity not in entry.known])


def _main(name: str, folder: str, patience: str) -> None:
    for number in stop_signals():  # a scheduler signals every process, and the trainer still has its last to say
        signal.signal(number, signal.SIG_IGN)
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the clients print
    _Follower(name, RunDirectory(Path(folder)), float(patience), messages).follow()
    os._exit(0)  # a client's exit handlers wait for its server


if __name__ == "__main__":
    _main(*sys.argv[1:])
