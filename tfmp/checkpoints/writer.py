"""Writes checkpoints in the background, in order."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tfmp.checkpoints.manifest import Manifest
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import Arrays, write_checkpoint

_LARGEST_HELD_TWICE = 4 * 2**30  # a host that runs out of memory kills the job


class _Write(NamedTuple):
    manifest: Manifest
    state: dict[str, Arrays]
    seconds: Future[float]
    on_written: Callable[[float], None]


class CheckpointWriter:
    """One checkpoint may wait behind the one that is being written."""

    def __init__(self, run: RunDirectory, keep: int) -> None:
        self._run = run
        self._keep = keep
        self._pool = ThreadPoolExecutor(1, "tfmp-checkpoint")
        self._pending: deque[_Write] = deque()

    def save(
        self, manifest: Manifest, read_state: Callable[[], Mapping[str, Arrays]], on_written: Callable[[float], None]
    ) -> None:
        """`on_written` gets the write's seconds, in whichever thread next calls a method."""
        self._make_room(manifest.progress.selection.best_step)
        state, before = dict(read_state()), self._pending[-1].seconds if self._pending else None
        self._pending.append(
            _Write(manifest, state, self._pool.submit(self._write, manifest, state, before), on_written)
        )

    def poll(self) -> None:
        while self._pending and self._pending[0].seconds.done():
            self._finish_oldest()

    def wait(self) -> None:
        """Raises what a write raised."""
        while self._pending:
            self._finish_oldest()

    def _make_room(self, best_step: int | None) -> None:
        self.poll()
        if not self._pending:
            return
        last = self._pending[-1]
        if sum(array.nbytes for group in last.state.values() for array in group.values()) > _LARGEST_HELD_TWICE:
            self.wait()
        elif len(self._pending) > 1:
            was_only_the_best = not last.manifest.is_scheduled and last.manifest.progress.step != best_step
            if was_only_the_best and last.seconds.cancel():
                self._pending.pop().state.clear()  # the pool keeps its arguments until their turn
            else:
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        write = self._pending.popleft()
        write.on_written(write.seconds.result())

    def _write(self, manifest: Manifest, state: Mapping[str, Arrays], before: Future[float] | None) -> float:
        if before:
            before.result()  # if it failed, this one could name a best step that is not there
        began = time.perf_counter()
        write_checkpoint(self._run.step_folder(manifest.progress.step), manifest, state)
        self._run.prune(self._keep, manifest.progress.selection.best_step)
        return time.perf_counter() - began
