"""Which of a file's columns, keys or languages is the source, and which the target."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tfmp.config import Corpus, DataConfig
from tfmp.data.readers.languages import known_language, language_tag
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

_ROLES = (("source", "src"), ("target", "tgt", "trg"))
_ENDINGS = ("", "text", "sentence", "segment")
_LANGUAGE_PAIR_NAMES = ("lp", "langpair", "lang_pair", "language_pair")
_LANGUAGE_ENDINGS = ("lang", "language", "langcode", "languagecode", "locale")


class BadRecordError(Exception):
    """One row, record or unit cannot give a pair. The reader adds the file and the line."""


@dataclass(frozen=True)
class Sides:
    """What the config asks for: a name, a position from 1, or nothing."""

    source: str | int | None
    target: str | int | None
    are_columns: bool  # stated for this corpus, and not just the run's languages
    languages: tuple[str | None, str | None] = (None, None)
    # Of this corpus's tables so far, by whether they had a header: the last one's name, and its columns.
    tables: dict[bool, tuple[str, tuple[int, int]]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, corpus: Corpus, data: DataConfig) -> "Sides":
        languages = corpus.languages(data)
        if corpus.source_column is not None:
            return cls(corpus.source_column, corpus.target_column, True, languages)
        return cls(*languages, False, languages)

    def asks_for(self, name: str) -> bool:
        return any(name and isinstance(side, str) and _matches(side, [name]) for side in (self.source, self.target))

    def by_direction(self, source_language: str, target_language: str) -> tuple[int, int] | None:
        """Of a source and a target that state their own languages, or leave them blank. None for other languages."""
        stated = (source_language, target_language)
        wanted = (self.source, self.target) if self.are_columns else self.languages
        with suppress(BadRecordError):
            if found := self.by_name(stated):  # which tells `en-US` from `en-GB`
                return found
        for order in ((0, 1), (1, 0)):
            if all(
                not (side and stated[i].strip()) or _matches(str(side), [stated[i]])
                for side, i in zip(wanted, order, strict=True)
            ):
                return order
        return None

    def language_fields(self, names: Sequence[str]) -> tuple[int, int] | None:
        """Such as `source_lang` and `target_lang`, by which each record states the languages of its two sides."""
        if self.are_columns:
            return None
        plain = [_plain(name) for name in names]
        if {"sl", "tl"} <= set(plain):
            return plain.index("sl"), plain.index("tl")
        both = next(((index, index) for index, name in enumerate(plain) if name in _LANGUAGE_PAIR_NAMES), None)
        return _one_each(names, *_role_matches(names, _LANGUAGE_ENDINGS)) or both

    def in_order(self, pair: tuple[str, str], stated: Sequence[object]) -> tuple[str, str]:
        source, target = (str(language or "").strip() for language in stated)
        if source == target and (pair_of_codes := re.fullmatch(r"(\w{2,3})(?:-|2|->)(\w{2,3})", source)):
            source, target = pair_of_codes.groups()
        source, target = (name if names_a_language(name) else "" for name in (source, target))
        if (order := _cached_direction(self, source, target)) is None:
            raise BadRecordError(
                f"this record is from {source!r:.20} to {target!r:.20}, and the config asks for "
                f"{self.languages[0]!r} and {self.languages[1]!r}."
            )
        return pair[order[0]], pair[order[1]]

    def by_name(self, names: Sequence[str]) -> tuple[int, int] | None:
        if not (isinstance(self.source, str) and isinstance(self.target, str)):
            return None
        return _one_each(names, _matches(self.source, names), _matches(self.target, names))

    def by_role(self, names: Sequence[str]) -> tuple[int, int] | None:
        """Names such as `source` and `tgt_text`, which stand in where the config names no columns."""
        if self.are_columns:
            return None
        return _one_each(names, *_role_matches(names))

    def are_swapped(self, first: str, second: str, *, or_both: bool = False) -> bool:
        """Whether two names have just one side, and that in the other's place; or, if asked, both."""
        source, target = (
            _matches(s, [first, second]) if isinstance(s, str) else [] for s in (self.source, self.target)
        )
        return (source, target) in (([1], []), ([], [0])) or (or_both and (source, target) == ([1], [0]))

    def require_same_order(self, name: str, columns: tuple[int, int], has_header: bool) -> None:
        """A file that was split in parts keeps its header in the first alone."""
        self.tables[has_header] = name, columns
        if len(self.tables) == 2 and not self.are_columns:
            (headed, its_columns), (bare, _) = self.tables[True], self.tables[False]
            problem = f"{headed} has a header and {bare} has none"
            if its_columns != (0, 1):
                raise InputError(
                    f"{problem}, so its sides may lie the same way. Give each the header, or set "
                    "`source_column` and `target_column` to positions."
                )
            if not has_header:
                warn(f"{problem}. It is read as pairs all the same; `members` or `sheet` can leave it out.")

    def not_among(self, names: Sequence[str], kind: str) -> str:
        found = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
        if self.source is None or self.target is None:
            problem = "the config does not say which two to read"
        else:
            problem = f"the config asks for {self.source!r} and {self.target!r}"
        keys = "`source_column` and `target_column` beside `path`"
        if not self.are_columns:
            keys = f"`data.source_language` and `data.target_language`, or {keys}"
        return f"the {kind} are {found}, and {problem}. Choose two with {keys}."


