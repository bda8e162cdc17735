"""Reads --target_prefix in step with the lines to translate."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from tfmp.api.output_file import refuse_writing_over
from tfmp.data.readers.lines import line_groups, read_lines
from tfmp.data.readers.opening import open_bytes
from tfmp.errors import InputError

_REMEDY = "Give it a line for each line of the input, with an empty one where there is no prefix."


@dataclass
class TargetPrefixes:
    path: Path | None
    lines: Iterator[str]
    taken: int = 0

    def take(self, count: int) -> list[str] | None:
        if self.path is None:
            return None
        prefixes = list(itertools.islice(self.lines, count))
        self.taken += len(prefixes)
        if len(prefixes) < count:
            raise InputError(f"{self.path} ends after line {self.taken:,}, and the input goes on. {_REMEDY}")
        return prefixes

    def require_end(self) -> None:
        if any(line.strip() for line in self.lines):
            raise InputError(f"{self.path} goes on after line {self.taken:,}, where the input ends. {_REMEDY}")


@contextmanager
def target_prefixes(path: Path | None, source: Path | None, output: Path | None) -> Iterator[TargetPrefixes]:
    """Where both can be read twice, a difference in length is refused before any work."""
    if path is None:
        yield TargetPrefixes(None, iter(()))
        return
    if source and source.is_file() and path.is_file():
        trial = TargetPrefixes(path, read_lines(path))
        for _ in read_lines(source):
            trial.take(1)
        trial.require_end()
    with open_bytes(path) as stream:
        refuse_writing_over(cast(IO[bytes], stream), output)
        yield TargetPrefixes(
            path, itertools.chain.from_iterable(line_groups(cast(io.BufferedIOBase, stream), str(path)))
        )
