"""Pairs from JSON objects, flat or under `translation` as Hugging Face keeps them."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tfmp.config import Corpus
from tfmp.data.readers.json_values import json_values
from tfmp.data.readers.lines import decode_chunks
from tfmp.data.readers.opening import File, open_bytes
from tfmp.data.readers.records import BadRecords, one_line
from tfmp.data.readers.sides import BadRecordError, Sides
from tfmp.errors import InputError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_json(file: File, corpus: Corpus, sides: Sides) -> Iterator[tuple[str, str]]:
    with open_bytes(file) as stream:
        values = json_values(decode_chunks(stream, str(file), corpus.encoding), str(file))
        yield from read_records(values, file, corpus, sides)


def read_records(
    records: Iterable[tuple[int, Any]], file: File, corpus: Corpus, sides: Sides
) -> Iterator[tuple[str, str]]:
    """Each comes with its line or its row."""
    bad = BadRecords(file, corpus)
    for number, (line, record) in enumerate(records):
        try:
            pair = _pair(record, sides)
        except BadRecordError as error:
            if number == 0 and not corpus.skip_bad_rows:  # likely all of them, so skipping is no remedy
                raise InputError(f"{file}:{line}: {error}") from error
            pair = bad.skip(line, error)
        yield pair
    bad.report()


def _pair(record: Any, sides: Sides) -> tuple[str, str]:
    if not isinstance(record, dict):
        raise BadRecordError('a record must be an object. Write each pair as {"en": "...", "de": "..."}.')
    for key, value in record.items():
        if key.strip().casefold() == "translation" and (inner := _by_language(value)) is not None:
            # An outer `id` must not pass for Indonesian, so the outer keys count only when asked for.
            record = record | inner if sides.are_columns else inner
            break
    source, target, language_keys = _keys(tuple(record), sides)
    pair = _text(record, source), _text(record, target)
    return sides.in_order(pair, [record[key] for key in language_keys]) if language_keys else pair


def _by_language(value: Any) -> dict[str, Any] | None:
    """Parquet gives a map as a list of pairs, and a set of varying languages is two lists."""
    if isinstance(value, list) and value and all(isinstance(each, tuple) for each in value):
        return {str(language): text for language, text in value}
    if not isinstance(value, dict):
        return None
    languages, texts = value.get("language"), value.get("translation")
    if isinstance(languages, list) and isinstance(texts, list) and len(languages) == len(texts):
        return dict(zip(map(str, languages), texts, strict=True))
    return value


@functools.lru_cache(maxsize=64)
def _keys(keys: tuple[str, ...], sides: Sides) -> tuple[str, str, list[str]]:
    """Of the two sides, and of their languages where the record states those."""
    if found := sides.by_name(keys):
        return keys[found[0]], keys[found[1]], []
    if not (found := sides.by_role(keys)):
        raise BadRecordError(sides.not_among(keys, "keys"))
    return keys[found[0]], keys[found[1]], [keys[index] for index in sides.language_fields(keys) or ()]


def _text(record: dict[str, Any], key: str) -> str:
    value = record[key]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise BadRecordError(f"{key!r} holds {value!r:.40}, and not text. Give each record one sentence a side.")
    if found := _NOT_TEXT.search(value):
        raise BadRecordError(f"{key!r} holds \\u{ord(found[0]):04x}, which is no character of text. Remove it.")
    return one_line(value)