_cached_direction = functools.lru_cache(maxsize=256)(Sides.by_direction)


@functools.lru_cache(maxsize=256)
def names_a_language(name: str) -> bool:
    """`auto` and `und` do not."""
    return bool(known_language(name) or re.fullmatch(r"(?!und)[a-z]{2,3}([-_]\w+)*", name, re.IGNORECASE))


def labelled_columns(names: Sequence[str]) -> list[int]:
    """The columns of a row that names two different languages, or a source and a target; else none."""
    sources, targets = _role_matches(names)
    if sources and targets:
        return sources + targets
    tags = {index: tag for index, name in enumerate(names) if (tag := known_language(name))}
    if len(tags) > 2:  # beside two languages, `id` is not Indonesian
        tags = {index: tag for index, tag in tags.items() if _plain(names[index]) not in ("id", "no")}
    return list(tags) if len(set(tags.values())) > 1 else []


def _plain(name: str) -> str:
    return " ".join(name.casefold().split())


def _role_matches(names: Sequence[str], endings: Sequence[str] = _ENDINGS) -> tuple[list[int], list[int]]:
    joined = [name.casefold().translate({ord(gap): None for gap in " _-"}) for name in names]
    wanted = [{role + ending for role in roles for ending in endings} for roles in _ROLES]
    sources, targets = ([index for index, name in enumerate(joined) if name in each] for each in wanted)
    return sources, targets


def _matches(wanted: str, names: Sequence[str]) -> list[int]:
    """The closest kind of match that there is: `pt` takes `pt-BR` only where no name is plain `pt`."""
    tag, tags = language_tag(wanted), [language_tag(name) for name in names]
    for hits in (
        [name.strip() == wanted for name in names],
        [_plain(name) == _plain(wanted) for name in names],
        [bool(tag) and other == tag for other in tags],
        [bool(tag and other) and all(a == b for a, b in zip(tag, other, strict=False)) for other in tags],
    ):
        if any(hits):
            return [index for index, hit in enumerate(hits) if hit]
    return []


def _one_each(names: Sequence[str], sources: list[int], targets: list[int]) -> tuple[int, int] | None:
    if not sources or not targets or sources == targets:
        return None
    for rivals in (sources, targets):
        if len(rivals) > 1:
            raise BadRecordError(
                f"{names[rivals[0]]!r} and {names[rivals[1]]!r} could both be the same side. "
                "Remove one, or choose with `source_column` and `target_column`."
            )
    return sources[0], targets[0]
