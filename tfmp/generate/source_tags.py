"""The text at the start of a source that tells a model what to do, such as `>>deu<<` or T5's task."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import regex

from tfmp.config import Config
from tfmp.data.tokenizer import Tokenizer
from tfmp.errors import InputError
from tfmp.generate.sentences import is_visible

LANGUAGE_CODE = ">>[A-Za-z0-9_-]+<<"  # Marian's
_USUAL_TAGS = (f"{LANGUAGE_CODE} *", "<2[A-Za-z_-]+> *")
_T5_TASK = "[Tt]ranslate (?:[A-Za-z]+ ){0,3}(?:in)?to [A-Za-z]+: *"


@dataclass(frozen=True)
class SourceTags:
    leading: str = f"(?:{'|'.join(_USUAL_TAGS)})*"  # a pattern, which RE2 reads too
    choices: tuple[str, ...] = ()  # every source needs one of these, if there are any

    @classmethod
    def of(cls, config: Config, source: Tokenizer) -> "SourceTags":
        prefixes = list(dict.fromkeys(corpus.source_prefix or "" for corpus in config.data.train))
        special = (*config.data.special_tokens, *config.decoding.source_tags)
        # One that has a closing tag is markup, which belongs to its own sentence.
        tags = [f"{tag} " for tag in special if regex.fullmatch("<[^/]+>", tag) and f"</{tag[1:]}" not in special]
        patterns = [as_pattern(text) for text in sorted({*prefixes, *tags} - {""}, key=lambda text: (-len(text), text))]
        patterns += [*_USUAL_TAGS, *[_T5_TASK] * bool(source.table and config.model.position_encoding == "relative")]
        choices = [prefix.strip() for prefix in prefixes] if len(prefixes) > 1 and all(prefixes) else []
        if all(regex.search(LANGUAGE_CODE, prefix) for prefix in prefixes):  # so not if it was fine-tuned without
            choices = language_codes(source) or choices
        return cls(f"(?:{'|'.join(patterns)})*", tuple(choices))

    def split(self, line: str, prefix: str) -> tuple[str, str]:
        """What goes before each of its sentences, and the rest. A prefix that the line has already is not doubled."""
        line = line.removeprefix(prefix)
        found = regex.match(self.leading, line)
        end = found.end() if found else 0
        return prefix + line[:end], line[end:]

    @property
    def languages(self) -> list[str]:
        """The choices, if each is the tag of a language."""
        is_tag = [regex.fullmatch("|".join(_USUAL_TAGS), choice) for choice in self.choices]
        return list(self.choices) if all(is_tag) else []

    def first_without_choice(
        self, lines: Iterable[str], prefix: str = "", numbers: Iterable[int] | None = None
    ) -> int | None:
        for number, line in zip(numbers or itertools.count(1), lines, strict=False) if self.choices else ():
            if is_visible(line) and not any(choice in prefix + line for choice in self.choices):
                return number
        return None

    def require_choice(self, lines: Iterable[str], prefix: str, numbers: Iterable[int] | None = None) -> None:
        if number := self.first_without_choice(lines, prefix, numbers):
            raise InputError(
                f"Line {number} does not say what to translate it into. This model needs one of these before each "
                f"source: {', '.join(self.choices)}. Pass it as in --source_prefix '{self.choices[0]} ', or begin "
                "each line with it."
            )


def language_codes(source: Tokenizer) -> list[str]:
    """Those of a multilingual Marian model, and none for any other."""
    codes = sorted(tag for tag in (source.table.tags if source.table else ()) if regex.fullmatch(LANGUAGE_CODE, tag))
    return codes if len(codes) > 1 else []


def as_pattern(text: str) -> str:
    """RE2 refuses a backslash before a character outside ASCII, which `regex.escape` may write."""
    return regex.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)
