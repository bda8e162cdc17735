"""Streams the units of an XML file. Expat opens no file by itself, so no DTD or entity is ever loaded."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn
from xml.parsers import expat

from tfmp.config.combinations import is_text_encoding
from tfmp.data.readers.lines import decode_chunks
from tfmp.data.readers.opening import File, first_bytes, open_bytes
from tfmp.data.readers.records import MAX_NESTING, MAX_RECORD_CHARACTERS
from tfmp.errors import InputError

NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}  # the original document's formatting, not its text
_FEED_CHARACTERS = 2**14
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_BREAK_TYPE = re.compile(r"(xlf:|x-(html-)?)?(lb|pb|br|tab)", re.I)
_BREAK_CODE = re.compile(r"<[\w:]*\b(br|cr|tab|hr|line-break|p|li)\b[^>]*>|\\(n|r|t|line|par|tab)\b|^[\n\r\t]+$", re.I)


@dataclass
class Unit:
    """The same text in several languages."""

    line: int
    languages: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


class Vocabulary:
    """What one format's elements mean. It appends each unit that they complete to `done`."""

    is_directed = False  # its units are a source and a target, whose languages it may leave out

    def __init__(self, parser: "UnitParser") -> None:
        self.parser = parser
        self.done: list[Unit] = []

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        raise NotImplementedError

    def end(self, tag: str) -> None:
        raise NotImplementedError


class UnitParser:
    """Gathers running text between `begin_text` and `end_text`, without the formatting codes in it."""

    def __init__(
        self, file: File, vocabularies: Mapping[str, Callable[["UnitParser"], Vocabulary]], marks_breaks: bool
    ):
        self.file = file
        self.open: list[str] = []
        self.vocabulary: Vocabulary | None = None
        self._vocabularies, self._marks_breaks = vocabularies, marks_breaks
        self._text: list[str] | None = None
        self._characters = 0  # since a unit or a text last ended
        self._blank_lines = 0  # above the XML declaration, where expat allows none
        self._has_begun = False
        self._expat = expat.ParserCreate()
        self._expat.SetParamEntityParsing(expat.XML_PARAM_ENTITY_PARSING_NEVER)
        self._expat.buffer_text = True
        self._expat.StartElementHandler = self._start
        self._expat.EndElementHandler = self._end
        self._expat.CharacterDataHandler = self.add_text
        self._expat.EntityDeclHandler = self._expat.SkippedEntityHandler = self._refuse_entity

    def units(self, encoding: str | None) -> Iterator[Unit]:
        encoding = encoding or self._declared_encoding()
        with open_bytes(self.file) as stream:
            for chunk in decode_chunks(stream, str(self.file), encoding):
                for start in range(0, len(chunk), _FEED_CHARACTERS):
                    yield from self._feed(chunk[start : start + _FEED_CHARACTERS])
        yield from self._feed("")

    def begin_text(self) -> None:
        self._text = []

    def add_text(self, text: str) -> None:
        if self._text is None:
            return
        if NATIVE_CODE.isdisjoint(self.open):
            self._text.append(text)
        elif self._marks_breaks and _BREAK_CODE.search(text[:200]):
            self._text.append("\n")

    @property
    def text_parts(self) -> int:
        return len(self._text or ())

    def end_text(self) -> str:
        text, self._text = "".join(self._text or ()), None
        return text

    def note_progress(self) -> None:
        """For a format whose units end long after their texts."""
        self._characters = 0

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.file}:{self.line}: {problem}")

    @property
    def line(self) -> int:
        return self._expat.CurrentLineNumber + self._blank_lines

    def _feed(self, text: str) -> list[Unit]:
        """The units that `text` completes. Empty text ends the file."""
        is_last = not text
        if not self._has_begun:
            self._blank_lines += text.count("\n") - (text := text.lstrip()).count("\n")
            self._has_begun = bool(text)
        try:
            self._expat.Parse(text, is_last)
        except expat.ExpatError as error:
            self.refuse(f"not well-formed XML: {expat.ErrorString(error.code)}. Correct it, or export it again.")
        done = []
        if self.vocabulary:
            done, self.vocabulary.done = self.vocabulary.done, []
        self._characters = 0 if done else self._characters + len(text)
        # An XLIFF file may hold the whole original document in its header.
        if self._characters > MAX_RECORD_CHARACTERS and self.open[-1:] != ["internal-file"]:
            self.refuse(f"a unit of over {MAX_RECORD_CHARACTERS:,} characters. Put one sentence in each.")
        return done

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag, attributes = _local(name), {_local(key): value for key, value in attributes.items()}
        if self.vocabulary is None:
            if tag not in self._vocabularies:
                self.refuse(f"the document is <{name}>, not <tmx>, <xliff> or WMT's <dataset>. Export it as TMX.")
            self.vocabulary = self._vocabularies[tag](self)
        self.open.append(tag)
        if len(self.open) > MAX_NESTING:
            self.refuse(f"nested over {MAX_NESTING} levels deep. Flatten it.")
        kinds = (attributes.get(key, "") for key in ("type", "ctype", "subtype"))
        stand_in = attributes.get("equiv-text") or attributes.get("equiv") or ""
        is_break = any(map(_BREAK_TYPE.fullmatch, kinds)) or stand_in.isspace() or _BREAK_CODE.search(stand_in[:200])
        if self._text is not None and self._marks_breaks and is_break:
            self._text.append("\n")
        self.vocabulary.start(tag, attributes)

    def _end(self, name: str) -> None:
        assert self.vocabulary is not None
        if (tag := self.open.pop()) == "internal-file":
            self.note_progress()
        self.vocabulary.end(tag)

    def _declared_encoding(self) -> str | None:
        declared = _DECLARED_ENCODING.match(first_bytes(self.file)[:256])
        # A declaration that reads as ASCII is not in UTF-16, whatever it says: the file was converted since.
        if not declared or declared[1].lower().startswith(b"utf"):
            return None
        if not is_text_encoding(name := declared[1].decode()):
            self.refuse(f"{name!r} is no known encoding. Name the right one with `encoding` beside `path`.")
        return name

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        self.refuse(f"the entity &{name}; needs a DTD, which tfmp never reads. Write the text itself in its place.")


def _local(name: str) -> str:
    return name.rpartition(":")[2].lower()
