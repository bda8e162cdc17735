"""Where a command writes its text. A file that the user already had is replaced only by a finished one."""

import gzip
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tfmp.errors import InputError
from tfmp.files import replacing, reporting_write_errors

_STDOUT = 1


def refuse_writing_over(source: IO[bytes], path: Path | None) -> None:
    """By the files themselves, so that a link or a redirection does not hide it."""
    with suppress(OSError):  # no such output yet, or a stream that is no file
        ours, theirs = os.fstat(source.fileno()), path.stat() if path else os.fstat(_STDOUT)
        if stat.S_ISREG(ours.st_mode) and os.path.samestat(ours, theirs):
            raise InputError(f"{path or 'stdout'} is the input file too, and would overwrite it. Choose another file.")


@contextmanager
def opened_output(path: Path | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that writes and flushes, through gzip if the name ends in .gz. With no path, to stdout."""
    if path is None:
        yield lambda text: print(text, end="", flush=True)
        return
    with reporting_write_errors(path), ExitStack() as files:
        is_descriptor = path.absolute().parts[1:3] in (("dev", "stdout"), ("dev", "stderr"), ("dev", "fd"))
        written = files.enter_context(replacing(path)) if path.is_file() and not is_descriptor else path
        stream: IO[bytes] | gzip.GzipFile = files.enter_context(written.open("ab"))
        if path.suffix == ".gz":
            stream = files.enter_context(gzip.GzipFile(path.name, "wb", fileobj=stream))

        def write(text: str) -> None:
            with reporting_write_errors(path):  # here, or the reader around it would take the failure for its own
                stream.write(text.encode())
                stream.flush()

        yield write
