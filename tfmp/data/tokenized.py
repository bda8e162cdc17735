"""Sentence pairs as ids: any number of corpora, end to end in the same arrays."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tfmp.config import Corpus

_PATH_KEYS = ("path", "source", "target")


class Sentences:
    """One side's sentences, end to end in one array."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray, hashes: np.ndarray | None = None) -> None:
        self.hashes = np.zeros(0, np.uint64) if hashes is None else hashes  # of their texts, without any prefix
        self.ids = ids
        self.lengths = lengths
        self.starts = np.cumsum(lengths, dtype=np.int64) - lengths

    @classmethod
    def from_lists(cls, sentences: Sequence[Sequence[int]]) -> "Sentences":
        lengths = np.fromiter(map(len, sentences), np.int32, len(sentences))
        return cls(np.fromiter(itertools.chain.from_iterable(sentences), np.int32), lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index] + self.lengths[index]]


@dataclass
class Part:
    """What tokenising one corpus showed."""

    pairs: int = 0
    digest: str = ""  # of its ids, so that saving the same text another way does not count as changed data
    pieces: int = 0
    unknown_pieces: int = 0
    unknown_characters: str = ""  # the first few
    byte_pieces: int = 0
    altered_targets: int = 0
    first_alteration: str = ""
    alters_spaces_only: bool = True
    truncated: int = 0
    with_terms: int = 0  # pairs in which a glossary's are marked
    prefix: str = ""
    prefix_tokens: int = 0
    warnings: list[str] = field(default_factory=list)

    def remember_warnings(self, warnings: list[str], corpus: Corpus) -> None:
        """Without the files' names, since a file that is moved keeps its place in the cache."""
        for key in sorted(_PATH_KEYS, key=lambda key: -len(str(getattr(corpus, key)))):
            if path := getattr(corpus, key):
                warnings = [warn.replace(str(path), f"\0{key}") for warn in warnings]
        self.warnings = warnings

    def warnings_about(self, corpus: Corpus) -> list[str]:
        return [
            re.sub(f"\0({'|'.join(_PATH_KEYS)})", lambda key: str(getattr(corpus, key[1])), d) for d in self.warnings
        ]


@dataclass(frozen=True)
class TokenizedCorpus:
    """Every pair read, in order, with end tokens. A blank side has length 0."""

    source: Sentences
    target: Sentences
    parts: tuple[Part, ...] = ()
    marked: np.ndarray | None = None  # whether a marker spoils each pair

    def __len__(self) -> int:
        return len(self.source.lengths)

    def spans(self) -> list[slice]:
        """Where each part's pairs lie."""
        bounds = itertools.accumulate((part.pairs for part in self.parts), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
