"""A translation with its scores, and how those of a line's parts make the line's."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from tfmp.errors import InputError
from tfmp.generate.parts import join_parts


@dataclass(frozen=True)
class Problem:
    kind: str  # code, unknown, number, term, loop or omission
    detail: str


@dataclass(frozen=True)
class Translation:
    text: str
    log_probability: float  # in nats, end token included
    score: float  # what hypotheses are ranked by: the log-probability after the length penalty
    problems: tuple[Problem, ...] = ()  # why it is flagged; only a line's first hypothesis gets every check


def joined(parts: Sequence[Translation], gaps: Sequence[str]) -> Translation:
    return Translation(
        join_parts([part.text for part in parts], gaps),
        sum(part.log_probability for part in parts),
        sum(part.score for part in parts) / len(parts),
        tuple(problem for part in parts for problem in part.problems),
    )


def best_joined(parts: Sequence[Sequence[Translation]], gaps: Sequence[str]) -> list[Translation]:
    """The best ways to take one hypothesis of each part, as many as a part has, best first."""
    count = max(map(len, parts))
    ways: list[tuple[float, tuple[Translation, ...]]] = [(0.0, ())]
    for hypotheses in parts:
        longer = ((total + each.score, way, each) for total, way in ways for each in hypotheses)
        ways = [(total, (*way, each)) for total, way, each in heapq.nlargest(count, longer, key=lambda x: x[0])]
    return [joined(way, gaps) for _, way in ways]


def as_one_line(text: str) -> str:
    """Without anything that some reader takes for a line break, or for binary data."""
    return " ".join(text.splitlines()).replace("\0", "\ufffd")


def not_finite(place: str, precision: str) -> InputError:
    remedy = (
        "Its values outgrow fp16, so use --precision bf16 or fp32."
        if precision == "fp16"
        else "Use another checkpoint."
    )
    return InputError(f"The model's output for {place} is not finite in {precision}. {remedy}")
