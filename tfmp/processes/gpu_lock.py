"""How processes share a GPU: any number compile at once, and one at a time is timed, with the others at rest."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tfmp.engines import Runtime
from tfmp.engines.importing import sparing_garbage_collection


@dataclass(frozen=True)
class MemoryShare:
    """A process's place on the GPU."""

    folder: Path  # the same for all that share it
    memory_limit: int | None = None
    found_free: bool = True  # no other program was on the GPU at first

    def limit(self, runtime: Runtime) -> Runtime:
        return replace(runtime, memory_limit=self.memory_limit)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """For all work on the GPU that is not timed, opening it included."""
        with self._locked(fcntl.LOCK_SH):
            (self.folder / f"{os.getpid()}.pid").touch()
            yield

    @contextmanager
    def timing(self) -> Iterator[int]:
        """Waits until no other is at work. Yields how many of them have the GPU open."""
        with sparing_garbage_collection(), self._locked(fcntl.LOCK_EX):
            others = (file.stem for file in self.folder.glob("*.pid") if file.stem != str(os.getpid()))
            yield sum(Path("/proc", pid).exists() for pid in others)

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with (self.folder / "turn").open("a+") as stream:
            fcntl.flock(stream, kind)
            yield
