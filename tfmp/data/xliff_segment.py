"""One segment of an XLIFF job as a line of text, in which its inline elements are codes such as <g1> and {x2}."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from xml.sax.saxutils import escape

from tfmp.data.language_codes import Languages
from tfmp.data.readers.inline_codes import is_formatting
from tfmp.data.xml_text import Node, XmlText

_OPENING, _CLOSING, _EMPTY, _WORD = "<g{}>", "</g{}>", "<x{}/>", "{{x{}}}"
_FORMS = dict.fromkeys(("bx", "bpt", "sc", "sm"), _OPENING) | dict.fromkeys(("ex", "ept", "ec", "em"), _CLOSING)
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(\w+?)(_\d+)?")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(eq=False)
class Segment:
    unit: str  # its id
    line: int
    languages: Languages
    text: str
    markup: dict[str, str]  # as it was written, by its code
    margins: tuple[str, str]

    @classmethod
    def of(cls, source: Node, xml: XmlText, unit: str, languages: Languages) -> "Segment":
        coder = _Coder(source, xml)
        text = "".join(coder.written(source))
        margins = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
        return cls(unit, source.line, languages, re.sub(r"\s+", coder.space, text.strip()), coder.markup, margins)

    def as_xml(self, translation: str) -> str:
        codes = "|".join(map(re.escape, self.markup)) or "(?!)"
        parts = re.split(f"({codes})", _NOT_IN_XML.sub("\ufffd", translation))
        inner = "".join(self.markup[part] if index % 2 else escape(part) for index, part in enumerate(parts))
        return inner.join(self.margins)


class _Coder:
    def __init__(self, source: Node, xml: XmlText) -> None:
        self.markup: dict[str, str] = {}
        taken = set(re.findall(r"[gx](\d+)", source.text))
        self._xml, self._numbers = xml, (number for number in itertools.count(1) if str(number) not in taken)
        self._opened: dict[str, list[int]] = defaultdict(list)
        is_spelt = re.search(r"&#(10|x0*[aA]);", xml.inner(source))
        self._keeps_breaks = source.inherited("xml:space") == "preserve" or bool(is_spelt)

    def written(self, node: Node) -> Iterator[str]:
        children = iter(node.children)
        for each in children:
            if isinstance(each, str):
                yield each
            elif each.tag in ("g", "pc", "mrk") and not is_protected(each) and each.children:
                yield self._code(_OPENING, self._xml.start_tag(each), number := next(self._numbers))
                yield from self.written(each)
                yield self._code(_CLOSING, self._xml.between(each.inner_stop, each.stop), number)
            elif each.tag == "sm" and is_protected(each) and (end := _end_of(each, node)):
                yield self._code(_WORD, self._xml.between(each.start, end.stop))
                next(later for later in children if later is end)
            else:
                yield self._whole(each)

    def space(self, found: re.Match[str]) -> str:
        """A line break that is followed by indentation is the file's layout, and any other is the text's."""
        if not re.search("[\r\n]", found[0]):
            return found[0]
        is_layout = found[0][-1] in " \t" and not self._keeps_breaks
        return " " if is_layout else self._code(_EMPTY, found[0].replace("\r", "&#13;"))

    def _whole(self, node: Node) -> str:
        key = next((node.attributes[key] for key in ("rid", "startRef", "id") if key in node.attributes), "")
        form, number = _FORMS.get(node.tag), None
        if node.tag == "x" and (angular := _ANGULAR_TAG.fullmatch(key)):
            form, key = _OPENING if angular[1] == "START" else _CLOSING, angular[2]
        if form == _OPENING:
            self._opened[key].append(number := next(self._numbers))
        elif form == _CLOSING and self._opened[key]:
            number = self._opened[key].pop()
        is_variable = node.tag in ("x", "ph") and not is_formatting(node.attributes, node.text)
        is_word = is_variable or (is_protected(node) and not _is_deleted(node))
        return self._code(form or (_WORD if is_word else _EMPTY), self._xml.whole(node), number)

    def _code(self, form: str, markup: str, number: int | None = None) -> str:
        self.markup[code := form.format(number or next(self._numbers))] = markup
        return code


def is_protected(node: Node) -> bool:
    is_marked = re.search("protected|locked", node.attributes.get("mtype", ""))
    return node.attributes.get("translate") == "no" or bool(is_marked) or _is_deleted(node)


def _is_deleted(node: Node) -> bool:
    return "deleted" in node.attributes.get("mtype", "") or node.attributes.get("mq:tctype") == "del"


def _end_of(start: Node, parent: Node) -> Node | None:
    later = (each for each in parent.children if isinstance(each, Node) and each.start > start.start)
    return next((each for each in later if each.attributes.get("startRef", "") == start.attributes.get("id")), None)
