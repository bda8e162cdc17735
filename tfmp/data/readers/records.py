"""What the readers of one-file corpora share: their limits, and what becomes of a bad record."""

from tfmp.config import Corpus
from tfmp.data.readers.doubts import doubt
from tfmp.data.readers.lines import MAX_LINE_CHARACTERS
from tfmp.errors import InputError

MAX_RECORD_CHARACTERS = MAX_LINE_CHARACTERS
MAX_NESTING = 32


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
        self._file, self._corpus = file, corpus
        self._count = 0
        self._first = ""

    def skip(self, line: int, problem: object) -> tuple[str, str]:
        message = f"{self._file}:{line}: {problem}"
        if not self._corpus.skip_bad_rows:
            raise InputError(f"{message} To drop such rows, set `skip_bad_rows: true` beside `path`.")
        self._count, self._first = self._count + 1, self._first or message
        return DROPPED

    def report(self) -> None:
        if self._count:
            doubt(f"{self._count:,} bad row(s) are dropped. The first: {self._first}")
