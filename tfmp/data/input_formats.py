"""Whether a file to translate is lines, XLIFF, or something that translating line by line would break."""

import json
import re

from tfmp.config.formats import format_of, suffix_of
from tfmp.errors import InputError

# Each format's endings, and how it begins. Those that are also a language's code, such as .ts and .arb, say nothing.
_STRUCTURED = {
    "SRT subtitles": ("srt", r"\d+\s+\d+:\d\d:\d\d[,.]\d+ *-->"),
    "WebVTT subtitles": ("vtt sbv", "WEBVTT"),
    "a CAT tool's package, with the XLIFF inside it": ("mqxlz xlz sdlppx wsxz", ""),
    "SubStation subtitles": ("", r"\[Script Info\]"),
    "a gettext PO catalogue": ("po pot", r'(?:#.*+\s++)*+msg(?:id|ctxt) "'),
    "a DOCX or another office document": ("docx docm doc odt xlsx xls ods pptx ppt odp idml epub", ""),
    "a PDF": ("pdf", "%PDF-"),
    "an RTF document": ("rtf", r"\{\\rtf"),
    "an HTML page": ("html htm xhtml", r"(?i:<!doctype html|<html[\s>])"),
    "a TMX memory": ("tmx", r"(?s:<\?xml.*)?<tmx\b"),
    "an XML or SGML file": ("xml sgm sgml resx svg dita tbx", r"<\?xml\s|<!DOCTYPE|<(?:src|ref|tst)set\b|<resources\b"),
    "a JSON file": ("json jsonl ndjson", r'\[?\s*\{\s*"[^"\n]*"\s*:|\[\s*"[^"\n]*"\s*,'),
    "a file of keys and values": ("yml yaml toml properties strings ini", ""),
    "a table": ("csv tsv", ""),
    "a Markdown or LaTeX document": ("md markdown rst tex", r"\\documentclass"),
}
_XLIFF = re.compile(r"(?:\s*<[?!][^<]*>)*\s*<(?:\w+:)?xliff\b")


def input_format(name: str, start: bytes) -> str:
    """`xliff` or `lines`, by the file's name and its first bytes."""
    text = start.decode(json.detect_encoding(start), "ignore").lstrip("\ufeff \t\r\n")
    if _XLIFF.match(text) or format_of(name) == "xliff":
        return "xliff"
    by_content = (kind for kind, (_, begins) in _STRUCTURED.items() if begins and re.match(begins, text))
    by_name = (kind for kind, (endings, _) in _STRUCTURED.items() if "." in name and suffix_of(name) in endings.split())
    if kind := next(by_content, None) or next(by_name, None):
        raise InputError(
            f"{name} is {kind}, which translating line by line would break. Convert it to XLIFF, as any CAT tool or "
            "Okapi's Tikal does. If it really is one sentence a line, pass --input_format lines."
        )
    return "lines"
