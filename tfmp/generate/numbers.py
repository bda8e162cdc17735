"""Whether a translation has its source's numbers, however each language writes them."""

import functools
import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from babel import Locale, UnknownLocaleError

from tfmp.data.language_codes import Languages
from tfmp.data.readers.languages import language_tag

_NUMBER = re.compile(r"\d+(?:[.,'\u2019\u066b\u066c]\d+|[ \xa0\u2009\u202f]\d{3}(?!\d))*")
_GROUPED = re.compile(r"\d+|[1-9]\d{0,2}(\D)(?:\d{2,3}\1)*\d{3}")  # India has groups of two
_MYRIADS = re.compile(r"[\u4e07\u842c\u5104\u4ebf\u5146\ub9cc\uc5b5]|lakh|crore")
_SCALED = re.compile(r"\d ?(?:[kK]\b|thousand|[mbM]illi[oa][nr]|bn\b|Mio|Mrd|Tausend)|[$\xa3\u20ac][\d.,]+m\b")
_TWELVE_HOURS = re.compile(r"\d ?[ap]\.? ?m\b", re.IGNORECASE)
_SPELT_OUT = {*range(21), *range(30, 101, 10), 1000}  # which either side may have as a word


class _Number(NamedTuple):
    text: str
    values: frozenset[Decimal]  # two for 1,500 in a language that is not known
    parts: tuple[int, ...]


def changed_number(source: str, translation: str, languages: Languages) -> str | None:
    """What differs, if anything does."""
    given, written = _numbers(source, languages[0]), _numbers(translation, languages[1])
    if not (given or written):
        return None
    both = f"{source} {translation}"
    lost, new = _unmatched(
        given, written, bool(_TWELVE_HOURS.search(both)), bool(_MYRIADS.search(both) or _SCALED.search(both))
    )
    if lost and new:
        return f"the source has {lost[0].text}, and the translation {new[0].text}"
    for numbers, others, what in ((lost, written, "is missing"), (new, given, "is not in the source")):
        for number in numbers:
            if not number.values & _SPELT_OUT and not any(number.values & other.values for other in others):
                return f"{number.text} {what}"
    return None


def _unmatched(
    given: list[_Number], written: list[_Number], has_hours: bool, has_scales: bool
) -> tuple[list[_Number], list[_Number]]:
    lost, new = list(given), list(written)

    def is_same(first: _Number, second: _Number) -> bool:
        return bool(first.values & second.values)

    def is_rewritten(first: _Number, second: _Number) -> bool:
        """5 p.m. as 17, and 1.5 million as 150 myriads."""
        pairs = [(a, b) for a in first.values for b in second.values]
        is_hour = has_hours and any(abs(a - b) == 12 and max(a, b) < 25 for a, b in pairs)
        return is_hour or (
            has_scales and any(_digits(a) == _digits(b) and max(a, b) >= 100 * min(a, b) for a, b in pairs)
        )

    def cancel(lost: list[_Number], new: list[_Number]) -> tuple[list[_Number], list[_Number]]:
        lost, new = list(lost), list(new)
        for matches in (is_same, is_rewritten):
            for number in list(lost):
                if other := next((other for other in new if matches(number, other)), None):
                    lost.remove(number)
                    new.remove(other)
        return [each for each in lost if any(each.parts)], [each for each in new if any(each.parts)]

    lost, new = cancel(lost, new)
    # 17.30 is a time, and 5 100 are two numbers, where the other side has them apart.
    ways = [(lost, new), cancel(_apart(lost), new), cancel(lost, _apart(new))] if lost and new else [(lost, new)]
    return min(ways, key=lambda way: len(way[0]) + len(way[1]))


def _digits(value: Decimal) -> tuple[int, ...]:
    return value.normalize().as_tuple().digits


def _apart(numbers: list[_Number]) -> list[_Number]:
    return [_Number(number.text, frozenset([Decimal(part)]), (part,)) for number in numbers for part in number.parts]


def _numbers(text: str, language: str | None) -> list[_Number]:
    numbers = []
    for found in _NUMBER.findall(text):
        plain = "".join(str(unicodedata.decimal(each, each)) for each in found[:100]).replace("\u066b", ".")
        by_mark = {mark: value for mark in ".," if (value := _value(plain, mark)) is not None}
        own = by_mark.get(_decimal_mark(language) or "")
        values = frozenset(by_mark.values() if own is None else [own])
        number = _Number(found, values, tuple(map(int, re.findall(r"\d+", plain))))
        numbers += [number] if values else _apart([number])  # a date or a version
    return numbers


def _value(number: str, decimal_mark: str) -> Decimal | None:
    whole, _, fraction = number.partition(decimal_mark)
    if not _GROUPED.fullmatch(whole) or (fraction and not fraction.isdecimal()):
        return None
    return Decimal(f"{re.sub('[^0-9]', '', whole)}.{fraction}")


@functools.cache
def _decimal_mark(language: str | None) -> str | None:
    """By CLDR."""
    tag = language_tag(language or "")
    for length in range(len(tag), 0, -1):
        try:
            return str(Locale.parse("_".join(tag[:length])).number_symbols["latn"]["decimal"])
        except (UnknownLocaleError, ValueError, KeyError):
            continue
    return None
