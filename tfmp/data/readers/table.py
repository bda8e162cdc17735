"""Pairs from TSV, where quotes are text, and from CSV."""

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePath

from tfmp.config import Corpus
from tfmp.data.readers.layout import SPREADSHEET_QUOTING, find_layout
from tfmp.data.readers.opening import File
from tfmp.data.readers.records import MAX_RECORD_CHARACTERS, BadRecords, one_line
from tfmp.data.readers.sides import BadRecordError, Sides
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

SAMPLE_LINES = 200
_MOST_LEADING_BLANKS = 100_000


def read_rows(
    lines: Iterator[str], path: File, corpus: Corpus, sides: Sides, is_csv: bool
) -> Iterator[tuple[str, str]]:
    corpus = corpus.model_copy(update={"path": path})  # so that messages name this one of its files
    blanks, sample = _first_lines(lines)
    if not sample:
        return
    if blanks > _MOST_LEADING_BLANKS:
        raise InputError(f"{path}:1: over {_MOST_LEADING_BLANKS:,} blank rows come first. Remove them.")
    layout = find_layout([""] * blanks + sample, corpus, sides, is_csv)
    source, target = layout.columns
    sides.require_same_order(str(path), layout.columns, layout.header is not None)
    if layout.header is None and not sides.are_columns:
        _require_order_of_name(path, sides)
    may_be_quoted = not (layout.dialect.quoted or corpus.format)
    bad = BadRecords(path, corpus)
    for line, cells in layout.dialect.rows(itertools.chain([""] * blanks, sample, lines), str(path)):
        if line < layout.first_line:
            continue
        # Joined files repeat their header, and not always in the same order.
        may_be_header = cells == layout.header or layout.may_be_header(cells)
        if may_be_header and (later := layout.under_another_header(cells, sides, f"{path}:{line}")):
            layout, (source, target) = later, later.columns
            continue
        if len(cells) < layout.least_cells or any(map(str.strip, cells[layout.most_cells :])):
            yield bad.skip(
                line,
                f"{len(cells)} field(s) where the table has {layout.most_cells}. Look for a missing "
                f"{layout.dialect}, or for a {layout.dialect} or a line break inside the text.",
            )
            continue
        if may_be_quoted and any(map(SPREADSHEET_QUOTING.fullmatch, (cells[source], cells[target]))):
            warn(
                f"{path}:{line} is quoted as a spreadsheet does it, and in TSV quotes are text. "
                "Set `format: csv` beside `path` to undo the quoting, or `format: tsv` to keep it."
            )
            may_be_quoted = False
        pair = one_line(cells[source]), one_line(cells[target])
        try:
            yield sides.in_order(pair, [cells[c] for c in layout.language_columns]) if layout.language_columns else pair
        except BadRecordError as error:
            yield bad.skip(line, error)
    bad.report()


def _require_order_of_name(file: File, sides: Sides) -> None:
    """As in `news-commentary-v18.de-en.tsv`."""
    for first, second in re.findall(r"(?<![a-z])([a-z]{2,3})-([a-z]{2,3})(?![a-z])", PurePath(file.name).name.lower()):
        if sides.by_name([first, second]) == (1, 0):
            raise InputError(
                f"{file} has no header, and its name puts {first} first. If column 1 is {first}, set "
                "`source_column: 2` and `target_column: 1` beside `path`; if not, set them to 1 and 2."
            )


def _first_lines(lines: Iterator[str]) -> tuple[int, list[str]]:
    """How many blank lines lead, and a sample of those that follow."""
    blanks, characters = 0, 0
    sample: list[str] = []
    for line in lines:
        if not sample and not line.strip(" \t,;"):
            blanks += 1
            continue
        sample.append(line)
        characters += len(line)
        if len(sample) == SAMPLE_LINES or characters > MAX_RECORD_CHARACTERS:
            break
    return blanks, sample
