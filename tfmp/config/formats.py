"""What a corpus file's name says about its format."""

import re
from pathlib import PurePath

_FORMAT_OF_SUFFIX = {"txt": "tsv", "tab": "tsv", "ndjson": "jsonl", "xml": "tmx", "xlsm": "xlsx", "pq": "parquet"}
_FORMAT_OF_SUFFIX |= dict.fromkeys(("xlf", "xliff", "sdlxliff", "mqxliff", "mxliff"), "xliff")
_FORMAT_OF_SUFFIX |= {name: name for name in ("tsv", "csv", "json", "jsonl", "tmx", "parquet", "xlsx")}
_ARCHIVES = ("zip", "tar", "tgz", "txz", "tbz", "tbz2", "tzst")
_UNSUPPORTED = {
    "a 7-Zip, RAR or LZ4 archive. Unpack it": ("7z", "rar", "lz4"),
    "a workbook in an older or another format. Save it as .xlsx": ("xls", "xlsb", "ods", "numbers"),
    "a document, and not aligned sentences. Align it, and export the pairs as TMX": (
        "doc",
        "docx",
        "odt",
        "pdf",
        "rtf",
    ),
    "an Arrow file. Save it as Parquet": ("arrow", "feather"),
    "a gettext catalogue. Convert it to XLIFF or TMX": ("po", "mo"),
    "a termbase. Export it as CSV or XLSX": ("tbx", "sdltb"),
    "a Trados memory or a database. Export it as TMX": ("sdltm", "sqlite", "db"),
    "one side of a test set in SGML. Give both files, as `source` and `target`": ("sgm", "sgml"),
}


def without_compression(name: str) -> str:
    return re.sub(r"(\.(gz|xz|bz2|zstd?))+$", "", name, flags=re.IGNORECASE)


def format_of(name: str) -> str | None:
    return _FORMAT_OF_SUFFIX.get(suffix_of(name))


def is_archive(name: str) -> bool:
    return suffix_of(name) in _ARCHIVES


def is_glob(path: PurePath) -> bool:
    return bool(re.search(r"[*?\[]", str(path)))


def refusal_of_format(name: str) -> str | None:
    """What follows the file's name in a message, for a format that is known and cannot be read."""
    return next((f"is {what}." for what, suffixes in _UNSUPPORTED.items() if suffix_of(name) in suffixes), None)


def suffix_of(name: str) -> str:
    return without_compression(name).lower().rpartition(".")[2]
