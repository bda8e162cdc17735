"""Sentence pairs from every kind of corpus."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from tfmp.config import Corpus, DataConfig
from tfmp.config.formats import format_of, refusal_of_format
from tfmp.data.demo import demo_pairs
from tfmp.data.readers.json_records import read_json
from tfmp.data.readers.lines import read_lines
from tfmp.data.readers.opening import File
from tfmp.data.readers.parquet import read_parquet
from tfmp.data.readers.records import DROPPED
from tfmp.data.readers.shards import OpenArchives, packed_format, unpacked_files, without_copies
from tfmp.data.readers.sides import Sides
from tfmp.data.readers.table import read_rows
from tfmp.data.readers.tfds import read_tfds
from tfmp.data.readers.two_files import matched_files, read_two_files, sides_by_name
from tfmp.data.readers.workbook import read_workbook
from tfmp.data.readers.xml_formats import read_xml
from tfmp.errors import InputError

_READERS = {"parquet": read_parquet, "xlsx": read_workbook}
_READERS |= dict.fromkeys(("json", "jsonl"), read_json)


def read_pairs(corpus: Corpus, data: DataConfig) -> Iterator[tuple[str, str]]:
    """Every pair in file order, blank ones too, in the direction of training and with its prefix. Downloads nothing."""
    return (with_prefix(pair, corpus.source_prefix) for pair in read_bare_pairs(corpus, data))


def with_prefix(pair: tuple[str, str], prefix: str | None) -> tuple[str, str]:
    return (prefix + pair[0], pair[1]) if prefix and pair[0].strip() else pair


def read_bare_pairs(corpus: Corpus, data: DataConfig) -> Iterator[tuple[str, str]]:
    """Without the prefix."""
    pairs = _as_stored(corpus, data)
    return (pair if pair is DROPPED else pair[::-1] for pair in pairs) if corpus.reverse else pairs


def _as_stored(corpus: Corpus, data: DataConfig) -> Iterator[tuple[str, str]]:
    sides = Sides.of(corpus, data)
    with closing(OpenArchives()) as archives:

        def files_of(path: Path) -> list[File]:
            return unpacked_files(path, corpus, corpus in data.train, archives)

        groups: Sequence[tuple[File, ...]] = ()
        if corpus.source and corpus.target:
            groups = matched_files(files_of(corpus.source), files_of(corpus.target), corpus)
        elif corpus.path:
            files = files_of(corpus.path)
            groups = (not corpus.format and sides_by_name(files, sides, corpus.path)) or [(file,) for file in files]
        else:
            yield from read_tfds(corpus, data) if corpus.tfds else demo_pairs(corpus.split or "train")
        for file, *other in without_copies(groups):
            yield from (
                read_two_files(file, other[0], corpus.encoding)
                if other
                else _read_file(file, corpus, sides, data.mask_codes)
            )


def _read_file(file: File, corpus: Corpus, sides: Sides, keeps_formatting: bool) -> Iterator[tuple[str, str]]:
    kind = packed_format(file) or corpus.format or format_of(file.name)
    if kind is None:
        remedy = "shows no format in its name. Add `format` beside `path`, or leave it out with `members`."
        raise InputError(f"{file} {refusal_of_format(file.name) or remedy}")
    if kind in ("tsv", "csv"):
        return read_rows(read_lines(file, corpus.encoding), file, corpus, sides, is_csv=kind == "csv")
    if kind in ("tmx", "xliff", "wmt_xml"):
        return read_xml(file, corpus, sides, keeps_formatting)
    return _READERS[kind](file, corpus, sides)
