"""An XML file as text, with the place of each element in it, so that an edit leaves all else as it was."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import quoteattr

from tfmp.data.readers.lines import decode_chunks
from tfmp.data.readers.records import MAX_NESTING
from tfmp.data.readers.xml_units import declared_encoding, entity_error
from tfmp.errors import InputError

_TAG = re.compile(rb"""<[^>"']*(?:(?:"[^"]*"|'[^']*')[^>"']*)*>""")
_ATTRIBUTE = re.compile(r"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_MARKED = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(eq=False)
class Node:
    name: str  # with any prefix
    attributes: dict[str, str]
    parent: "Node | None"
    line: int
    start: int  # this and the next three count bytes of UTF-8
    inner_start: int
    inner_stop: int = 0
    stop: int = 0
    children: list["Node | str"] = field(default_factory=list)

    @property
    def tag(self) -> str:
        return self.name.rpartition(":")[2]

    @property
    def text(self) -> str:
        return "".join(each if isinstance(each, str) else each.text for each in self.children)

    def child(self, tag: str) -> "Node | None":
        """In its own namespace."""
        name = self.name.removesuffix(self.tag) + tag
        return next((each for each in self.children if isinstance(each, Node) and each.name == name), None)

    def descendants(self) -> Iterator["Node"]:
        for each in self.children:
            if isinstance(each, Node):
                yield each
                yield from each.descendants()

    def inherited(self, *keys: str) -> str | None:
        own = next((self.attributes[key] for key in keys if self.attributes.get(key)), None)
        return own or (self.parent.inherited(*keys) if self.parent else None)


class XmlText:
    def __init__(self, content: bytes, name: str) -> None:
        self._mark = next((mark for mark in _MARKED if content.startswith(mark)), b"")
        declared = declared_encoding(content, name)
        self._encoding = _MARKED.get(self._mark) or declared or json.detect_encoding(content)
        self._bytes = "".join(decode_chunks(io.BytesIO(content), name, declared)).encode()
        self.root = _parsed(self._bytes, name)

    def between(self, start: int, stop: int) -> str:
        return self._bytes[start:stop].decode()

    def whole(self, node: Node) -> str:
        return self.between(node.start, node.stop)

    def inner(self, node: Node) -> str:
        return self.between(node.inner_start, node.inner_stop)

    def start_tag(self, node: Node) -> str:
        return self.between(node.start, node.inner_start)

    def indentation(self, node: Node) -> str:
        """With the line break before it, if it begins a line."""
        found = re.search(rb"\r?\n[ \t]*\Z", self._bytes[max(0, node.start - 256) : node.start])
        return found[0].decode() if found else ""

    def edited(self, edits: Iterable[tuple[int, int, str]]) -> bytes:
        """In the file's own encoding."""
        parts, done = [], 0
        for start, stop, text in sorted(edits):
            parts += [self.between(done, start), text]
            done = stop
        text = "".join([*parts, self.between(done, len(self._bytes))])
        _parsed(text.encode(), "The file with its translations")
        return self._mark + text.encode(self._encoding, "xmlcharrefreplace")


def with_attributes(tag: str, attributes: Mapping[str, str]) -> str:
    left = dict(attributes)
    tag = _ATTRIBUTE.sub(lambda old: f" {old[1]}={quoteattr(left.pop(old[1]))}" if old[1] in left else old[0], tag)
    return tag[:-1] + "".join(f" {key}={quoteattr(value)}" for key, value in left.items()) + ">"


def _parsed(content: bytes, name: str) -> Node:
    margin = len(content) - len(content.lstrip())  # XML allows no blank line above its declaration
    parser, above = expat.ParserCreate("utf-8"), content.count(b"\n", 0, margin)
    opened = [Node("", {}, None, 1, 0, 0)]

    def tag_end() -> int:
        found = _TAG.match(content, margin + parser.CurrentByteIndex)
        assert found is not None
        return found.end()

    def start(tag: str, attributes: dict[str, str]) -> None:
        line = above + parser.CurrentLineNumber
        if len(opened) > MAX_NESTING:
            raise InputError(f"{name}:{line}: nested over {MAX_NESTING} levels deep. Flatten it.")
        opened[-1].children.append(
            node := Node(tag, attributes, opened[-1], line, margin + parser.CurrentByteIndex, tag_end())
        )
        opened.append(node)

    def end(_: str) -> None:
        node = opened.pop()
        is_empty = content.endswith(b"/>", 0, node.inner_start)
        node.inner_stop, node.stop = (
            (node.inner_start,) * 2 if is_empty else (margin + parser.CurrentByteIndex, tag_end())
        )

    def refuse_entity(entity: str, *_: object) -> None:
        raise entity_error(name, above + parser.CurrentLineNumber, entity)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = lambda text: opened[-1].children.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(content[margin:], True)
    except expat.ExpatError as error:
        raise InputError(
            f"{name}:{above + error.lineno}: not well-formed XML: {expat.ErrorString(error.code)}. "
            "Correct it, or export it again."
        ) from error
    return next(opened[0].descendants())
