"""Works out a table's separator, header and columns from its first lines, or says why it cannot."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tfmp.config import Corpus
from tfmp.data.readers.columns import CHOOSE, by_worded_header, check_first_two, looks_like_header
from tfmp.data.readers.dialects import Dialect, Row
from tfmp.data.readers.languages import known_language
from tfmp.data.readers.sides import BadRecordError, Sides, labelled_columns, names_a_language
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

_HEADER_WITHIN_ROWS = 10
_CSV_DIALECTS = [Dialect(separator, quoted=True) for separator in ",;\t|"]
_CLOSE_RIVAL = 0.9
_LONGEST_HEADING, _LONGEST_NAME, _LONGEST_CODE = 40, 12, 5
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
SPREADSHEET_QUOTING = re.compile(r'"[^"]*(""[^"]*){2,}"')


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    columns: tuple[int, int]
    first_line: int  # of the pairs
    least_cells: int
    most_cells: int
    header: list[str] | None = None
    language_columns: tuple[int, int] | None = None  # in which each row states the languages of its two sides
    finds_headers: bool = True

    def may_be_header(self, cells: list[str]) -> bool:
        """A quick look, since it is asked of every row."""
        longest = _LONGEST_HEADING if self.header else _LONGEST_NAME
        return self.finds_headers and len(cells) >= self.least_cells and all(len(cell) <= longest for cell in cells)

    def under_another_header(self, cells: list[str], sides: Sides, place: str) -> "Layout | None":
        """The layout from a header further down on, or None if the row is a pair."""
        names, before = [cell.strip().casefold() for cell in cells], [c.strip().casefold() for c in self.header or ()]
        if self.header and sorted(names) == sorted(before):
            if names == before or isinstance(sides.source, int):
                return self
            moved = [names.index(before[column]) for column in (*self.columns, *(self.language_columns or ()))]
            return replace(
                self,
                header=cells,
                columns=(moved[0], moved[1]),
                language_columns=(moved[2], moved[3]) if moved[2:] else None,
            )
        chosen = [names[column] for column in self.columns]
        if sides.are_columns or not all(len(name) <= _LONGEST_NAME and known_language(name) for name in chosen):
            return None
        has_same_extras = all(name in before or not name for name in names if name not in chosen)
        if has_same_extras and (found := sides.by_name(chosen)):
            return replace(self, columns=(self.columns[found[0]], self.columns[found[1]]))
        if self.header and chosen[0] != chosen[1] and set(chosen) & set(before):
            warn(f"{place}: {' | '.join(chosen)!r} is read as a pair. If it begins other languages, split there.")
        return None


def find_layout(lines: Sequence[str], corpus: Corpus, sides: Sides, is_csv: bool) -> Layout:
    """`lines` are the file's first, and have some text."""
    likely, with_header_only = _dialects(lines, corpus, is_csv)
    tables = {dialect: _sample(dialect, lines) for dialect in likely + with_header_only}
    if corpus.header is not False and (layout := _by_named_header(tables, corpus, sides)):
        return layout
    dialect = _most_regular({dialect: tables[dialect] for dialect in likely}, lines, corpus)
    layout = _by_position(dialect, tables[dialect], corpus, sides)
    # In a word list, a row such as "de", "en" may be a pair.
    is_word_list = (
        sum(all(" " not in cell.strip() for cell in cells) for _, cells in tables[dialect]) > len(tables[dialect]) / 2
    )
    return replace(layout, finds_headers=corpus.header is not False and (bool(layout.header) or not is_word_list))


def _dialects(lines: Sequence[str], corpus: Corpus, is_csv: bool) -> tuple[list[Dialect], list[Dialect]]:
    """Those that the format suggests, and those that only a header can vouch for."""
    if corpus.delimiter:
        return [Dialect("\t" if corpus.delimiter == "tab" else corpus.delimiter, is_csv)], []
    if excel_hint := re.fullmatch(r'"?sep=([^"\w ])"?\W*', lines[0], re.IGNORECASE):
        return [Dialect(excel_hint[1], is_csv or excel_hint[1] != "\t")], []
    is_quoted = not corpus.format and _is_quoted_throughout(lines)
    return (_CSV_DIALECTS, []) if is_csv else ([Dialect("\t", is_quoted)], _CSV_DIALECTS)


