"""Cuts a line into the parts that are translated one by one, and joins their translations with the line's spacing."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from tfmp.data.codes import Code
from tfmp.generate.sentences import SPACE, UNSPACED, sentence_ends

_SPACE, _UNSPACED = regex.compile(SPACE), regex.compile(UNSPACED)
_WITHOUT_OUTER_SPACES = regex.compile(f"(?s)(?!{SPACE}).(?:.*(?!{SPACE}).)?")
_GLUE = "\0"  # a gap of nothing that stays so, as between </p> and <p>


class Parts(NamedTuple):
    texts: list[str]
    gaps: list[str]  # the spaces before each text, and those after the last


def split_line(
    line: str, count_tokens: Callable[[str], int] = len, most_tokens: int | None = None, codes: Sequence[Code] = ()
) -> Parts:
    """Its sentences. One that is too long is cut between words, or else between characters, and never in a code."""
    in_codes = {place for code in codes for place in range(code.start + 1, code.stop)}

    def spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
        if not (found := _WITHOUT_OUTER_SPACES.search(line, start, stop)):
            return
        start, stop = found.span()
        count = -(-count_tokens(found[0]) // most_tokens) if most_tokens else 1
        places: Sequence[int] = []
        if count > 1:
            places = [space.start() for space in _SPACE.finditer(line, start, stop) if space.start() not in in_codes]
            places = places or [place for place in range(start + 1, stop) if place not in in_codes]
        if not places:
            yield start, stop
            return
        wanted = start + (stop - start) * (count // 2) // count
        cut = places[min(bisect.bisect_left(places, wanted), len(places) - 1)]
        yield from spans(start, cut)
        yield from spans(cut, stop)

    sentences = itertools.pairwise([0, *(_ends_among(line, codes) if codes else sentence_ends(line)), len(line)])
    bounds = [0, *(place for sentence in sentences for span in spans(*sentence) for place in span), len(line)]
    stretches = [line[start:stop] for start, stop in itertools.pairwise(bounds)]
    gaps, edges = stretches[::2], {place for code in codes for place in (code.start, code.stop)}
    for index, place in enumerate(bounds[2:-2:2], 1):
        if not gaps[index] and place in edges and not _UNSPACED.search(line, max(0, place - 16), place + 16):
            gaps[index] = _GLUE
    return Parts(stretches[1::2], gaps)


def _ends_among(line: str, codes: Sequence[Code]) -> list[int]:
    """Found in a copy that has no tags, and a plain word for each other code. A closing tag stays with its sentence."""
    plain, ends, done = "", list[int](), 0  # `ends` has the place in the line that follows each character
    for code in codes:
        plain += line[done : code.start]
        word = "Xx" if code.kind == "word" else " " * plain.endswith((".", "!", "?"))
        ends += [*range(done + 1, code.start + 1), *[code.stop] * len(word)]
        plain, done = plain + word, code.stop
    plain, closing = plain + line[done:], {code.start: code.stop for code in codes if code.kind == "closing"}
    ends += range(done + 1, len(line) + 1)
    cuts = []
    for cut in (ends[place - 1] for place in sentence_ends(plain)):
        while cut in closing:
            cut = closing[cut]
        cuts.append(cut)
    return cuts


def join_parts(texts: Sequence[str], gaps: Sequence[str]) -> str:
    """A gap of one space, or of none, follows the translation's script: Chinese and Japanese have none."""
    joined = [gaps[0], texts[0]]
    for (before, text), gap in zip(itertools.pairwise(texts), gaps[1:], strict=False):
        if gap in ("", " "):
            gap = "" if _UNSPACED.match(before[-1:]) and _UNSPACED.match(text) else " "
        joined += [gap.replace(_GLUE, ""), text]
    return "".join(joined) + gaps[-1]
