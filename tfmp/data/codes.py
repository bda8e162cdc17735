"""Inline codes: tags, format variables, URLs and e-mail addresses. A model reads and writes a stand-in for each."""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tfmp.config import DataConfig
from tfmp.data.tokenizer import Tokenizers

_NAME = r"[A-Za-z_][\w:.-]*"
_VALUE = r"""\s*=\s*(?:"[^"]*"|'[^']*'|[^\s"'<>]+)"""
_ATTRIBUTE = rf"\s+[@:#]?{_NAME}"
# Without one attribute that has a value, "<your name here>" is text.
_ATTRIBUTES = rf"(?:{_ATTRIBUTE})*{_VALUE}(?:{_ATTRIBUTE}(?:{_VALUE})?)*"
_LETTER, _UNSPACED = r"\w\xc0-\u024f", r"\u3000-\u9fff\uac00-\ud7af\uff00-\uffef"
_IN_URL = rf"""[^\s<>"()\[\]{{}}\xa0\xab\xbb\u2013\u2014\u201c-\u201e\u2026{_UNSPACED}]"""
_URL_PARTS = (_IN_URL, rf"\({_IN_URL}*\)", r"\[\w*\]", r"\{\w*\}", r"(?<=[/=])[\u3041-\u9fff\uac00-\ud7af]++")
_WORDS = (
    rf"(?:(?:https?|ftp)://|\bwww\.)(?:{'|'.join(_URL_PARTS)})+(?<![.,;:!?'\u2019])",
    rf"(?<![{_LETTER}.+-])(?:[A-Za-z]')?[{_LETTER}.+-]+@[{_LETTER}-]+(?:\.[{_LETTER}-]+)+",
    r"\{\{ ?[\w.$-]+ ?\}\}",
    rf"[$%]?\{{(?:[{_LETTER}.$-]*|\w+(?:[:!][^{{}}\s]*|, ?(?:number|date|time)[^{{}}]*))\}}",
    r"\$\(\w+\)|%#@\w+@|%[A-Za-z_][\w.]{2,}%",
    # printf's. Neither "50%ig" nor the Turkish "%50si" is one.
    r"(?<!\d)%(?:\d+\$|\(\w+\))?[-+#,]?(?:\d+(?=\w\b))?(?:\.\d+(?:l?[fges])|(?:l{1,2}|z)?[sdiuxXfc@]|(?<=\$)t[A-Za-z])",
)
CODE = re.compile(
    rf"(?P<tag></?(?P<name>{_NAME}|\d+)(?:{_ATTRIBUTES})?\s*/?>"
    r"|\{(?P<opens>\w{1,3}|\^)>|<(?P<closes>\w{1,3}|\^)\}"  # as Phrase writes a pair
    r"|(?P<space>\\[nt]|&nbsp;))"
    rf"|{'|'.join(_WORDS)}",
    re.ASCII,
)
_MAY_HAVE_CODE = re.compile(r"[<{%@\\]|://|www\.|\$\(|&nbsp;")
ICU_MESSAGE = re.compile(r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,")
# Of ten forms, t5-small copied this one 97% of the time, and it changed the rest of the sentence little.
STAND_IN, _STAND_IN_FORM = r"_ ?(?P<number>[0-9]+) ?_", "_{}_"


class Code(NamedTuple):
    text: str
    start: int
    stop: int
    kind: Literal["opening", "closing", "empty", "word"]  # a variable or an address takes a word's place
    name: str = ""  # a tag's


def find_codes(text: str, ignored: Collection[str] = ()) -> list[Code]:
    codes = []
    for found in CODE.finditer(text) if _MAY_HAVE_CODE.search(text) else ():
        if not found["tag"]:
            codes.append(Code(found[0], *found.span(), "word"))
        elif found[0] not in ignored:
            name = (found["name"] or found["opens"] or found["closes"] or "").lower()
            if found["closes"] or found[0].startswith("</"):
                codes.append(Code(found[0], *found.span(), "closing", name))
            else:
                is_empty = found["space"] or found[0].endswith("/>")
                codes.append(Code(found[0], *found.span(), "empty" if is_empty else "opening", name))
    return codes


def without_codes(text: str) -> str:
    """With as many spaces in their place, so that all else keeps its own."""
    return CODE.sub(lambda found: " " * len(found[0]), text) if _MAY_HAVE_CODE.search(text) else text


def partners(codes: Sequence[Code]) -> dict[int, int]:
    """For each tag of a properly nested pair, the other's index."""
    found: dict[int, int] = {}
    opened: list[int] = []
    for index, code in enumerate(codes):
        if code.kind == "opening":
            opened.append(index)
        elif code.kind == "closing" and (depths := [d for d, at in enumerate(opened) if codes[at].name == code.name]):
            found[index], found[opened[depths[-1]]] = opened[depths[-1]], index
            del opened[depths[-1] :]
    return found


@dataclass(frozen=True)
class Masked:
    source: str
    codes: list[Code]
    stand_ins: list[str]  # "" for a tag at an edge, which stays there and which the model need not see
    inner: slice  # of the source, between those
    ignored: Collection[str]

    @property
    def text(self) -> str:
        """What the model reads."""
        return _replaced(self.source, self.codes, self.stand_ins)

    def in_translation(self, target: str) -> str:
        """What the model is to write for it."""
        waiting = self.indices_by([code.text for code in self.codes])
        pairs = [(c, waiting[c.text].popleft()) for c in find_codes(target, self.ignored) if waiting[c.text]]
        return _replaced(target, [code for code, _ in pairs], [self.stand_ins[index] for _, index in pairs])

    def indices_by(self, keys: Sequence[str]) -> dict[str, deque[int]]:
        indices: dict[str, deque[int]] = defaultdict(deque)
        for index, key in enumerate(keys):
            indices[key].append(index)
        return indices


def _replaced(text: str, codes: Sequence[Code], stand_ins: Sequence[str]) -> str:
    """A tag's stand-in is set apart from a word, or the tokenizer would split that word otherwise."""
    result, done, words = "", 0, {code.start for code in codes if code.kind == "word"}
    for code, stand_in in zip(codes, stand_ins, strict=True):
        result, done = result + text[done : code.start], code.stop
        if code.kind != "word" and stand_in not in ("", code.text):
            is_after_word = result[-1:].isalnum() or (result[-1:] == "_")
            is_before_word = text[done : done + 1].isalnum() or done in words
            stand_in = " " * is_after_word + stand_in + " " * is_before_word
        result += stand_in
    return (result + text[done:]).strip() if codes else text


class Codes:
    """How one model is shown them, in its corpora and in its input alike."""

    def __init__(self, data: DataConfig, tokenizers: Tokenizers, source_tags: Collection[str] = ()) -> None:
        own = {*data.special_tokens, *(tokenizers.source.table.tags if tokenizers.source.table else ())}
        self._markup = {each for tag in own if f"</{tag[1:]}" in own for each in (tag, f"</{tag[1:]}")}
        self.ignored = (own - self._markup) | set(source_tags)  # which tell the model something
        self._tokenizers = tokenizers
        self._masks_all = data.mask_codes and self._can_spell(" ".join(map(_STAND_IN_FORM.format, range(10))))

    def find(self, text: str) -> list[Code]:
        return find_codes(text, self.ignored)

    def mask(self, text: str, codes: list[Code]) -> Masked:
        inner, stand_ins = _between_edges(text, codes), []
        free = (each for each in map(_STAND_IN_FORM.format, itertools.count(1)) if each not in text)
        for code in codes:
            if not inner.start <= code.start < inner.stop:
                stand_ins.append("")
            elif code.text in self._markup or (not self._masks_all and self._can_spell(code.text)):
                stand_ins.append(code.text)
            else:
                stand_ins.append(next(free))
        return Masked(text, codes, stand_ins, inner, self.ignored)

    def mask_pair(self, source: str, target: str, or_not: bool = False) -> tuple[str, str]:
        """Only what both sides have, so a model learns to copy every stand-in. `or_not` leaves what it can spell."""
        if not (self._masks_all and (codes := self.find(source))):
            return source, target
        shared = list(_among(codes, Counter(code.text for code in self.find(target))))
        if not shared or (or_not and self._can_spell(" ".join(code.text for code in shared))):
            return source, target
        masked = self.mask(source, shared)
        pair = masked.text, masked.in_translation(target)
        return pair if all(pair) else (source, target)

    def _can_spell(self, text: str) -> bool:
        sides = (self._tokenizers.source, self._tokenizers.target)
        return all(side.decode(side.encode([text])[0]) == text for side in sides)


def _among(codes: Sequence[Code], counts: Counter[str]) -> Iterator[Code]:
    for code in codes:
        counts[code.text] -= 1
        if counts[code.text] >= 0:
            yield code


def _between_edges(text: str, codes: Sequence[Code]) -> slice:
    """Less the tags that stand alone at either end, and the pairs around all of it."""
    paired, first, last = partners(codes), 0, len(codes) - 1
    start, stop = 0, len(text)
    while True:
        start += len(text[start:stop]) - len(text[start:stop].lstrip())
        stop = start + len(text[start:stop].rstrip())
        leads = first <= last and codes[first].start == start and codes[first].kind != "word"
        trails = first <= last and codes[last].stop == stop and codes[last].kind != "word"
        wraps = leads and trails and paired.get(first) == last
        leads, trails = wraps or (leads and first not in paired), wraps or (trails and last not in paired)
        if leads:
            start, first = codes[first].stop, first + 1
        if trails and first <= last:
            stop, last = codes[last].start, last - 1
        if not (leads or trails):
            return slice(start, stop)
