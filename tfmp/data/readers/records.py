"""What the readers of one-file corpora share: their limits, and what becomes of a bad record."""

from collections.abc import Callable, Iterable, Iterator

from tfmp.config import Corpus
from tfmp.data.readers.lines import MAX_LINE_CHARACTERS
from tfmp.data.readers.sides import BadRecordError, Sides
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

MAX_RECORD_CHARACTERS = MAX_LINE_CHARACTERS
MAX_NESTING = 32

Translations = list[tuple[str, str]]  # the same text in several languages: each language, and its text


class DroppedPair(tuple[str, str]):
    """Holds a bad record's place as an empty pair, so that training counts it, and evaluation can leave it out."""


DROPPED = DroppedPair(("", ""))


def one_line(text: str) -> str:
    """Without the spaces around it, and with a space for each line break."""
    if "\n" not in text:
        return text.strip(" \t\r")
    return " ".join(filter(None, (line.strip(" \t\r") for line in text.split("\n"))))


class BadRecords:
    """Refuses a record, or with `skip_bad_rows` gives `DROPPED` for it."""

    def __init__(self, file: object, corpus: Corpus) -> None:
        self.file, self._corpus = file, corpus
        self._count = 0
        self._first = ""

    def skip(self, line: int, problem: object) -> tuple[str, str]:
        message = f"{self.file}:{line}: {problem}"
        if not self._corpus.skip_bad_rows:
            raise InputError(f"{message} To drop such rows, set `skip_bad_rows: true` beside `path`.")
        self._count, self._first = self._count + 1, self._first or message
        return DROPPED

    def report(self) -> None:
        if self._count:
            warn(f"{self._count:,} bad row(s) are dropped. The first: {self._first}")


def pairs_by_language(
    units: Iterable[tuple[int, Translations]],
    find: Callable[[tuple[str, ...]], tuple[int, int] | None],
    sides: Sides,
    bad: BadRecords,
) -> Iterator[tuple[str, str]]:
    """Each unit comes with its line. One that lacks a side is dropped, unless all do: then the languages are wrong."""
    seen: set[str] = set()
    unpaired, dropped, has_pairs = 0, 0, False  # they are held back until it is clear that the languages are right
    for line, unit in units:
        languages = tuple([language for language, _ in unit])
        try:
            found = find(languages)
        except BadRecordError as error:
            found = None
            bad.skip(line, error)
        if not found:
            unpaired, dropped = unpaired + 1, dropped + 1
            seen.update(languages if len(seen) < 100 else ())
            continue
        yield from [DROPPED] * unpaired
        yield one_line(unit[found[0]][1]), one_line(unit[found[1]][1])
        unpaired, has_pairs = 0, True
    if len(seen) > 1 and not has_pairs:
        raise InputError(f"{bad.file}: no unit has both sides: {sides.not_among(sorted(seen), 'languages')}")
    yield from [DROPPED] * unpaired
    if dropped:
        warn(f"{dropped:,} unit(s) of {bad.file} have no finished translation, and are dropped as empty.")
    bad.report()
