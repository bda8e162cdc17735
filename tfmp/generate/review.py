"""Flags the translations that a person should look at first, and counts them."""

import math
import re
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from tfmp.data.codes import without_codes
from tfmp.data.glossary import Glossary
from tfmp.data.language_codes import Languages
from tfmp.generate.numbers import changed_number
from tfmp.generate.sentences import sentence_ends
from tfmp.generate.translation import Problem

KINDS = {
    "code": "a repaired code",
    "unknown": "an unknown token",
    "number": "a changed number",
    "term": "a missed term",
    "loop": "a loop",
    "omission": "a likely omission",
}
_NAMED = 3
_TOKEN = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_STUTTER, _LONG_WORD = re.compile(r"([^\W\d]{1,12}?)\1{3}"), 10
_FULL_STOP = re.compile(r"[.!?]\W{0,2} \W{0,2}[^\W\da-z]|[\u3002\uff01\uff1f].")
# The letters that a character of Chinese, of kana and of Hangul is about worth.
_WIDE = (
    (re.compile("[\u3400-\u9fff]"), 3.5),
    (re.compile("[\u3040-\u30ff]"), 1.5),
    (re.compile("[\uac00-\ud7af]"), 2.5),
)
_USUAL_LINES, _REMEMBERED, _SHORTEST_USUAL = 3, 1000, 30
# How far the logarithm of the lengths' ratio strays: a part for any line, and one that shrinks with its length.
_SPREAD, _SPREAD_OF_SHORT = 0.07, 1.0
_FAR, _FAR_WITH_FEWER_SENTENCES = 3.5, 0.3


class Review:
    """Of one job. What length is usual follows from the lines so far, since it depends on the languages."""

    def __init__(self, glossary: Glossary | None = None) -> None:
        self.lines = self.flagged = self.terms = self.terms_used = 0
        self.glossary = glossary
        self._counts: Counter[str] = Counter()
        self._first: dict[str, list[int]] = defaultdict(list)
        self._ratios: dict[Languages, deque[float]] = defaultdict(lambda: deque([0.0] * _USUAL_LINES, _REMEMBERED))

    def check(self, sources: Sequence[str], translations: Sequence[str], languages: Languages) -> list[list[Problem]]:
        """What the two texts show, whoever translated."""
        pairs = [(without_codes(a), without_codes(b)) for a, b in zip(sources, translations, strict=True)]
        lengths, ratios = [(_length(source), _length(text)) for source, text in pairs], self._ratios[languages]
        for (source, text), (given, written) in zip(pairs, lengths, strict=True):
            if (
                given >= _SHORTEST_USUAL
                and written
                and len(_FULL_STOP.findall(source)) <= len(_FULL_STOP.findall(text))
            ):
                ratios.append(math.log(written / given))
        usual, problems = statistics.median(ratios), []
        for (source, text), (given, written) in zip(pairs, lengths, strict=True):
            details = {
                "number": changed_number(source, text, languages),
                "loop": _loop(source, text),
                "omission": _omission(source, text, given, written / math.exp(usual)),
            }
            found = [Problem(kind, detail) for kind, detail in details.items() if detail]
            problems.append([*found, *self._missed_terms(source, text)])
        return problems

    def _missed_terms(self, source: str, text: str) -> Iterator[Problem]:
        if self.glossary is None:
            return
        for term in {term.text: term for term in self.glossary.find(source)}.values():
            self.terms += 1
            if self.glossary.form_in(text, term):
                self.terms_used += 1
            else:
                yield Problem("term", f"{term.text} is not translated as {' or '.join(term.translations)}")

    def count(self, line: int, problems: Sequence[Problem]) -> None:
        self.lines, self.flagged = self.lines + 1, self.flagged + bool(problems)
        for kind in {problem.kind for problem in problems}:
            self._counts[kind] += 1
            self._first[kind] += [line][: _NAMED - len(self._first[kind])]

    def summary(self, unit: str = "line") -> str:
        kinds = []
        for kind in (kind for kind in KINDS if self._counts[kind]):
            count, first = self._counts[kind], ", ".join(map(str, self._first[kind]))
            kinds.append(f"{count:,} with {KINDS[kind]} (line{'s' * (count > 1)} {first}{', ...' * (count > _NAMED)})")
        return f"{self.flagged:,} of {self.lines:,} {unit}(s) are flagged{': ' * bool(kinds)}{'; '.join(kinds)}"

    def rates(self) -> dict[str, Any]:
        """As shares of the lines, and of the terms that their sources have."""
        lines = max(1, self.lines)
        shares = {"flagged": self.flagged / lines} | {kind: self._counts[kind] / lines for kind in KINDS}
        return {
            "problems": shares,
            "terms": self.terms,
            "term_accuracy": self.terms_used / self.terms if self.terms else None,
        }


def _length(text: str) -> float:
    visible = len("".join(text.split()))
    if max(text, default="") < "\u3040":
        return visible
    return visible + sum(len(each.findall(text)) * (worth - 1) for each, worth in _WIDE)


def _omission(source: str, text: str, given: float, written: float) -> str | None:
    """`written` is in the source's measure. A sentence that has gone makes a smaller shortfall suspect."""
    if not given or written >= given:
        return None
    shortfall = (
        math.log(given / written) / math.hypot(_SPREAD, _SPREAD_OF_SHORT / math.sqrt(given)) if written else _FAR
    )
    if shortfall < _FAR_WITH_FEWER_SENTENCES:
        return None
    detail = f"the translation has {written / given:.0%} of the usual length"
    if (sentences := len(sentence_ends(text)) + 1) < (in_source := len(sentence_ends(source)) + 1):
        return f"{detail}, and {sentences} sentence(s) for the source's {in_source}"
    return detail if shortfall >= _FAR else None


def _loop(source: str, text: str) -> str | None:
    words = _TOKEN.findall(text.lower())
    for word in (word for word in words if len(word) >= _LONG_WORD and 3 * len(set(word)) <= len(word)):
        if (stutter := _STUTTER.search(word)) and not _STUTTER.search(source):
            return f"{stutter[1]!r} is repeated"
    phrases = _phrases(words)
    repeats = len(phrases) - len(set(phrases))
    if repeats < max(2, len(phrases) / 5):
        return None
    theirs = _phrases(_TOKEN.findall(source.lower()))
    if repeats < 2 + 2 * (len(theirs) - len(set(theirs))):
        return None
    return f"{' '.join(Counter(phrases).most_common(1)[0][0])!r} is repeated"


def _phrases(words: list[str]) -> list[tuple[str, ...]]:
    return list(zip(words, words[1:], words[2:], strict=False))
