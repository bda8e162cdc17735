"""A task's training step on the devices. `train`, `check` and `benchmark` all come through here."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tfmp.checkpoints.store import Arrays
from tfmp.data.stream import Cursor
from tfmp.engines.base import FROZEN, Engine, Group, Shape, State
from tfmp.engines.summing import shapes_of
from tfmp.logs import waiting_for
from tfmp.training.program import TrainingProgram
from tfmp.training.sharding import ShardedProgram
from tfmp.training.task import Batch, Task

_MOST_AHEAD, _BYTES_AHEAD = 32, 2**29  # of the batches that wait on a device
_BYTES_A_COPY = 2**24


@dataclass(frozen=True)
class StagedBatch:
    batch: Batch
    shapes: tuple[Shape, ...]  # the step is compiled once for each
    on_device: Any


class TrainingStep:
    """The program, and its state on the devices."""

    def __init__(self, engine: Engine, task: Task, stored: dict[str, Arrays] | None = None) -> None:
        self.engine, self.task = engine, task
        is_sharded = task.config.train.shard_optimizer and engine.runtime.all_replicas > 1
        self.program = (ShardedProgram if is_sharded else TrainingProgram)(
            task, engine.runtime, task.kernel_choice.build()
        )
        state = self.program.initial_state(stored)
        self.trainer, self._has_frozen = engine.trainer(self.program, state), FROZEN in state
        self.batches_ahead = min(_MOST_AHEAD, max(3, _BYTES_AHEAD // (task.batch_bytes + 1)))

    def weights(self, group: str = "weights") -> Group:
        """On the first replica, with the frozen ones. Valid until the next step."""
        return (self.trainer.group(FROZEN) if self._has_frozen else {}) | self.trainer.group(group)

    def read_state(self, other_shards: Sequence[Arrays] = ()) -> State:
        """What a checkpoint holds, which does not depend on the replicas. Other workers' `SHARDED` come in order."""
        state = self.trainer.read_state()
        if isinstance(self.program, ShardedProgram):
            state |= self.program.whole_moments([self.trainer.read_shards(), *other_shards])
        return state

    def stage(self, batch: Batch) -> StagedBatch:
        return StagedBatch(batch, shapes_of(batch.stacks), self.trainer.stage(batch.stacks, batch.scalars))

    def prepare(self) -> None:
        """Does as much of the compiling as the engine can without running a step."""
        with waiting_for("the training step to compile"):
            self.trainer.prepare(self.stage(self.task.example_batch()).on_device)

    def staged_batches(self, cursor: Cursor, steps: range) -> Iterator[StagedBatch]:
        batches = self.task.batches(cursor, steps)
        most = min(_MOST_AHEAD // 2, max(1, _BYTES_A_COPY // (self.task.batch_bytes + 1)))

        def pack(count: int) -> list[tuple[list[Batch], tuple[Shape, ...], Callable[[], list[Any]]]]:
            runs = itertools.groupby(itertools.islice(batches, count), lambda batch: shapes_of(batch.stacks))
            alike = ((list(run), shapes) for shapes, run in runs)
            return [(run, shapes, self.trainer.pack([(b.stacks, b.scalars) for b in run])) for run, shapes in alike]

        # A copy waits for the steps that are queued. With the next group already packed, its copy gets in line
        # before this group's steps do, and the device still has those to run when it ends.
        with ThreadPoolExecutor(1, "tfmp-packing") as packer:
            upcoming = packer.submit(pack, count := 1)  # so that the first step waits for no other's batch
            while group := upcoming.result():
                upcoming = packer.submit(pack, count := min(2 * count, most))
                for run, shapes, send in group:
                    yield from map(StagedBatch, run, itertools.repeat(shapes), send())
