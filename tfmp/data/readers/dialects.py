"""Lines to rows of cells, for one separator, with or without CSV's quoting."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tfmp.data.readers.records import MAX_RECORD_CHARACTERS
from tfmp.errors import InputError

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "\0": "column"}


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool

    def __str__(self) -> str:
        return _SEPARATOR_NAMES.get(self.separator, repr(self.separator))

    def rows(self, lines: Iterable[str], name: str) -> Iterator[Row]:
        """Every row that has any text."""
        rows = self._unquote(lines, name) if self.quoted else enumerate((t.split(self.separator) for t in lines), 1)
        return (row for row in rows if any(map(str.strip, row[1])))

    def _unquote(self, lines: Iterable[str], name: str) -> Iterator[Row]:
        start, characters = 1, 0

        def feed() -> Iterator[str]:
            nonlocal characters
            for line in lines:
                characters += len(line)
                if characters > MAX_RECORD_CHARACTERS:
                    raise csv.Error(f"a row of over {MAX_RECORD_CHARACTERS:,} characters")
                # The csv module would end the row at a CR. NUL is free to stand in: no decoded text has one.
                yield line.replace("\r", "\0") + "\n"

        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        reader = csv.reader(feed(), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, [cell.replace("\0", "\r") for cell in cells]
                start, characters = reader.line_num + 1, 0
        except csv.Error as error:
            raise InputError(
                f"{name}:{start}: a quoted field does not close as it should ({error}). Put the whole field in "
                "quotes and double those inside it; or, if quotes are plain text here, set `format: tsv`."
            ) from error
