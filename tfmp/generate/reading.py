"""Turns a line into what the model reads: its sentences, with stand-ins for their codes and their terms marked."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import regex

from tfmp.config import Config, DecodingConfig
from tfmp.data.codes import ICU_MESSAGE, Codes, Masked, without_codes
from tfmp.data.glossary import UNSPACED_LETTER, Glossary, Term, marked
from tfmp.data.readers import with_prefix
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.generate.parts import Parts, split_line
from tfmp.generate.sentences import is_visible
from tfmp.generate.source_tags import SourceTags
from tfmp.generate.translation import Problem
from tfmp.logs import log


@dataclass(frozen=True)
class Part:
    """What one search translates."""

    masked: Masked | None  # None in a line that has no codes
    source_ids: list[int] = field(default_factory=list)  # none where there is nothing for the model to read
    tags: str = ""
    text: str = ""  # with its stand-ins, and with no terms marked
    terms: Sequence[Term] = ()
    problems: tuple[Problem, ...] = ()
    prefix_ids: list[int] = field(default_factory=list)  # which its translation begins with


@dataclass(frozen=True)
class Line:
    parts: list[Part]
    gaps: list[str]


class LineReader:
    def __init__(self, configs: Sequence[Config], tokenizers: Tokenizers) -> None:
        """Of an ensemble, the first run's settings hold, and the tightest limits."""
        self.tokenizers, config = tokenizers, configs[0]
        self.tags = SourceTags.of(config, tokenizers.source)
        self.codes = Codes(config.data, tokenizers, config.decoding.source_tags)
        self.trained_input, self.trained_output = map(min, zip(*(c.data.length_limits for c in configs), strict=True))
        if tokenizers.prompt and config.data.train:  # its rows held the prompt and the target too
            room = self.trained_input - len(tokenizers.between(("en", "en")).finish_source([]))
            self.trained_input = max(2, room if config.data.max_source_length else room // 2)
        self.positions = min(each.model.position_limit or 2**30 for each in configs)
        self.marks_terms = all(each.data.glossary for each in configs)

    def masked_pair(self, pair: tuple[str, str], prefix: str, settings: DecodingConfig) -> tuple[str, str]:
        """As it is scored. The source may have the prefix already."""
        source, target = pair[0].removeprefix(prefix), pair[1]
        return with_prefix(self.codes.mask_pair(source, target) if settings.protect_codes else (source, target), prefix)

    def read(
        self,
        text: str,
        prefix: str,
        number: int,
        settings: DecodingConfig,
        glossary: Glossary | None,
        warn: Callable[[str], None],
    ) -> Line:
        """`prefix` is the text that its translation must begin with."""
        tags, text = self.tags.split(text, settings.source_prefix or "")
        if not is_visible(text):
            return Line([], [])
        codes = self.codes.find(text) if settings.protect_codes else []
        if settings.protect_codes and ICU_MESSAGE.search(text):
            problem = Problem("code", "this is an ICU plural or select message, and is copied without translating")
            return Line([Part(self.codes.mask(text, []), problems=(problem,))], ["", ""])
        part_of = functools.cache(functools.partial(self._part, tags, bool(codes), glossary))
        signs = self.tokenizers.source_end_token + self.tokenizers.opening_length
        limit = min(settings.max_input_length or self.trained_input, self.positions)
        parts = split_line(text, codes=codes) if settings.split_sentences else Parts([text], ["", ""])
        tokens = max(len(part_of(part).source_ids) for part in parts.texts)
        subject = f"Line {number} has {'a sentence of ' * (len(parts.texts) > 1)}{tokens:,} tokens"
        if tokens + signs > limit:
            parts = split_line(text, lambda part: len(part_of(part).source_ids), max(1, limit - signs), codes)
            warn(
                f"{subject}, over --max_input_length (`decoding.max_input_length`, {limit}), "
                f"and is translated in {len(parts.texts)} parts. Shorter sentences translate better."
            )
        elif tokens + signs > self.trained_input:
            warn(
                f"{subject}, more than the model was trained on ({self.trained_input}), so some of it may go "
                f"untranslated. --max_input_length {self.trained_input} translates it in parts."
            )
        line = Line(list(map(part_of, parts.texts)), parts.gaps)
        return self._with_prefix(line, prefix, number, settings) if prefix.strip() else line

    def _part(self, tags: str, has_codes: bool, glossary: Glossary | None, text: str) -> Part:
        masked = self.codes.mask(text, self.codes.find(text)) if has_codes else None
        if masked and masked.codes and not any(map(str.isalpha, without_codes(text))):
            return Part(masked)
        text, tokenizer = masked.text if masked else text, self.tokenizers.source
        bare, tagged = tokenizer.encode([text, tags and tags + text])
        if not (bare and is_visible(text)):
            return Part(masked)
        ids, terms, problems = tagged or bare, glossary.find(text) if glossary else [], list[Problem]()
        if tokenizer.unknown_id in ids:
            units = list(dict.fromkeys(text if tokenizer.has_pieces else text.split()))
            unknown = [
                unit for unit, own in zip(units, tokenizer.encode(units), strict=True) if tokenizer.unknown_id in own
            ]
            problems.append(Problem("unknown", f"the model cannot read {' '.join(unknown) or 'part of the source'}"))
        with_marks = tokenizer.encode([tags + marked(text, terms)])[0] if terms and self.marks_terms else ids
        return Part(masked, with_marks, tags, text, terms, tuple(problems))

    def with_translations(self, part: Part, terms: Collection[Term]) -> list[int]:
        """Its ids, with those terms translated already. Most models copy a word of the target's language."""
        text, tokenizer = part.text, self.tokenizers.source
        for term in sorted(terms, reverse=True):
            if tokenizer.unknown_id not in tokenizer.encode(term.translations[:1])[0]:
                text = text[: term.start] + term.translations[0] + text[term.stop :]
        return tokenizer.encode([part.tags + text])[0]

    def _with_prefix(self, line: Line, prefix: str, number: int, settings: DecodingConfig) -> Line:
        """Each sentence of the prefix belongs to one part, and all but the last are whole translations."""
        given, parts = split_line(prefix), list(line.parts)
        whole = max(0, min(len(given.texts), len(parts)) - 1)
        rest = "".join(map(str.__add__, given.texts[whole:], given.gaps[whole + 1 :])) if whole else prefix
        for place, sentence in enumerate([*given.texts[:whole], rest]):
            masked = parts[place].masked
            ids = self._prefix_ids(masked.in_translation(sentence) if masked else sentence, number, settings)
            parts[place] = replace(parts[place], prefix_ids=ids + [self.tokenizers.target.end_id] * (place < whole))
        return Line(parts, [*(given.gaps[: whole + 1] if whole else [""]), *line.gaps[whole + 1 :]])

    def _prefix_ids(self, prefix: str, number: int, settings: DecodingConfig) -> list[int]:
        target = self.tokenizers.target
        (ids,) = target.encode([prefix])
        if len(ids) + self.tokenizers.opening_length >= self.positions:
            raise InputError(
                f"The target prefix of line {number} fills the model's {self.positions:,} positions. Shorten it."
            )
        if len(ids) > (settings.max_output_length or len(ids)):
            raise InputError(
                f"The target prefix of line {number} has {len(ids):,} tokens, over --max_output_length "
                f"({settings.max_output_length:,}). Shorten it, or raise that limit."
            )
        if (written := target.decode(ids)) != prefix:
            log.warning(f"This model's tokenizer writes the target prefix of line {number} as {written!r:.80}.")
        return ids

    def term_ids(self, words: str) -> list[int]:
        """As they are written inside a sentence. None if the tokenizer cannot spell them."""
        target = self.tokenizers.target
        first, both = target.encode(["a", f"a{'' if regex.match(UNSPACED_LETTER, words) else ' '}{words}"])
        ids = both[len(first) :] if both[: len(first)] == first else target.encode([words])[0]
        return [] if target.unknown_id in ids else ids
