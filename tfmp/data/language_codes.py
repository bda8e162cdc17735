"""Finds the token by which a multilingual model knows a language, from its own code, ISO's or the language's name."""

import difflib
import re
from collections.abc import Collection, Sequence

import langcodes

from tfmp.data.readers.languages import language_tag, tag_named
from tfmp.errors import InputError

Languages = tuple[str | None, str | None]  # the source's and the target's
NLLB_CODE, MBART_CODE, M2M_CODE = "[a-z]{3}_[A-Z][a-z]{3}", "[a-z]{2,3}_[A-Z]{2}", "__[a-z]{2,3}__"
# The standard form of each macrolanguage that a model has and Unicode's data does not name.
_STANDARD_FORMS = {"no": "nb", "ps": "pbt", "qu": "quy", "ff": "fuv"}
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
    if wanted := _parsed(name):
        known = {token: language for token in tokens if (language := _parsed(token))}
        for same in (_iso_code, _main_language):
            matches = [token for token in known if same(token) == same(name)]
            if len(matches) > 1 or wanted.script or wanted.territory:
                matches = [token for token in matches if known[token].maximize().script == wanted.maximize().script]
            if matches:
                return min(matches, key=lambda token: langcodes.tag_distance(wanted, known[token]))
    raise InputError(
        f"This model has no language {name!r:.60}. The nearest are {_nearest(name, wanted, tokens)}. "
        "To teach it a new one, fine-tune it with a code of that form in `data.special_tokens`."
    )


def language_name(name: str) -> str:
    """In English, for a prompt. What is no code is taken for a name already."""
    if not re.fullmatch(r"[a-z]{2,3}([-_]\w+)*|[A-Z]{2}([-_]\w+)*", name):
        return name
    if not langcodes.tag_is_valid(tag := name.replace("_", "-").removesuffix("-XX")):  # mBART's "anywhere"
        raise InputError(f"{name!r:.60} is no language's code. Give one such as de or pt-BR, or a name such as German.")
    return langcodes.get(tag).simplify_script().display_name()


def as_trained(name: str, trained: Collection[str | None]) -> str:
    """A model that was prompted with "German" has never read "German (Germany)"."""
    if name in trained or not (wanted := _parsed(name)):
        return name
    for each in sorted(filter(None, trained), reverse=True):  # so pt-BR comes before pt
        if (known := _parsed(each)) and known.territory in (None, wanted.territory):
            ours, theirs = known.maximize(), wanted.maximize()
            if (ours.language, ours.script) == (theirs.language, theirs.script):
                return each
    return name


def _tag(name: str) -> str:
    code = code_in(name.strip()).replace("_", "-")
    is_code = (
        re.fullmatch(r"[A-Za-z]{2,3}(-(\w\w|\w{4}|\d{3}))*", code)
        and langcodes.tag_is_valid(code)
        and not code.istitle()
    )
    return code if is_code else tag_named(name) or "-".join(language_tag(code))


def _parsed(name: str) -> langcodes.Language | None:
    return langcodes.get(tag) if (tag := _tag(name)) and langcodes.tag_is_valid(tag) else None


def _iso_code(name: str) -> str:
    """Of three letters, and not replaced by a wider language's, as Twi's would be by Akan's."""
    own = _tag(name).partition("-")[0].lower()
    return langcodes.Language.make(own).to_alpha3() if len(own) == 2 else own


def _main_language(name: str) -> str | None:
    code = langcodes.get(_tag(name)).prefer_macrolanguage().language
    return _STANDARD_FORMS.get(code or "", code)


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
