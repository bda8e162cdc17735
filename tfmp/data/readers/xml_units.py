"""Streams the units of an XML file. No DTD or entity is ever loaded."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from lxml import etree

from tfmp.config.combinations import is_text_encoding
from tfmp.data.readers.lines import decode_chunks
from tfmp.data.readers.opening import File, first_bytes, open_bytes
from tfmp.data.readers.records import MAX_NESTING, MAX_RECORD_CHARACTERS
from tfmp.errors import InputError

Element = Any  # lxml has no type hints
_FEED_CHARACTERS = 2**14
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
# WMT's unit is a whole document, and an XLIFF file may hold the whole original in its header.
_OWN_LIMIT = ("seg", "internal-file")


@functools.lru_cache(maxsize=1024)
def _local(name: str) -> str:
    return name.rpartition("}")[2].rpartition(":")[2].lower()


def tag_of(element: Element) -> str:
    return _local(element.tag)


def attributes_of(element: Element) -> dict[str, str]:
    return {_local(key): value for key, value in element.items()}


def xml_units(file: File, encoding: str | None, tags: Mapping[str, tuple[str, ...]]) -> Iterator[tuple[str, Element]]:
    """The root's tag, with each element that `tags` lists for that root. A unit has its ancestors, until the next."""
    root, unit = "", None
    open_tags: list[str] = []
    in_part = in_unit = 0  # characters
    for events, characters in _events(file, encoding):
        in_part, in_unit = in_part + characters, in_unit + characters * (unit is not None)
        for event, element in events:
            if event == "start":
                open_tags.append(tag_of(element))
                if not root:
                    root, has_dtd = _checked_root(element, tags, file), bool(element.getroottree().docinfo.doctype)
                if len(open_tags) > MAX_NESTING:
                    raise InputError(f"{file}:{element.sourceline}: nested over {MAX_NESTING} levels deep. Flatten it.")
                if unit is None and open_tags[-1] in tags[root]:
                    unit, line = element, element.sourceline
                continue
            if open_tags.pop() in _OWN_LIMIT:
                in_part = 0
            if element is unit:
                for entity in unit.iter(etree.Entity) if has_dtd else ():  # without one, it is not well-formed
                    raise entity_error(file, line, entity.name)
                yield root, unit
                unit, in_part, in_unit = None, 0, 0
            if unit is None and open_tags:
                del element.getparent()[: element.getparent().index(element)]
        is_too_long = in_part > MAX_RECORD_CHARACTERS and open_tags[-1:] != ["internal-file"]
        if is_too_long or in_unit > 16 * MAX_RECORD_CHARACTERS:
            place = f"{file}:{line}" if unit is not None else file
            raise InputError(f"{place}: a unit of over {MAX_RECORD_CHARACTERS:,} characters. Split it.")


def _events(file: File, encoding: str | None) -> Iterator[tuple[Iterator[tuple[str, Element]], int]]:
    """Those of each stretch of the file, and its length."""
    # With `recover`, a prefix that is not declared passes. What is not well-formed is refused below.
    options = dict.fromkeys(("recover", "huge_tree", "remove_comments", "remove_pis"), True)
    parser = etree.XMLPullParser(("start", "end"), encoding="utf-8", resolve_entities=False, **options)

    def checked() -> Iterator[tuple[str, Element]]:
        for error in parser.feed_error_log.filter_from_fatals():
            raise InputError(
                f"{file}:{error.line}: not well-formed XML: {error.message:.200}. Correct it, or export it again."
            )
        return parser.read_events()

    with open_bytes(file) as stream:
        for number, text in enumerate(
            decode_chunks(stream, str(file), encoding or declared_encoding(first_bytes(file), file))
        ):
            if number == 0:  # XML allows no blank line above its declaration
                text = re.sub(r"\A(\s+)(<\?xml\s[^>]*>)", r"\2\1", text)
            for start in range(0, len(text), _FEED_CHARACTERS):
                parser.feed(text[start : start + _FEED_CHARACTERS].encode())
                yield checked(), min(_FEED_CHARACTERS, len(text) - start)
    parser.feed(b"")  # so that an empty file has its error too
    with suppress(etree.XMLSyntaxError):
        parser.close()
    yield checked(), 0


def _checked_root(root: Element, tags: Mapping[str, object], file: File) -> str:
    if dtd := root.getroottree().docinfo.internalDTD:
        for entity in dtd.iterentities():
            raise entity_error(file, 1, entity.name)
    if (tag := tag_of(root)) not in tags:
        problem = f"the document is <{tag}>, not <tmx>, <xliff> or WMT's <dataset>"
        raise InputError(f"{file}:{root.sourceline}: {problem}. Export it as TMX.")
    return tag


def declared_encoding(start: bytes, file: object) -> str | None:
    declared = _DECLARED_ENCODING.match(start[:256])
    # A declaration that reads as ASCII is not in UTF-16, whatever it says: the file was converted since.
    if not declared or declared[1].lower().startswith(b"utf"):
        return None
    if not is_text_encoding(name := declared[1].decode()):
        raise InputError(f"{file}:1: {name!r} is no known encoding. Name the right one with `encoding` beside `path`.")
    return name


def entity_error(file: object, line: int, name: str) -> InputError:
    return InputError(
        f"{file}:{line}: the entity &{name}; needs a DTD, which tfmp never reads. Write the text itself in its place."
    )
