"""The pairs of an evaluation set, as they were read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tfmp.config import Corpus
from tfmp.data.readers.records import DROPPED
from tfmp.files import digest_of


@dataclass(frozen=True)
class HeldOut:
    corpus: Corpus
    # With an empty pair for each dropped row, which is how a checkpoint knows the set that chose its best.
    records: list[tuple[str, str]]

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        """Each source begins with `prefix`."""
        return [pair for pair in self.records if pair is not DROPPED]

    @cached_property
    def digest(self) -> str:
        return digest_of(self.records)

    @property
    def prefix(self) -> str:
        return self.corpus.source_prefix or ""


def held_out_texts(sets: Sequence[HeldOut]) -> list[str]:
    """Both sides, without any prefix."""
    return [
        text for each in sets for source, target in each.pairs for text in (source.removeprefix(each.prefix), target)
    ]
