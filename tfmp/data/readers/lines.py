"""Bytes to lines of text. Only a line feed ends a line, so two sides cannot drift apart."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path

from tfmp.data.readers.opening import File, open_bytes
from tfmp.errors import InputError

MAX_LINE_CHARACTERS = 2**20
_CHUNK_BYTES = 2**20
_PACKED_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x1f\x8b": "gzipped",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1\x15": "a Parquet file",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!\x1a": "a RAR archive",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"\xd0\xcf\x11\xe0": "an Office 97 file, or one with a password",
    b"%PDF-1": "a PDF",
    b"ARROW1\0": "an Arrow file",
}


def decode_chunks(stream: io.BufferedIOBase, name: str, encoding: str | None = None) -> Iterator[str]:
    """Text as soon as its bytes arrive, with no byte-order mark."""
    read_first = stream.read if stream.seekable() else stream.read1  # which gives only the little that was peeked at
    chunk = read_first(_CHUNK_BYTES)
    while 0 < len(chunk) < 4 and not chunk.endswith(b"\n") and (more := stream.read1(_CHUNK_BYTES)):
        chunk += more
    for magic, kind in _PACKED_FORMATS.items():
        if chunk.startswith(magic):
            raise InputError(f"{name} is {kind}, not text. Unpack it, or export it as UTF-8 text.")
    shown = json.detect_encoding(chunk)  # any Unicode text shows its encoding as JSON does
    chosen = encoding if encoding and shown not in ("utf-8-sig", "utf-16", "utf-32") else shown.removesuffix("-sig")
    as_utf8, _ = codecs.utf_8_decode(chunk, "replace")
    if not (codecs.lookup(chosen).name.startswith("utf") or as_utf8.isascii() or "\ufffd" in as_utf8):
        raise InputError(f"{name} is UTF-8, which {chosen} would garble. Save all as UTF-8, with `encoding: utf-8`.")
    decoder = codecs.getincrementaldecoder(chosen)()
    line, at_start = 1, True
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise InputError(
                f"{name}:{line}: these bytes are not {chosen.upper()} text. Save the file as UTF-8, or, "
                "in a config, name its encoding beside it, as in `encoding: cp1252`."
            ) from error
        if (position := text.find("\0")) >= 0:
            line += text.count("\n", 0, position)
            raise InputError(f"{name}:{line}: a NUL byte, so this is not plain text. Save it as UTF-8 text.")
        if at_start and text:
            text, at_start = text.removeprefix("\ufeff"), False
        if text:
            yield text
            line += text.count("\n")
        if not chunk:
            return
        chunk = stream.read1(_CHUNK_BYTES)


def line_groups(stream: io.BufferedIOBase, name: str, encoding: str | None = None) -> Iterator[list[str]]:
    """The lines that each read completes, so that a pipe is answered without waiting for more."""
    pending, done = "", 0
    for text in decode_chunks(stream, name, encoding):
        *lines, pending = (pending + text).split("\n")
        for number, line in enumerate([*lines[:1], pending]):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{name}:{done + 1 + number * len(lines)}: a line of over {MAX_LINE_CHARACTERS:,} "
                    "characters. Put one sentence on each line, ended by LF or CRLF."
                )
        done += len(lines)
        if lines:
            # Joining files with cat leaves each one's byte-order mark at the start of a line.
            yield [line.rstrip("\r").removeprefix("\ufeff") for line in lines]
    if not done and "\r" in pending.strip():
        raise InputError(f"{name}:1: its lines end in CR alone. Save it with LF or CRLF line ends.")
    if pending:
        yield [pending.rstrip("\r").removeprefix("\ufeff")]


def read_lines(path: Path | File, encoding: str | None = None) -> Iterator[str]:
    with open_bytes(path) as stream:
        for group in line_groups(stream, str(path), encoding):
            yield from group
