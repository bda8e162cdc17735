"""Groups sentences of like length for the search, in few shapes where each shape has to be compiled."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_NARROWEST = 32
_FEW_SENTENCES = 4  # a shape of its own, so that one typed line does not pay for a full batch
_NARROWING = 4  # and a narrower one, so that a few long sentences do not hold a full batch for all their steps
_TURNS = 16  # sentences for each slot, so that few steps run while the last ones end

Sizes = tuple[int, int, int]  # a batch's slots, its sources' width and its translations' capacity


@dataclass(frozen=True)
class Job:
    """One search."""

    source_ids: list[int]
    prefix_ids: list[int]
    key: int
    limit: int  # end token included
    terms: tuple[list[int], ...] = ()  # the ids of each that must be written

    @property
    def size(self) -> int:
        """What its memory grows with: its translation's limit, or the source's length where that limit is small."""
        return max(self.limit, usual_limit(len(self.source_ids)))


@dataclass(frozen=True)
class Batch:
    members: list[int]  # which jobs
    arrays: tuple[np.ndarray, ...]  # the fields of `Requests`
    slots: int
    intake: int

    @property
    def sizes(self) -> Sizes:
        return self.slots, self.arrays[0].shape[1], self.arrays[2].shape[1]

    @property
    def arguments(self) -> tuple[np.ndarray, ...]:
        """Sizes travel as the shapes of arrays, which is how a compiled program knows them."""
        return (*self.arrays, np.zeros((self.slots, self.intake), np.int32))


def usual_limit(source_length: int) -> int:
    """Nearly every translation ends within this, and a search costs more the more capacity it has."""
    return 2 * source_length + 10


def slots_within(token_budget: int, size: Any, beams: int) -> Any:
    """Each beam is scored against the past of all beams, which outweighs the cache once there are many."""
    return 8 * token_budget // (size * max(4, beams) * max(1, beams // 32))


@dataclass(frozen=True)
class Batcher:
    most_slots: int
    beams: int
    token_budget: int
    has_few_shapes: bool
    terms: tuple[int, int] | None = None  # as `Search.terms`
    compiled: Collection[Sizes] = ()  # to be taken where they have room

    def batches(self, jobs: Sequence[Job]) -> Iterator[Batch]:
        waiting = sorted(range(len(jobs)), key=lambda index: (-jobs[index].size, -len(jobs[index].source_ids)))
        most_slots = min(self.most_slots, _FEW_SENTENCES) if len(jobs) <= _FEW_SENTENCES else self.most_slots
        while waiting:
            size = self._padded(jobs[waiting[0]].size)
            slots = max(1, min(most_slots, slots_within(self.token_budget, size, self.beams)))
            alike = sum(self._is_alike(jobs[index].size, size) for index in waiting[: slots * _TURNS])
            if self.has_few_shapes and max(alike, _FEW_SENTENCES) <= slots // _NARROWING:
                slots //= _NARROWING
            widest = max(len(jobs[index].source_ids) for index in waiting[: slots * _TURNS])
            slots, least_width = self._reused(widest, size, alike) or (slots, 0)
            count = max(slots, min(alike, slots * _TURNS))
            members, waiting = waiting[:count], waiting[count:]
            chosen = [jobs[index] for index in members]
            rows, width = len(chosen), max(len(job.source_ids) for job in chosen)
            if self.has_few_shapes:
                rows, width = slots * _TURNS, max(least_width, _rounded(width))
            slots, capacity = min(slots, rows), self._padded(max(job.limit for job in chosen))
            arrays = _arrays(chosen, rows, width, capacity) + (
                (_terms(chosen, rows, self.terms),) if self.terms else ()
            )
            yield Batch(members, arrays, slots, slots if slots <= _FEW_SENTENCES else slots // 4)

    def _reused(self, width: int, capacity: int, count: int) -> tuple[int, int] | None:
        """The slots and width of a compiled shape: the smallest with a slot for each job, or else the largest."""
        roomy = sorted(x[:2] for x in self.compiled if x[0] <= self.most_slots and x[1] >= width and x[2] == capacity)
        return next((shape for shape in roomy if shape[0] >= count), roomy[-1] if roomy else None)

    def _padded(self, size: int) -> int:
        return usual_limit(_rounded((size - 9) // 2)) if self.has_few_shapes else size

    def _is_alike(self, size: int, largest: int) -> bool:
        return self._padded(size) == largest if self.has_few_shapes else 3 * size >= 2 * largest


def _rounded(length: int) -> int:
    return max(_NARROWEST, 1 << (max(1, length) - 1).bit_length())


def _arrays(jobs: Sequence[Job], rows: int, width: int, capacity: int) -> tuple[np.ndarray, ...]:
    source_ids, prefixes = np.full((rows, width), -1, np.int32), np.full((rows, capacity), -1, np.int32)
    limits, keys = np.zeros((2, rows), np.int32)
    for row, job in enumerate(jobs):
        source_ids[row, : len(job.source_ids)], prefixes[row, : len(job.prefix_ids)] = job.source_ids, job.prefix_ids
        limits[row], keys[row] = job.limit, job.key
    return source_ids, limits, prefixes, keys


def _terms(jobs: Sequence[Job], rows: int, shape: tuple[int, int]) -> np.ndarray:
    terms = np.full((rows, *shape), -1, np.int32)
    for row, job in enumerate(jobs):
        for place, ids in enumerate(job.terms):
            terms[row, place, : len(ids)] = ids
    return terms
