"""Runs code that a user wrote, and sends it to another process."""

import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tfmp.errors import InputError, TfmpError

_NOT_THEIRS = (f"{Path(__file__).parent}{os.sep}", "<frozen", str(Path(traceback.__file__).parent))


@contextmanager
def quoting(what: str, lets_through: Callable[[BaseException], bool] = lambda _: False) -> Iterator[None]:
    """Turns a failure of the user's code into a message, with the last line of theirs that it passed through."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, TfmpError | MemoryError) or lets_through(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if not f.filename.startswith(_NOT_THEIRS) and "-packages" not in f.filename]
        place = _place_of(theirs[-1]) if theirs else ""
        raise InputError(f"{what}{place}: {type(error).__name__}: {str(error).strip()[:1500]}") from error


def _place_of(frame: traceback.FrameSummary) -> str:
    if frame.filename.startswith("<"):  # code that was pickled has lost its file's name
        return f" in `{frame.name}`, line {frame.lineno}"
    return f" at {frame.filename}:{frame.lineno}"


def run_file(file: Path, module_name: str) -> ModuleType:
    """Whatever its suffix."""
    loader = importlib.machinery.SourceFileLoader(module_name, str(file))
    spec = importlib.util.spec_from_file_location(module_name, file, loader=loader)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def pickled(value: Any, defined_by: Iterable[Any]) -> bytes:
    """cloudpickle sends only a name for what a module defines, which fails for one that was loaded by its path."""
    import cloudpickle

    with ExitStack() as stack:
        for name in {getattr(each, "__module__", "") for each in defined_by} & sys.modules.keys():
            top = name.partition(".")[0]
            # `importlib.util.find_spec` would answer from `sys.modules`.
            if top != "__main__" and not any(finder.find_spec(top, None) for finder in sys.meta_path):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(value)
