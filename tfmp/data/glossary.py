"""A client's terms: where a source has one, how that is shown to a model, and whether a translation follows it."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import langcodes
import regex
import snowballstemmer

from tfmp.config import Corpus, DataConfig, load_config
from tfmp.data.codes import without_codes
from tfmp.data.identity import ensure_present
from tfmp.data.language_codes import Languages
from tfmp.data.readers import read_bare_pairs
from tfmp.data.readers.languages import language_tag
from tfmp.data.readers.records import DROPPED
from tfmp.errors import InputError
from tfmp.logs import log

MARK = "|"
UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_ALONE = rf"{UNSPACED_LETTER}|\p{{Hangul}}"  # Korean joins a particle to its noun
_WORD = regex.compile(rf"{_ALONE}|(?:(?!{_ALONE})[\p{{L}}\p{{M}}\p{{N}}])+|\S")
_HEADINGS = regex.compile(r"(source|target|src|tgt)?[ _]?(terms?|translations?)", regex.IGNORECASE)
_LONGEST_ENDING, _SHORTEST_PART = 3, 4  # the second is of a compound's other part


class Term(NamedTuple):
    """One that a source has."""

    start: int
    stop: int
    text: str  # as it is in the glossary
    translations: tuple[str, ...]  # any will do, and the first is asked for


class Glossary:
    def __init__(self, rows: Iterable[tuple[str, str]], languages: Languages) -> None:
        self._source_stem, self._target_stem = map(_stemmer, languages)
        has_stemmer = _algorithm(languages[1]) is not None
        self._ending = regex.compile(r"e?[ns]?" if has_stemmer else rf"\w{{0,{_LONGEST_ENDING}}}")
        self._translations: dict[str, tuple[str, ...]] = {}
        for term, translation in rows:
            self._translations[term] = tuple(dict.fromkeys([*self._translations.get(term, ()), translation]))
        self._by_stem: dict[str, list[tuple[str, list[str]]]] = defaultdict(list)
        for term in self._translations:
            words = _WORD.findall(term)
            self._by_stem[self._source_stem(words[0])].append((term, words))

    def __len__(self) -> int:
        return len(self._translations)

    def find(self, source: str) -> list[Term]:
        """From the left, the longest first, and then the one that is spelt most like the text."""
        found, place = [], 0
        words = list(_WORD.finditer(without_codes(source)))
        while place < len(words):
            matches = []
            for term, own in self._by_stem.get(self._source_stem(words[place][0]), ()):
                seen = [word[0] for word in words[place : place + len(own)]]
                if len(seen) == len(own) and all(map(self._is_form_of, seen, own)):
                    matches.append((len(own), seen == own, list(map(_folded, seen)) == list(map(_folded, own)), term))
            length, *_, term = max(matches, default=(1, False, False, ""))
            if term:
                found.append(
                    Term(words[place].start(), words[place + length - 1].end(), term, self._translations[term])
                )
            place += length
        return found

    def _is_form_of(self, word: str, own: str) -> bool:
        if own[1:] != own[1:].lower():  # "IT" is not "it"
            return word in (own, f"{own}s")
        is_near = _bare(word).startswith(_bare(own)[:-1]) and -1 <= len(word) - len(own) <= _LONGEST_ENDING
        return is_near and self._source_stem(word) == self._source_stem(own)

    def form_in(self, translation: str, term: Term) -> str | None:
        """The words that render it there, which may be inflected or part of a compound."""
        words = list(_WORD.finditer(without_codes(translation)))
        for own in map(_WORD.findall, term.translations):
            for place in range(len(words) - len(own) + 1):
                if all(
                    self._renders(word[0], each)
                    for word, each in zip(words[place : place + len(own)], own, strict=True)
                ):
                    return translation[words[place].start() : words[place + len(own) - 1].end()]
        return None

    def _renders(self, word: str, own: str) -> bool:
        """Alone or last in a compound it may have an ending, and first in one it is whole."""
        stem, own_stem = _bare(self._target_stem(word)), _bare(self._target_stem(own))
        word, own = _bare(word), _bare(own)
        ending = word.rpartition(own)[2] if own in word else None
        if word == own or stem == own_stem:
            return True
        if word.startswith(own):
            return len(own) >= _SHORTEST_PART < len(word) - len(own) or bool(self._ending.fullmatch(word[len(own) :]))
        is_last = (ending is not None and bool(self._ending.fullmatch(ending))) or (
            len(own_stem) > 3 and stem.endswith(own_stem)
        )
        return is_last and len(own) > 1 and len(word) - len(own) - len(ending or "") >= _SHORTEST_PART


def marked(source: str, terms: Sequence[Term]) -> str:
    """Each term stays, to show its form, and is followed by its translation (Dinu et al., 2019)."""
    for term in reversed(terms):
        both = f"{MARK} {source[term.start : term.stop]} {MARK} {term.translations[0]} {MARK}"
        source = source[: term.start] + both + source[term.stop :]
    return source


def read_glossary(path: Path, languages: Languages, reverse: bool = False) -> Glossary:
    """`languages` pick its columns, as they do a corpus's."""
    keys: dict[str, object] = {
        "eval": {"path": str(path)},
        "source_language": languages[0],
        "target_language": languages[1],
    }
    keys["mask_codes"] = False
    try:
        data: DataConfig = load_config([{"data": keys}]).data
        assert isinstance(data.eval, Corpus)
        if not path.exists():
            raise InputError(f"There is no file {path}. Check the path.")
        ensure_present(data.eval, data)
        rows = [(term.strip(), text.strip()) for term, text in read_bare_pairs(data.eval, data)]
    except InputError as error:
        problem = str(error).replace("the config dict: ", "")
        remedy = " A glossary takes no such keys: save it as UTF-8, with two columns or a header of languages."
        raise InputError(problem + remedy * ("`" in problem)) from error
    if rows and all(map(_HEADINGS.fullmatch, rows[0])):
        del rows[0]
    if halves := [term or text for term, text in rows if (term, text) != DROPPED and not (term and text)]:
        log.warning(
            f"{len(halves):,} row(s) of {path} lack a term or its translation, and are left out: {halves[0]!r}."
        )
    if not (rows := [row for row in rows if all(row)]):
        raise InputError(f"{path} has no terms. Give a table with a term and its translation in each row.")
    if reverse:
        return Glossary(((text, term) for term, text in rows), (languages[1], languages[0]))
    return Glossary(rows, languages)


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold().replace("\u2019", "'")


@functools.lru_cache(2**16)
def _bare(word: str) -> str:
    """Without accents, which inflection often changes."""
    return regex.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFD", _folded(word)))


def _algorithm(language: str | None) -> str | None:
    code = next(iter(language_tag(language or "")), "")
    name = langcodes.get(code).language_name().split()[0].lower() if code and langcodes.tag_is_valid(code) else ""
    return name if name in snowballstemmer.algorithms() else None


def _stemmer(language: str | None) -> Callable[[str], str]:
    """Snowball's, or for another language one that knows only a plural's s."""
    stem = snowballstemmer.stemmer(name).stemWord if (name := _algorithm(language)) else _without_plural
    return functools.lru_cache(2**16)(lambda word: stem(_folded(word)))


def _without_plural(word: str) -> str:
    return regex.sub(r"(?<=\w{2}(?:ss|x|ch|sh))es\Z|(?<=\w{2}[^s])s\Z", "", word)
