"""Pairs from a TMX translation memory. Expat opens no file by itself, so no DTD or entity is ever loaded."""

import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat

from tfmp.config import Corpus
from tfmp.config.combinations import is_text_encoding
from tfmp.data.readers.lines import decode_chunks, open_bytes
from tfmp.data.readers.records import DROPPED, MAX_NESTING, MAX_RECORD_CHARACTERS, BadRecords, one_line
from tfmp.data.readers.sides import BadRecordError, Sides
from tfmp.errors import InputError

Unit = tuple[int, list[str], list[str]]  # its line, its languages and their texts

_FEED_CHARACTERS = 2**14
_NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}  # the original document's formatting, not its text
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def read_tmx(path: Path, corpus: Corpus, sides: Sides) -> Iterator[tuple[str, str]]:
    """A unit that lacks either language is dropped."""
    bad = BadRecords(corpus)
    find = functools.lru_cache(maxsize=256)(sides.by_name)
    seen: set[str] = set()
    unpaired, has_pairs = 0, False  # held back until it is clear that the languages are right
    for line, languages, texts in _units(path, corpus.encoding):
        try:
            found = find(tuple(languages))
        except BadRecordError as error:
            found = None
            bad.skip(line, error)
        if not found:
            unpaired += 1
            seen.update(languages if len(seen) < 100 else ())
            continue
        yield from (DROPPED for _ in range(unpaired))
        yield one_line(texts[found[0]]), one_line(texts[found[1]])
        unpaired, has_pairs = 0, True
    if unpaired and not has_pairs:
        raise InputError(f"{path}: no unit has both sides: {sides.not_among(sorted(seen), 'languages')}")
    yield from (DROPPED for _ in range(unpaired))
    bad.report()


def _units(path: Path, encoding: str | None) -> Iterator[Unit]:
    with open_bytes(path) as stream:
        encoding = encoding or _declared_encoding(stream, path)
        parser = _UnitParser(path)
        for chunk in decode_chunks(stream, str(path), encoding):
            for start in range(0, len(chunk), _FEED_CHARACTERS):
                yield from parser.feed(chunk[start : start + _FEED_CHARACTERS])
        yield from parser.feed("")


def _declared_encoding(stream: io.BufferedIOBase, path: Path) -> str | None:
    declared = _DECLARED_ENCODING.match(stream.read(256))
    stream.seek(0)
    # A declaration that reads as ASCII is not in UTF-16, whatever it says: the file was converted since.
    if not declared or declared[1].lower().startswith(b"utf"):
        return None
    if not is_text_encoding(name := declared[1].decode()):
        raise InputError(f"{path}:1: {name!r} is no known encoding. Name the right one with `encoding` beside `path`.")
    return name


class _UnitParser:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open: list[str] = []
        self._done: list[Unit] = []
        self._unit: Unit | None = None
        self._text: list[str] = []
        self._characters = 0  # since a unit last ended
        self._blank_lines = 0  # above the XML declaration, where expat allows none
        self._has_begun = False
        self._expat = expat.ParserCreate()
        self._expat.SetParamEntityParsing(expat.XML_PARAM_ENTITY_PARSING_NEVER)
        self._expat.buffer_text = True
        self._expat.StartElementHandler = self._start
        self._expat.EndElementHandler = self._end
        self._expat.CharacterDataHandler = self._add_text
        self._expat.EntityDeclHandler = self._expat.SkippedEntityHandler = self._refuse_entity

    def feed(self, text: str) -> list[Unit]:
        """The units that `text` completes. Empty text ends the file."""
        is_last = not text
        if not self._has_begun:
            self._blank_lines += text.count("\n") - (text := text.lstrip()).count("\n")
            self._has_begun = bool(text)
        try:
            self._expat.Parse(text, is_last)
        except expat.ExpatError as error:
            self._refuse(f"not well-formed XML: {expat.ErrorString(error.code)}. Correct it, or export it again.")
        done, self._done = self._done, []
        self._characters = 0 if done else self._characters + len(text)
        if self._characters > MAX_RECORD_CHARACTERS:
            self._refuse(f"a unit of over {MAX_RECORD_CHARACTERS:,} characters. Put one sentence in each.")
        return done

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = _local(name)
        if not self._open and tag != "tmx":
            self._refuse(f"the document is <{name}>, not <tmx>. Export it as TMX.")
        self._open.append(tag)
        if len(self._open) > MAX_NESTING:
            self._refuse(f"nested over {MAX_NESTING} levels deep. Flatten it.")
        if tag == "tu":
            if self._unit:
                self._refuse("a <tu> inside another. Close the first.")
            self._unit = (self._line, [], [])
        elif tag == "tuv":
            language = next((value for key, value in attributes.items() if _local(key) == "lang"), None)
            if not self._unit or self._open[-2] != "tu" or language is None:
                self._refuse("a <tuv> belongs in a <tu>, and needs `xml:lang`. Correct it.")
            self._unit[1].append(language)
            self._text = []
        elif tag == "seg" and self._text:
            self._text.append("\n")

    def _end(self, name: str) -> None:
        tag = self._open.pop()
        if tag == "tuv" and self._unit:
            self._unit[2].append("".join(self._text))
        elif tag == "tu" and self._unit:
            self._done.append(self._unit)
            self._unit = None

    def _add_text(self, text: str) -> None:
        if "seg" in self._open and _NATIVE_CODE.isdisjoint(self._open):
            self._text.append(text)

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        self._refuse(f"the entity &{name}; needs a DTD, which tfmp never reads. Write the text itself in its place.")

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self._path}:{self._line}: {problem}")

    @property
    def _line(self) -> int:
        return self._expat.CurrentLineNumber + self._blank_lines


def _local(name: str) -> str:
    return name.rpartition(":")[2].lower()
