"""The names that files give to a language: `de`, `deu`, `de_AT`, `German`, `Deutsch`."""

import functools
import re

import langcodes
from language_data import names as language_names
from language_data.util import data_filename

_FILLERS = {"text", "sentence", "sentences", "segment", "translation", "source", "target", "src", "tgt"}
_HEADING_WORDS = _FILLERS | {"word", "words", "phrase", "phrases", "texts", "segments", "translations", "translated"}
_HEADING_WORDS |= {"original", "version", "language", "column", "corpus", "data", "reference", "sent", "txt"}
_HEADING_WORDS |= {"in", "or", "and", "the"}
_LONGEST_LABEL = 5
_CODE = re.compile("[a-z]{2,3}")
_REGION = re.compile(r"[a-z]{2}|\d{3}")
# Each language's names in every language. `langcodes.find` would also take "Germany" or "Polished" for one.
_NAMES = language_names.load_trie(data_filename("trie/und/name_to_language.marisa"))
_ENGLISH = language_names.load_trie(data_filename("trie/en/name_to_language.marisa"))
_REGION_NAMES = language_names.load_trie(data_filename("trie/en/name_to_territory.marisa"))


def tag_named(name: str) -> str:
    """Of a language's whole name, such as "Traditional Chinese". Empty for any other text."""
    name = language_names.normalize_name(name)
    return next((str(language_names.get_trie_value(each, name)) for each in (_ENGLISH, _NAMES) if name in each), "")


def _is_subtag(word: str) -> bool:
    return bool(_REGION.fullmatch(word)) or (
        len(word) == 4 and word.isalpha() and langcodes.tag_is_valid(f"und-{word}")
    )


@functools.lru_cache(maxsize=1024)
def _code_of(word: str) -> str | None:
    if not _CODE.fullmatch(word):
        word = tag_named(word)
    return langcodes.Language.get(word).prefer_macrolanguage().language if langcodes.tag_is_valid(word) else None


def _is_common(word: str) -> bool:
    """Nearly any three letters are some language's code, so only those that also have one of two count unasked."""
    code = _code_of(word)
    return code is not None and (len(code) == 2 or code == "fil")


def language_tag(name: str) -> tuple[str, ...]:
    """The code and its subtags, as in ("de", "at"); empty if `name` cannot be a language."""
    words = [word for word in re.split(r"[-_ ()]+", name.strip().casefold()) if word and word not in _FILLERS]
    if len(region := " ".join(words[1:])) > 3 and region in _REGION_NAMES:  # as in "German (Austria)"
        words[1:] = [language_names.get_trie_value(_REGION_NAMES, region).lower()]
    if not words or not all(map(_is_subtag, words[1:])):
        return ()
    if len(words) > 1 and not re.search("[-_(]", name):  # "it is" is a sentence
        return ()
    return (_code_of(words[0]) or words[0], *words[1:])


def known_language(name: str) -> tuple[str, ...]:
    """As `language_tag`, but empty for what may as well be a word."""
    tag = language_tag(name)
    return tag if tag and _is_common(tag[0]) else ()


def languages_named_in(label: str) -> tuple[set[str], bool]:
    """The codes of the languages that a short label spells out, and whether all else in it is a heading's wording."""
    words = re.findall(r"[^\W\d_]+", label.casefold())
    if len(words) > _LONGEST_LABEL or re.search(r"[.!?]\s*$", label):
        return set(), False
    has_codes = "_" in label and len(words) == 2 and bool(set(words) & _HEADING_WORDS)  # as in `de_sent`
    names = [
        word for word in set(words) - _HEADING_WORDS if _is_common(word) and (has_codes or not _CODE.fullmatch(word))
    ]
    return {str(_code_of(name)) for name in names}, all(word in names or word in _HEADING_WORDS for word in words)