def _is_quoted_throughout(lines: Sequence[str]) -> bool:
    """As a spreadsheet saves TSV: a cell with a quotation mark is quoted whole, with that mark doubled."""
    cells = [cell for line in lines for cell in line.split("\t") if cell.strip()]
    quoted = [cell for cell in cells if '"' in cell]
    is_telling = len(quoted) == len(cells) or any(map(SPREADSHEET_QUOTING.fullmatch, quoted))
    return is_telling and all(_QUOTED.fullmatch(cell) for cell in quoted)


def _sample(dialect: Dialect, lines: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    with suppress(InputError):  # a wrong dialect or the sample's end; a real fault shows when the file is read
        rows.extend(dialect.rows(lines, ""))
    return [(line, cells) for line, cells in rows if line > 1 or not re.match('"?sep=', cells[0], re.IGNORECASE)]


def _by_named_header(tables: dict[Dialect, list[Row]], corpus: Corpus, sides: Sides) -> Layout | None:
    def by_role_with_languages(cells: list[str]) -> tuple[int, int] | None:
        return sides.by_role(cells) if sides.language_fields(cells) else None

    for find in (by_role_with_languages, sides.by_name, sides.by_role):
        for dialect, rows in tables.items():
            for index, (line, cells) in enumerate(rows[:_HEADER_WITHIN_ROWS]):
                try:
                    columns = find(cells)
                except BadRecordError as error:
                    raise InputError(f"{corpus.path}:{line}: {error}") from error
                if columns:
                    layout = _below_header(dialect, rows, index, columns, corpus, sides)
                    is_stated = find is by_role_with_languages
                    return replace(layout, language_columns=sides.language_fields(cells)) if is_stated else layout
    return None


def _below_header(
    dialect: Dialect, rows: list[Row], index: int, columns: tuple[int, int], corpus: Corpus, sides: Sides
) -> Layout:
    line, header = rows[index]
    for _, cells in rows[index + 1 : index + 2]:
        below = [cell for column in columns for cell in cells[column : column + 1]]
        are_codes = (
            len(header) > 2 and len(below) == 2 and all(known_language(c) and len(c) <= _LONGEST_CODE for c in below)
        )
        if cells != header and (below == [header[c] for c in columns] or are_codes):
            raise InputError(f"{corpus.path}:{line}: each row names its languages in columns of their own. {CHOOSE}")
    if index:
        warn(f"{corpus.path}:{line} is the header, so the {index} row(s) above it are skipped as a title.")
    named = max(number for number, name in enumerate(header, 1) if name.strip() or number - 1 in columns)
    return Layout(dialect, columns, line + 1, named, len(header), header)


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    return next(iter(Counter(len(cells) for _, cells in rows if len(cells) > 1).most_common(1)), (0, 0))


def _most_regular(tables: dict[Dialect, list[Row]], lines: Sequence[str], corpus: Corpus) -> Dialect:
    scores = {dialect: _usual_width(rows)[1] for dialect, rows in tables.items()}
    best, *others = sorted(scores, key=lambda dialect: -scores[dialect])
    if not scores[best]:
        list(best.rows(lines, str(corpus.path)))  # broken quoting is the better explanation
        raise InputError(
            f"{corpus.path}:1: no {' or '.join(map(str, tables))} separates a source from a target. Set `format` "
            "or `delimiter` beside `path`; or, for a file a language, use `source` and `target` in place of `path`."
        )
    if others and scores[others[0]] >= _CLOSE_RIVAL * scores[best]:
        raise InputError(
            f"{corpus.path}:1: the separator could be {best} or {others[0]}. Say which beside `path`, as in "
            "`delimiter: ';'`, or add a header."
        )
    return best


def _by_position(dialect: Dialect, rows: list[Row], corpus: Corpus, sides: Sides) -> Layout:
    width, _ = _usual_width(rows)
    top = _below_title(rows)
    header = None if corpus.header is False else _unnamed_header(rows, width, bool(corpus.header), sides)
    line, cells = rows[top if header is None else header]
    place = f"{corpus.path}:{line}"
    labelled = [] if header is None else labelled_columns(cells)
    may_be_worded = not (labelled or sides.are_columns or corpus.header is False)
    first = top if header is None else header
    for index in range(first, min(len(rows), _HEADER_WITHIN_ROWS)) if may_be_worded else ():
        row_line, row = rows[index]
        if worded := by_worded_header(row, sides, f"{corpus.path}:{row_line}", is_first=index == first):
            return _below_header(dialect, rows, index, worded, corpus, sides)
    if isinstance(sides.source, int) and isinstance(sides.target, int):
        columns = (sides.source - 1, sides.target - 1)
        if max(columns) >= (width if header is None else len(cells)):
            raise InputError(f"{place}: the rows have {width} columns, so there is no {max(columns) + 1}. {CHOOSE}")
    elif len(labelled) == 2 and not (sides.source or sides.target):
        columns = (labelled[0], labelled[1])
        warn(f"{place}: the config names no languages, so {cells[columns[0]]!r} is read as the source.")
    elif sides.are_columns or (corpus.header and any(map(str.strip, cells[2:]))):
        raise InputError(f"{place}: {sides.not_among(cells, 'columns')}")
    elif labelled or (corpus.header is not False and sides.are_swapped(*cells[:2])):
        raise InputError(f"{place}: {sides.not_among(cells, 'columns')} If this row is a pair, set `header: false`.")
    else:
        columns = (0, 1)
        check_first_two(rows[top:] if header is None else rows[header + 1 :], width, corpus)
    if header is not None:
        return _below_header(dialect, rows, header, columns, corpus, sides)
    if top >= _HEADER_WITHIN_ROWS:  # too many for a title, so they are read, as bad rows
        return Layout(dialect, columns, rows[0][0], width, width)
    if top:
        warn(f"{place} is the first row with two fields, so the {top} row(s) above it are skipped as a title.")
    if corpus.header is None and looks_like_header(rows[top:], columns):
        warn(f"{place}: {' | '.join(cells)[:80]!r} is read as a pair. If it is a header, set `header: true`.")
    return Layout(dialect, columns, line, width, width)


def _below_title(rows: list[Row]) -> int:
    """A spreadsheet pads a title with separators; only the blank row below tells it from half a pair."""
    filled = next((index for index, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
    if 0 < filled < _HEADER_WITHIN_ROWS and _is_set_apart(rows, filled):
        return filled
    return next(index for index, (_, cells) in enumerate(rows) if len(cells) > 1)


def _unnamed_header(rows: list[Row], width: int, is_stated: bool, sides: Sides) -> int | None:
    """The index of a header that does not name the sides which the config asks for."""
    full = [index for index, (_, cells) in enumerate(rows) if len(cells) >= width and sum(map(bool, cells)) > 1]
    # Further down, a pair such as "No", "Ne" would pass for two language codes.
    for index in full[:1] + [i for i in full[1:_HEADER_WITHIN_ROWS] if _is_set_apart(rows, i)]:
        labelled = labelled_columns(rows[index][1])
        # Beside the chosen columns, each row may name its own languages.
        is_beside = isinstance(sides.source, int) and not {sides.source, sides.target} & {c + 1 for c in labelled}
        below = [
            cell.strip() for _, cells in rows[index + 1 : index + 2] for c in labelled for cell in cells[c : c + 1]
        ]
        if labelled and not (is_beside and all(map(names_a_language, below))):
            return index
    return next(iter(full), None) if is_stated else None


def _is_set_apart(rows: list[Row], index: int) -> bool:
    return rows[index][0] > rows[index - 1][0] + 1
