"""What a table's columns hold, where no header names them plainly."""

import re

from tfmp.config import Corpus
from tfmp.data.readers.dialects import Row
from tfmp.data.readers.languages import language_tag, languages_named_in
from tfmp.data.readers.sides import Sides
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

_NUMBER_OR_ID = re.compile(r"[\W\d]*|(?=.*\d)[!-~]+")
_ID = re.compile(r"[!-~]{0,40}\d")
_ADDRESS = re.compile(r"(https?://|ftp://|www\.)\S+", re.IGNORECASE)
_LABEL = re.compile(r"[\w-]*( [\w-]+)?")
CHOOSE = "Set `source_column` and `target_column` beside `path`, to header names or positions from 1."


def by_worded_header(cells: list[str], sides: Sides, place: str, is_first: bool) -> tuple[int, int] | None:
    """One such as "German words/sentences". Other wording may be a pair, so it is not guessed at where that matters."""
    labels = {index: languages_named_in(cell) for index, cell in enumerate(cells)}
    named = {index: min(codes) for index, (codes, _) in labels.items() if len(codes) == 1}
    if len(set(named.values())) < 2:
        return None
    wanted = [(language_tag(language or "") or ("",))[0] for language in sides.languages]
    found = [[index for index, code in named.items() if code == each] for each in wanted]
    is_heading = all(labels[index][1] for index in named)
    if not (is_first or (is_heading and all(found))):
        return None
    if is_heading and [len(each) for each in found] == [1, 1]:
        return found[0][0], found[1][0]
    if is_heading and not any(wanted) and len(named) == 2:
        warn(f"{place}: the config names no languages, so {cells[min(named)]!r} is read as the source.")
        return min(named), max(named)
    if is_heading or (all(found) and found != [[0], [1]]):
        raise InputError(f"{place}: {sides.not_among(cells, 'columns')} If this row is a pair, set `header: false`.")
    if all(found):
        warn(f"{place}: {' | '.join(cells)[:80]!r} is read as a pair. If it is a header, set `header: true`.")
    return None


def check_first_two(rows: list[Row], width: int, corpus: Corpus) -> None:
    whole = [cells for _, cells in rows if len(cells) == width]
    has_more = any(cell.strip() for cells in whole for cell in cells[2:])
    for column in (0, 1):
        cells, others = ([row[each].strip()[:200] for row in whole] for each in (column, 1 - column))
        are_ids = len(cells) > 2 and _share(_ID, cells[1:]) > 0.9 and _share(_ID, others) < 0.5
        are_addresses = _share(_ADDRESS, cells) > 0.5
        if are_addresses or are_ids or (has_more and _share(_NUMBER_OR_ID, cells) > 0.5):
            kind = "web addresses" if are_addresses else "numbers or ids" if any(cells) else "nothing"
            raise InputError(
                f"{corpus.path}:{rows[0][0]}: column {column + 1} of {width} holds {kind}, such as "
                f"{cells[-1][:40]!r}, and not sentences. {CHOOSE}"
            )
    if has_more:
        warn(f"{corpus.path} has {width} columns, and 1 and 2 are read as source and target. {CHOOSE}")


def _share(pattern: re.Pattern[str], texts: list[str]) -> float:
    return sum(bool(pattern.fullmatch(text)) for text in texts) / max(1, len(texts))


def looks_like_header(rows: list[Row], columns: tuple[int, int]) -> bool:
    labels = [all(_LABEL.fullmatch(cell.strip()) for c in columns for cell in cells[c : c + 1]) for _, cells in rows]
    return labels[0] and sum(labels[1:]) < len(labels[1:]) / 2
