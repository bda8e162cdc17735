"""Cuts a line into the parts that are translated one by one, and joins their translations with the line's spacing."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from tfmp.generate.sentences import SPACE, UNSPACED, sentence_ends

_SPACE, _UNSPACED = regex.compile(SPACE), regex.compile(UNSPACED)
_WITHOUT_OUTER_SPACES = regex.compile(f"(?s)(?!{SPACE}).(?:.*(?!{SPACE}).)?")


class Parts(NamedTuple):
    texts: list[str]
    gaps: list[str]  # the spaces before each text, and those after the last


def split_line(line: str, count_tokens: Callable[[str], int] = len, most_tokens: int | None = None) -> Parts:
    """Its sentences. One that is too long is cut between words, or else between characters."""

    def spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
        if not (found := _WITHOUT_OUTER_SPACES.search(line, start, stop)):
            return
        start, stop = found.span()
        count = -(-count_tokens(found[0]) // most_tokens) if most_tokens else 1
        if count <= 1 or stop - start == 1:
            yield start, stop
            return
        places = [space.start() for space in _SPACE.finditer(line, start, stop)] or range(start + 1, stop)
        wanted = start + (stop - start) * (count // 2) // count
        cut = places[min(bisect.bisect_left(places, wanted), len(places) - 1)]
        yield from spans(start, cut)
        yield from spans(cut, stop)

    sentences = itertools.pairwise([0, *sentence_ends(line), len(line)])
    bounds = [0, *(place for sentence in sentences for span in spans(*sentence) for place in span), len(line)]
    stretches = [line[start:stop] for start, stop in itertools.pairwise(bounds)]
    return Parts(stretches[1::2], stretches[::2])


def join_parts(texts: Sequence[str], gaps: Sequence[str]) -> str:
    """A gap of one space, or of none, follows the translation's script: Chinese and Japanese have none."""
    joined = [gaps[0], texts[0]]
    for (before, text), gap in zip(itertools.pairwise(texts), gaps[1:], strict=False):
        if gap in ("", " "):
            gap = "" if _UNSPACED.match(before[-1:]) and _UNSPACED.match(text) else " "
        joined += [gap, text]
    return "".join(joined) + gaps[-1]
