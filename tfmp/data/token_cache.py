"""Corpora as ids on disk: tokenised once, then memory-mapped."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tfmp.config import Corpus, DataConfig
from tfmp.data.examples import Examples
from tfmp.data.filters import text_hashes
from tfmp.data.identity import corpus_digest, glossary_digest
from tfmp.data.markers import MarkerFinder
from tfmp.data.readers import read_bare_pairs, with_prefix
from tfmp.data.readers.warnings import collecting_warnings
from tfmp.data.tokenized import Part, Sentences, TokenizedCorpus
from tfmp.data.tokenizer import Tokenizer, Tokenizers
from tfmp.files import atomic_directory, cache_root, digest_of, file_lock, file_sha256
from tfmp.logs import log, progress_bar

_FORMAT = 6  # raise it when a reader changes, or the cache keeps the old reading
_CHUNK_PAIRS, _CHUNK_CHARACTERS = 20_000, 2_000_000
_SIDES = ("source", "target")
_ID_FILES = [f"{side}.{part}" for side in _SIDES for part in ("ids", "lengths")]
_FILES = [*_ID_FILES, *(f"{side}.hashes" for side in _SIDES), "marked"]
_SUMMARY = "summary.json"
_SHOWN_CHARACTERS, _MOST_UNKNOWN_CHARACTERS = 12, 40


def tokenize_corpora(data: DataConfig, tokenizers: Tokenizers) -> Path:
    """The training set's folder in the cache, built if it is absent or damaged.

    Each corpus has a folder, so that adding one tokenises no other again. Several are also copied into one, so that
    a batch is one gather from a few open files, however many corpora there are.
    """
    dtype = "uint16" if max(len(tokenizers.source), len(tokenizers.target)) <= 2**16 else "int32"
    recipe = [_FORMAT, tokenizers.digest, data.length_limits if data.truncate else None, data.mask_codes]
    recipe += [data.special_tokens, glossary_digest(data)]
    told = {corpus: for_corpus(tokenizers, corpus, data) for corpus in data.train}
    keys = [
        digest_of([recipe, corpus_digest(corpus, data), told[corpus].told or told[corpus].openings, data.prompt])
        for corpus in data.train
    ]

    def folder_of(corpus: Corpus, key: str) -> Path:
        return _cached(key, dtype, lambda folder: [_tokenize(folder, corpus, data, told[corpus], dtype)])

    if len(keys) == 1:
        return folder_of(data.train[0], keys[0])
    return _cached(digest_of(keys), dtype, lambda folder: _join(folder, map(folder_of, data.train, keys)))


def for_corpus(tokenizers: Tokenizers, corpus: Corpus, data: DataConfig) -> Tokenizers:
    remedy = f"Set `data.{{side}}_language`, or that key on {corpus}"
    return tokenizers.between(corpus.direction(data), remedy)


def open_tokenized(folder: Path) -> TokenizedCorpus:
    summary = json.loads((folder / _SUMMARY).read_text())
    parts = [Part(**part) for part in summary["parts"]]
    kinds = {"ids": summary["dtype"], "lengths": "int32", "hashes": "uint64"}
    source, target = (
        Sentences(*(_map(folder / f"{side}.{name}", kind) for name, kind in kinds.items())) for side in _SIDES
    )
    return TokenizedCorpus(source, target, tuple(parts), _map(folder / "marked", "bool"))


def _cached(key: str, dtype: str, write: Callable[[Path], list[Part]]) -> Path:
    folder = cache_root() / "tokens" / key
    with file_lock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            if folder.exists():
                log.warning(f"The token cache {folder} is damaged; building it again.")
            with atomic_directory(folder) as partial:
                summary = {"dtype": dtype, "parts": list(map(asdict, write(partial)))}
                checksum = digest_of([summary, _digest_of(partial, _FILES)])
                (partial / _SUMMARY).write_text(json.dumps(summary | {"checksum": checksum}))
    return folder


def _map(path: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _is_whole(folder: Path) -> bool:
    try:
        summary = dict(json.loads((folder / _SUMMARY).read_text()))
        return bool(summary.pop("checksum") == digest_of([summary, _digest_of(folder, _FILES)]))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _digest_of(folder: Path, names: list[str]) -> str:
    return digest_of([file_sha256(folder / name) for name in names])


def _join(folder: Path, corpora: Iterable[Path]) -> list[Part]:
    parts: list[Part] = []
    for corpus in corpora:
        parts += open_tokenized(corpus).parts
        for name in _FILES:
            with (corpus / name).open("rb") as source, (folder / name).open("ab") as joined:
                shutil.copyfileobj(source, joined)
    return parts


def _tokenize(folder: Path, corpus: Corpus, data: DataConfig, tokenizers: Tokenizers, dtype: str) -> Part:
    part = Part(prefix=corpus.source_prefix or "")
    part.prefix_tokens = len(tokenizers.source.encode([part.prefix.strip()])[0])
    part.prefix_tokens += len(tokenizers.finish_source([])) if tokenizers.told else 0
    markers, examples = MarkerFinder(), Examples(corpus, data, tokenizers)
    encoders = ((tokenizers.source, tokenizers.finish_sources), (tokenizers.target, tokenizers.finish_targets))
    with ExitStack() as stack:
        streams = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        advance = stack.enter_context(progress_bar("Tokenising"))
        warnings = stack.enter_context(collecting_warnings())
        for bare in in_chunks(read_bare_pairs(corpus, data)):
            chunk = [with_prefix(examples.of(pair), part.prefix) for pair in bare]
            markers.add(bare)
            is_cut = np.zeros(len(chunk), bool)
            for index, (side, (tokenizer, finish)) in enumerate(zip(_SIDES, encoders, strict=True)):
                lines = [pair[index] for pair in chunk]
                encoded = tokenizer.encode(lines)
                if side == "target":
                    _count_alterations(part, lines, tokenizer.decode_all(encoded))
                _note_unknown_characters(part, tokenizer, lines, encoded)
                if data.truncate:
                    (word,) = tokenizer.encode(["a"])
                    room = max(1, data.length_limits[index] - (len(finish([word])[0]) - len(word)))
                    is_cut |= np.array([len(ids) > room for ids in encoded])
                    encoded = [tokenizer.cut(ids, room) for ids in encoded]
                streams[f"{side}.hashes"].write(text_hashes(pair[index] for pair in bare).tobytes())
                sentences = Sentences.from_lists([a and b for a, b in zip(encoded, finish(encoded), strict=True)])
                counts = np.bincount(sentences.ids, minlength=len(tokenizer))
                part.pieces += len(sentences.ids)
                part.unknown_pieces += sum(ids.count(tokenizer.unknown_id) for ids in encoded)
                part.byte_pieces += int(counts[tokenizer.byte_ids].sum())
                streams[f"{side}.ids"].write(sentences.ids.astype(dtype).tobytes())
                streams[f"{side}.lengths"].write(sentences.lengths.tobytes())
            part.pairs, part.truncated = part.pairs + len(chunk), part.truncated + int(is_cut.sum())
            advance(len(chunk))
    sources, targets = (_map(folder / f"{side}.hashes", "uint64") for side in _SIDES)
    markers.found(sources, targets).tofile(folder / "marked")
    part.remember_warnings(warnings, corpus)
    part.with_terms = examples.marked_pairs
    part.digest = _digest_of(folder, _ID_FILES)
    return part


def in_chunks(pairs: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    """Of bounded memory, however long the lines are."""
    chunk, characters = [], 0
    for pair in pairs:
        chunk.append(pair)
        characters += len(pair[0]) + len(pair[1])
        if len(chunk) == _CHUNK_PAIRS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _note_unknown_characters(part: Part, tokenizer: Tokenizer, lines: list[str], encoded: list[list[int]]) -> None:
    """A list of words lacks words, and not characters."""
    if tokenizer.has_pieces and not tokenizer.byte_ids and len(part.unknown_characters) < _MOST_UNKNOWN_CHARACTERS:
        spoilt = [line for line, ids in zip(lines, encoded, strict=True) if tokenizer.unknown_id in ids]
        found = sorted(set("".join(spoilt)) - set(part.unknown_characters))
        unknown = [
            each for each, ids in zip(found, tokenizer.encode(found), strict=True) if tokenizer.unknown_id in ids
        ]
        part.unknown_characters = (part.unknown_characters + "".join(unknown))[:_MOST_UNKNOWN_CHARACTERS]


def _count_alterations(part: Part, lines: Iterable[str], decoded: list[str]) -> None:
    for number, (line, back) in enumerate(zip(lines, decoded, strict=True), part.pairs + 1):
        if line != back and line.strip():
            part.altered_targets += 1
            # A changed run of spaces is the example only until a line loses more than that.
            is_spacing = line.split() == back.split()
            if not part.first_alteration or (part.alters_spaces_only and not is_spacing):
                part.alters_spaces_only = is_spacing
                if not is_spacing:
                    line, back = " ".join(line.split()), " ".join(back.split())
                same = len(os.path.commonprefix([line, back]))  # noqa: RUF071 (these are no paths)
                shown = slice(max(0, same - _SHOWN_CHARACTERS), same + _SHOWN_CHARACTERS)
                part.first_alteration = f"In pair {number:,}, {line[shown]!r} becomes {back[shown]!r}"
