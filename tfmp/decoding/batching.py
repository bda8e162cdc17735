"""Groups sentences of like length for the search, in few shapes where each shape has to be compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_NARROWEST = 32
_FEW_SENTENCES = 4  # a shape of its own, so that one typed line does not pay for a full batch
_TURNS = 16  # sentences for each slot, so that few steps run while the last ones end


@dataclass(frozen=True)
class Job:
    """One search."""

    source_ids: list[int]
    prefix_ids: list[int]
    key: int
    limit: int  # end token included


@dataclass(frozen=True)
class Batch:
    members: list[int]  # which jobs
    arrays: tuple[np.ndarray, ...]  # the fields of `Requests`
    slots: int
    intake: int


def usual_limit(source_length: int) -> int:
    """Nearly every translation ends within this, and a search costs more the more room it has."""
    return 2 * source_length + 10


def intake_for(slots: int) -> int:
    return slots if slots <= _FEW_SENTENCES else slots // 4


@dataclass(frozen=True)
class Batcher:
    most_slots: int
    beams: int
    token_budget: int
    has_few_shapes: bool

    def batches(self, jobs: Sequence[Job]) -> Iterator[Batch]:
        waiting = sorted(range(len(jobs)), key=lambda index: (-jobs[index].limit, -len(jobs[index].source_ids)))
        most_slots = min(self.most_slots, _FEW_SENTENCES) if len(jobs) <= _FEW_SENTENCES else self.most_slots
        while waiting:
            room = self._room(jobs[waiting[0]].limit)
            slots = max(1, min(most_slots, 8 * self.token_budget // (room * max(4, self.beams))))
            alike = sum(self._is_alike(jobs[index].limit, room) for index in waiting[: slots * _TURNS])
            members, waiting = waiting[: max(alike, slots)], waiting[max(alike, slots) :]
            rows, width = len(members), max(len(jobs[index].source_ids) for index in members)
            if self.has_few_shapes:
                rows, width = slots * _TURNS, max((room - 10) // 2, _rounded(width))
            slots = min(slots, rows)
            yield Batch(
                members, _arrays([jobs[index] for index in members], rows, width, room), slots, intake_for(slots)
            )

    def _room(self, limit: int) -> int:
        return usual_limit(_rounded((limit - 9) // 2)) if self.has_few_shapes else limit

    def _is_alike(self, limit: int, room: int) -> bool:
        return self._room(limit) == room if self.has_few_shapes else 3 * limit >= 2 * room


def _rounded(length: int) -> int:
    return max(_NARROWEST, 1 << (max(1, length) - 1).bit_length())


def _arrays(jobs: Sequence[Job], rows: int, width: int, room: int) -> tuple[np.ndarray, ...]:
    source_ids, prefixes = np.full((rows, width), -1, np.int32), np.full((rows, room), -1, np.int32)
    limits, keys = np.zeros((2, rows), np.int32)
    for row, job in enumerate(jobs):
        source_ids[row, : len(job.source_ids)], prefixes[row, : len(job.prefix_ids)] = job.source_ids, job.prefix_ids
        limits[row], keys[row] = job.limit, job.key
    return source_ids, limits, prefixes, keys
