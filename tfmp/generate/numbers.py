"""Whether a translation has its source's numbers, however each language writes them."""

import functools
import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from babel import Locale, UnknownLocaleError

from tfmp.data.language_codes import Languages
from tfmp.data.readers.languages import language_tag

# Each scale's words, in the languages that most often write one after digits. A billion is either.
_SCALES = {
    (3,): r"[kK]\b|thousand|Tausend|mil\b|mille\b",
    (4,): "\u4e07|\u842c|\ub9cc",
    (5,): "lakh",
    (6,): r"[mM]ill?i[oó]n|millon|millón|milh|Mio\b|mn\b|\u767e\u4e07",
    (7,): "crore",
    (8,): "\u5104|\u4ebf|\uc5b5",
    (9,): r"[mM]ill?iard|mil millones|Mrd\b|bn\b",
    (9, 12): "[bB]illion",
    (12,): "trillion|\u5146",
}
_NUMBER = re.compile(
    r"(?P<currency>[$\xa3\u20ac] ?)?(?P<sign>(?<![^\s(])[-\u2212])?"
    r"(?P<digits>(?:(?<![^\s($-])\.)?\d+(?:[.,'\u2019\u066b\u066c]\d+|[ \xa0\u2009\u202f]\d{3}(?!\d))*)"
    rf"[ \xa0-]?(?P<scale>mil millones|{'|'.join(_SCALES.values())}|(?(currency)m\b|(?!)))?"
    r"(?P<unit>[%$\xa3\u20ac\xb0])?"
)
_DIGIT = re.compile(r"\d")
_GROUPED = re.compile(r"\d*|[1-9]\d{0,2}(\D)(?:\d{2,3}\1)*\d{3}")  # India has groups of two
_TWELVE_HOURS = re.compile(r"\d ?[ap]\.? ?m\b", re.IGNORECASE)
_NEAREST = 50  # of the numbers that are still unmatched, in a line that is a whole table
_SPELT_OUT = {*range(21), *range(30, 101, 10), 1000}  # which either side may have as a word, unless it is an amount


class _Number(NamedTuple):
    text: str
    values: frozenset[Decimal]  # two for 1,500 in a language that is not known
    parts: tuple[str, ...]
    powers: tuple[int, ...] = ()  # of ten, by the word that follows
    is_amount: bool = False

    def scaled(self) -> set[Decimal]:
        return {value.scaleb(power) for value in self.values for power in self.powers or (0,)}


def changed_number(source: str, translation: str, languages: Languages) -> str | None:
    """What differs, if anything does."""
    if not (_DIGIT.search(source) or _DIGIT.search(translation)):
        return None
    given, written = _numbers(source, languages[0]), _numbers(translation, languages[1])
    has_hours = bool(_TWELVE_HOURS.search(source) or _TWELVE_HOURS.search(translation))
    lost, new = _unmatched(given, written, has_hours)
    if lost and new:  # 17.30 is a time, and 5 100 are two numbers, where the other side has them apart
        ways = [(lost, new), _unmatched(_apart(lost), new, has_hours), _unmatched(lost, _apart(new), has_hours)]
        lost, new = min(ways, key=lambda way: len(way[0]) + len(way[1]))
    if lost and new:
        return f"the source has {lost[0].text}, and the translation {new[0].text}"
    for numbers, others, what in ((lost, written, "is missing"), (new, given, "is not in the source")):
        for number in numbers:
            may_be_a_word = number.values & _SPELT_OUT and not (number.is_amount and numbers is lost)
            if not may_be_a_word and not any(number.values & other.values for other in others):
                return f"{number.text} {what}"
    return None


def _unmatched(given: list[_Number], written: list[_Number], has_hours: bool) -> tuple[list[_Number], list[_Number]]:
    def is_same(first: _Number, second: _Number) -> bool:
        """One side's word for the scale may be unknown."""
        return bool(
            first.scaled() & second.scaled() or (first.values & second.values and not (first.powers and second.powers))
        )

    def is_same_hour(first: _Number, second: _Number) -> bool:
        return has_hours and any(abs(a - b) == 12 and max(a, b) < 25 for a in first.values for b in second.values)

    lost, new = list(given), list(written)
    for matches in (is_same, is_same_hour):
        for number in list(lost):
            if other := next((other for other in new[:_NEAREST] if matches(number, other)), None):
                lost.remove(number)
                new.remove(other)
    return [each for each in lost if each.parts != ("00",)], [each for each in new if each.parts != ("00",)]


def _apart(numbers: list[_Number]) -> list[_Number]:
    several = [number for number in numbers if len(number.parts) > 1 and not number.powers]
    parts = [_Number(number.text, frozenset([Decimal(part)]), (part,)) for number in several for part in number.parts]
    return [number for number in numbers if number not in several] + parts


def _numbers(text: str, language: str | None) -> list[_Number]:
    numbers = []
    for found in _NUMBER.finditer(text):
        plain = "".join(str(unicodedata.decimal(each, each)) for each in found["digits"]).replace("\u066b", ".")
        by_mark = {mark: value for mark in ".," if (value := _value(plain, mark)) is not None}
        own = by_mark.get(_decimal_mark(language) or "")
        values = frozenset(-value if found["sign"] else value for value in (by_mark.values() if own is None else [own]))
        scale = found["scale"] or ""
        powers = next((each for each, words in _SCALES.items() if re.fullmatch(words, scale)), (6,)) if scale else ()
        shown = text[found.start("sign" if found["sign"] else "digits") : found.end("scale" if scale else "digits")]
        number = _Number(
            shown, values, tuple(re.findall(r"\d+", plain)), powers, bool(found["currency"] or found["unit"])
        )
        numbers += [number] if values else _apart([number])  # a date or a version
    return numbers


def _value(number: str, decimal_mark: str) -> Decimal | None:
    whole, _, fraction = number.partition(decimal_mark)
    if not _GROUPED.fullmatch(whole) or (fraction and not fraction.isdecimal()):
        return None
    return Decimal(f"0{re.sub('[^0-9]', '', whole)}.{fraction}")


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
