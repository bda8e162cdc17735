"""Turns SIGTERM, Ctrl-C and a hang-up into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tfmp.errors import StoppedError

_was_interrupted = threading.Event()


class _Interrupt(KeyboardInterrupt):
    """If a plain one passes through `exec`, as in an import, Python later kills itself whatever the exit code."""


def stop_signals() -> list[signal.Signals]:
    """A hang-up is not one where it is ignored, as under `nohup`."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *hang_up]


def interrupt_on_signals() -> None:
    """For the command's own process: outside training, every stop signal acts as Ctrl-C does."""

    def interrupt(number: int, _: FrameType | None) -> None:
        is_repeated = _was_interrupted.is_set()
        _was_interrupted.set()
        if number == signal.SIGINT or not is_repeated:  # a scheduler's second one must not break the tidying up
            raise _Interrupt

    for number in stop_signals():
        signal.signal(number, interrupt)


@contextmanager
def heeding_interrupts() -> Iterator[None]:
    """A library that is interrupted while it loads may raise anything, and a helper that got the signal too dies."""
    try:
        yield
    except Exception as error:
        if _was_interrupted.is_set() and not isinstance(error, StoppedError):
            raise KeyboardInterrupt from error
        raise


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A second Ctrl-C ends the process at once; schedulers may repeat their signal, so those never do."""
    requested = threading.Event()
    if _was_interrupted.is_set():  # some library swallowed it
        raise KeyboardInterrupt

    def handle(number: int, _: FrameType | None) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    previous = {number: signal.signal(number, handle) for number in stop_signals()}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
