"""Where a command writes its text. A file has its name only once it is whole, and never takes the place of an input."""

import gzip
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tfmp.checkpoints.run_directory import run_that_owns
from tfmp.errors import InputError
from tfmp.files import replacing, reporting_write_errors

_STDOUT = 1


def refuse_writing_over(source: IO[bytes], path: Path | None) -> None:
    """By the files themselves, so that a link or a redirection does not hide it."""
    with suppress(OSError):  # no such output yet, or a stream that is no file
        ours, theirs = os.fstat(source.fileno()), path.stat() if path else os.fstat(_STDOUT)
        if stat.S_ISREG(ours.st_mode) and os.path.samestat(ours, theirs):
            raise InputError(f"{path or 'stdout'} is the input file too, and would overwrite it. Choose another file.")


def require_writable(path: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Call it before the work. A folder among `inputs` stands for the files of the run that it is."""
    if path is None or _is_stream(path):
        return
    if run := run_that_owns(path.absolute()) or run_that_owns(path.resolve()):
        raise InputError(f"{path} belongs to the run in {run}, and would be overwritten. Choose another file.")
    if not path.exists():
        return
    for given in inputs:
        files = filter(run_that_owns, given.absolute().rglob("*")) if given.is_dir() else [given]
        if same := next((file for file in files if file.exists() and path.samefile(file)), None):
            raise InputError(f"{path} is the input {same} too, and would overwrite it. Choose another file.")
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):  # root has access to any
        raise InputError(f"{path} is read-only. Choose another file, or allow writing with `chmod u+w`.")


def _is_stream(path: Path) -> bool:
    is_descriptor = re.match(r"/dev/(stdout|stderr|fd/)|/proc/\w+/fd/", str(path.absolute()))
    return bool(is_descriptor) or (path.exists() and not path.is_file())


@contextmanager
def opened_output(path: Path | None) -> Iterator[Callable[[str | bytes], object]]:
    """Yields a function that writes and flushes, through gzip if the name ends in .gz. With no path, to stdout."""
    if path is None:
        yield lambda text: print(text, end="", flush=True) if isinstance(text, str) else sys.stdout.buffer.write(text)
        return
    with reporting_write_errors(path), ExitStack() as files:
        written = path if _is_stream(path) else files.enter_context(replacing(path))
        stream: IO[bytes] | gzip.GzipFile = files.enter_context(written.open("ab"))
        if path.suffix == ".gz":
            stream = files.enter_context(gzip.GzipFile(path.name, "wb", fileobj=stream))

        def write(text: str | bytes) -> None:
            with reporting_write_errors(path):  # here, or the reader around it would take the failure for its own
                stream.write(text.encode() if isinstance(text, str) else text)
                stream.flush()

        yield write
