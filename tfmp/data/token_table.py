"""A vocabulary that stands apart from what splits the text, and names its own signs, as imported models have."""

import json
import re
from collections import Counter
from typing import Literal

from pydantic import BaseModel, ValidationError

from tfmp.errors import InputError

TABLE_FILE = "tokens.json"


def is_unused(token: str) -> bool:
    """It fills an id that the model has and its tokenizer does not."""
    return bool(re.fullmatch(r"<unused_\d+>", token))


class Chat(BaseModel, frozen=True, extra="forbid"):
    """A language model's chat template, as it came out when the model was imported. It may have none."""

    template: str | None = None  # which is kept for an export, and never run again
    before: str = ""  # the user's message
    after: str = ""
    lead: str = ""  # the spaces before the answer
    trims: bool = False  # it takes the spaces off both ends of the message
    signs: dict[str, str] = {}  # by their keys in tokenizer_config.json
    other_ends: tuple[str, ...] = ()
    line_ends: tuple[str, ...] = ()  # which also end a translation, though the model's settings do not name them


class TokenTable(BaseModel, frozen=True, extra="forbid"):
    tokens: tuple[str, ...]  # in the order of their ids
    start: str
    end: str
    unknown: str
    tags: tuple[str, ...] = ()  # taken out of the text whole, before the rest is split
    banned: tuple[str, ...] = ()  # which no search may choose
    # None is not stored, so a model that has none of these keeps its digest.
    opening: str | None = None  # which begins every sentence
    languages: tuple[str, ...] | None = None  # or else one of these does
    controls: tuple[str, ...] | None = None  # any other tokens that are no text
    chat: Chat | None = None

    @property
    def silent(self) -> tuple[str, ...]:
        """No text gives these, and they give no text."""
        return (*filter(None, [self.opening]), *(self.languages or ()), *(self.controls or ()))

    def problem(self) -> str | None:
        counts = Counter(self.tokens)
        if repeated := [token for token, count in counts.items() if count > 1]:
            return f"has the token {repeated[0]!r} twice"
        named = (self.start, self.end, self.unknown, *self.tags, *self.banned, *self.silent)
        named += (*self.chat.other_ends, *self.chat.line_ends) if self.chat else ()
        lacking = [token for token in named if token not in counts]
        return f"lacks the token {lacking[0]!r}" if lacking else None


class _Stored(BaseModel, extra="forbid"):
    format: Literal[1] = 1
    target: TokenTable
    source: TokenTable | None = None  # if it is not the target's


def dump_tables(source: TokenTable, target: TokenTable) -> bytes:
    stored = _Stored(target=target, source=None if source == target else source)
    return json.dumps(stored.model_dump(exclude_none=True), ensure_ascii=False).encode()


def load_tables(content: bytes, name: str = TABLE_FILE) -> tuple[TokenTable, TokenTable]:
    remedy = "Restore the file that `tfmp import_hf` wrote, or upgrade tfmp if a newer one wrote it."
    try:
        stored = _Stored.model_validate_json(content)
    except ValidationError as error:
        raise InputError(f"{name} is not a token table of format 1. {remedy}") from error
    tables = stored.source or stored.target, stored.target
    if problem := tables[0].problem() or tables[1].problem():
        raise InputError(f"{name} {problem}. {remedy}")
    return tables
