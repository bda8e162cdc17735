"""Keeps Python's garbage collector off a framework's many objects, which halves the time to import it."""

import gc
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def import_quickly(module: str, without: Sequence[str]) -> None:
    """While it loads, the packages in `without` seem not to be installed, unless they are loaded already."""
    hidden, was_collecting = [name for name in without if name not in sys.modules], gc.isenabled()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    gc.disable()  # it would look through the library's objects again and again, and they all stay
    try:
        importlib.import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        if was_collecting:
            gc.enable()


@contextmanager
def sparing_garbage_collection() -> Iterator[None]:
    """Python stops for a quarter of a second to look through a framework's objects. In the block it skips those."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
