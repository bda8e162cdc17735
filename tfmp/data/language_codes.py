"""Finds the token by which a multilingual model knows a language, from its own code, ISO's or the language's name."""

import difflib
import re
from collections.abc import Sequence

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from tfmp.data.readers.languages import language_tag
from tfmp.errors import InputError

Languages = tuple[str | None, str | None]  # the source's and the target's
NLLB_CODE, MBART_CODE, M2M_CODE = "[a-z]{3}_[A-Z][a-z]{3}", "[a-z]{2,3}_[A-Z]{2}", "__[a-z]{2,3}__"
_NEAREST, _UNRELATED = 3, 30  # the second is a distance in Unicode's language matching


def code_in(token: str) -> str:
    """Without the marks around it, as in `__de__`, `>>deu<<` and `<2de>`."""
    return re.sub("^(__|>>|<2)|(__|<<|>)$", "", token)


def is_shaped_like(token: str, languages: Sequence[str]) -> bool:
    return any(
        re.fullmatch(shape, token) and re.fullmatch(shape, language)
        for shape in (NLLB_CODE, MBART_CODE, M2M_CODE)
        for language in languages[:1]
    )


def is_same_language(first: str, second: str) -> bool:
    return language_tag(code_in(first))[:1] == language_tag(code_in(second))[:1]


def language_token(name: str, tokens: Sequence[str]) -> str:
    """A related language or another script is never taken for the one that was asked for."""
    spelt = {code_in(token).casefold(): token for token in tokens}
    if token := spelt.get(code_in(name.strip()).replace("-", "_").casefold()):
        return token
    wanted = _parsed(name)
    known = {token: language for token in tokens if (language := _parsed(token))} if wanted else {}
    if wanted:
        distances = {token: langcodes.tag_distance(wanted, language) for token, language in known.items()}
        for matches in (
            [token for token, language in known.items() if language.language == wanted.language],
            [token for token in known if distances[token] <= 1],  # as Norwegian is from Bokmål
            [
                token
                for token, language in known.items()
                if MACROLANGUAGES.get(language.language or "") == wanted.language
            ],
        ):
            if len(matches) > 1 or wanted.script or wanted.territory:
                matches = [token for token in matches if known[token].maximize().script == wanted.maximize().script]
            if matches and (len(matches) == 1 or min(map(distances.__getitem__, matches)) == 0):
                return min(matches, key=distances.__getitem__)
    raise InputError(
        f"This model has no language {name!r:.60}. The nearest are {_nearest(name, wanted, tokens)}. "
        "To teach it a new one, fine-tune it with a code of that form in `data.special_tokens`."
    )


def _parsed(name: str) -> langcodes.Language | None:
    tag = "-".join(language_tag(code_in(name)))
    return langcodes.Language.get(tag) if tag and langcodes.tag_is_valid(tag) else None


def _nearest(name: str, wanted: langcodes.Language | None, tokens: Sequence[str]) -> str:
    """Its kin first, and then those that are spelt most like it."""

    def described(token: str) -> tuple[tuple[float, float], str]:
        code, language = code_in(token), _parsed(token)
        title = language.language_name() if language else code
        distance = langcodes.tag_distance(wanted, language) if wanted and language else _UNRELATED
        is_same = bool(wanted and language and wanted.language == language.language)
        alike = max(difflib.SequenceMatcher(None, name.lower(), each.lower()).ratio() for each in (code, title))
        return (0 if is_same else min(distance, _UNRELATED), -alike), f"{code} ({title})"

    return ", ".join(text for _, text in sorted(map(described, tokens))[:_NEAREST])
