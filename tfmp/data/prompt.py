"""What a language model reads around each source: the user's prompt, inside the model's chat template."""

import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tfmp.data.language_codes import Languages, language_name
from tfmp.data.token_table import Chat

_SIDES = ("source", "target")
_TO_A_CHAT = "Translate this {source_language} text into {target_language}. Give only the translation.\n\n{source}"
_TO_A_BASE_MODEL = "{source_language}: {source}\n{target_language}:"
_SOURCE = "\0"  # which no prompt has
Split = Callable[[list[str]], list[list[int]]]


def default_prompt(chat: Chat) -> str:
    return _TO_A_CHAT if chat.template else _TO_A_BASE_MODEL


def named_sides(prompt: str) -> list[str]:
    """Those whose language it names."""
    fields = {field for _, field, _, _ in string.Formatter().parse(prompt)}
    return [side for side in _SIDES if f"{side}_language" in fields]


def lead_of(chat: Chat, prompt: str) -> str:
    """What stands between the prompt and the translation, and is split with the translation's first word."""
    return chat.lead if chat.template else " " * (not prompt.rstrip(" ").endswith("\n"))


@dataclass(frozen=True)
class Prompt:
    """Only the template gives special tokens. The text between two of them is split as a whole, source and all."""

    first_ids: list[int]
    before: str
    after: str
    last_ids: list[int]
    trims: bool

    @classmethod
    def of(cls, chat: Chat, prompt: str, languages: Languages, specials: Mapping[str, int], split: Split) -> "Prompt":
        told = dict(zip(_SIDES, languages, strict=True))
        names = {f"{side}_language": language_name(str(told[side])) for side in named_sides(prompt)}
        text = (prompt if chat.template else prompt.rstrip(" ")).format(source=_SOURCE, **names)
        before, after = (text.strip() if chat.trims else text).split(_SOURCE)
        special = re.compile(f"({'|'.join(map(re.escape, sorted(specials, key=len, reverse=True)))})")
        (*first, opening), (closing, *last) = special.split(chat.before), special.split(chat.after)

        def ids_of(parts: list[str]) -> list[int]:
            return [index for part in parts for index in ([specials[part]] if part in specials else split([part])[0])]

        return cls(ids_of(first), opening + before, after + closing, ids_of(last), chat.trims and not after)

    def ids(self, sources: list[str], split: Split) -> list[list[int]]:
        texts = [self.before + (text.rstrip() if self.trims else text) + self.after for text in sources]
        return [[*self.first_ids, *ids, *self.last_ids] for ids in split(texts)]

    def source_in(self, ids: list[int], join: Callable[[list[int]], str]) -> str:
        text = join(ids[len(self.first_ids) : len(ids) - len(self.last_ids)])
        return text[len(self.before) : len(text) - len(self.after)]
