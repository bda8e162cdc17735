"""Pairs from an xlsx workbook, each of whose sheets is read as a table."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tfmp.config import Corpus
from tfmp.data.readers.opening import File, open_seekable
from tfmp.data.readers.records import DROPPED, one_line
from tfmp.data.readers.sides import Sides
from tfmp.data.readers.table import SAMPLE_LINES, read_rows
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

_CELL_END, _NO_TEXT = "\0", "\uffff"  # which no cell can hold
_PLAIN_FORMATS, _MOST_DIGITS = ("general", "0", "@"), 11


def read_workbook(file: File, corpus: Corpus, sides: Sides) -> Iterator[tuple[str, str]]:
    import openpyxl  # with defusedxml installed, it loads no entity

    with open_seekable(file) as (stream, packed_size):
        with _explaining(file):
            file.require_unpacks_within(sum(each.file_size for each in zipfile.ZipFile(stream).infolist()), packed_size)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        sheets = [sheet for sheet in book.worksheets if sheet.title == corpus.sheet or not corpus.sheet]
        if not sheets:
            raise InputError(f"{file} has no sheet {corpus.sheet!r}. Its sheets are: {', '.join(book.sheetnames)}.")
        as_table = corpus.model_copy(update={"delimiter": _CELL_END, "format": "tsv"})
        for sheet in (each for each in sheets if corpus.sheet or each.sheet_state == "visible"):
            named = replace(file, label=f"{file}[{sheet.title}]")
            lines = _lines(sheet, file)
            start = list(itertools.islice(lines, SAMPLE_LINES))
            if len(sheets) > 1 and any(start) and not any(_CELL_END in line for line in start):
                warn(f"{named} has only one column, so it is passed over.")
                continue
            dropped = 0
            try:
                for pair in read_rows(itertools.chain(start, lines), named, as_table, sides, is_csv=False):
                    dropped += _NO_TEXT in pair
                    yield DROPPED if _NO_TEXT in pair else pair
            except InputError as error:
                raise InputError(f"{error}{' `sheet` picks one sheet.' * (len(sheets) > 1)}") from error
            if dropped:
                warn(f"{dropped:,} row(s) of {named} hold an error, a date or a formatted number, and are dropped.")


def _lines(sheet: Any, file: File) -> Iterator[str]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would then be lost
    rows = sheet.iter_rows()
    width = 0
    while True:
        with _explaining(file):
            stretch = [list(map(_text, row)) for row in itertools.islice(rows, SAMPLE_LINES)]
        if not stretch:
            return
        for cells in stretch:
            while cells and not cells[-1]:
                cells.pop()
        width = width or max(map(len, stretch))
        yield from (_CELL_END.join(cells + [""] * (width - len(cells))) if cells else "" for cells in stretch)


def _text(cell: Any) -> str:
    """Excel shows a date, a fraction or a truth value in the reader's own locale, which the file does not state."""
    from openpyxl.utils.escape import unescape

    if (value := cell.value) is None:
        return ""
    if cell.data_type == "n" and cell.number_format.lower() in _PLAIN_FORMATS and value == round(value):
        return str(round(value)) if abs(value) < 10**_MOST_DIGITS else _NO_TEXT
    if cell.data_type == "e" or not isinstance(value, str):
        return _NO_TEXT
    text = one_line(unescape(value))
    return text.replace(_CELL_END, "\ufffd").encode(errors="replace").decode()


@contextmanager
def _explaining(file: File) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no text
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl has no base class for its failures
        detail = f"{type(error).__name__}: {error!s:.200}"
        raise InputError(f"{file} cannot be read as a workbook ({detail}). Save it again as .xlsx.") from error
