"""Lets the caller work on while a measuring process runs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """In a daemon thread, which an executor's is not: an error or Ctrl-C need not wait for it."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tfmp-background", daemon=True).start()
    return future
