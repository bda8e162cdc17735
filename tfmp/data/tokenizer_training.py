"""Trains a SentencePiece model on the training text, once for each corpus and setting."""

import io
import os
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from tfmp.config import DataConfig
from tfmp.data.identity import corpus_digest
from tfmp.data.readers import read_pairs
from tfmp.data.readers.warnings import collecting_warnings
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizer, Tokenizers, given_tokenizer_paths, read_tokenizer_files
from tfmp.errors import InputError
from tfmp.files import cache_root, digest_of, file_lock, write_atomically
from tfmp.logs import log, progress_bar

# These bound the trainer's memory; more text hardly changes the pieces.
_SAMPLE_SENTENCES, _SAMPLE_CHARACTERS, _SENTENCE_CHARACTERS = 1_000_000, 150_000_000, 1000
_LARGE_ALPHABET = 1000
BYTE_PIECES = 256
_ROOMY_VOCABULARY = 4096  # from here on, sentences are hardly longer for the room that the bytes take
_LENGTH_SAMPLE, _TOLERATED_LOSS = 10_000, 0.01
_NORMALIZATIONS: dict[str, dict[str, Any]] = {
    "none": {
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    },
    "nfkc": {"normalization_rule_name": "nmt_nfkc"},
}


class _TooFewPiecesError(InputError):
    pass


def tokenizers_for(data: DataConfig) -> Tokenizers:
    """The tokenizers that the config gives, or else one trained for both sides."""
    if given := given_tokenizer_paths(data):
        return Tokenizers(read_tokenizer_files(given), data.source_end_token)
    recipe = [data.vocab_size, data.sentencepiece_type, data.normalization, data.byte_fallback, data.special_tokens]
    length = data.max_length if data.vocab_size < _ROOMY_VOCABULARY else None
    key = digest_of([[corpus_digest(corpus, data) for corpus in data.train], recipe, length])
    path = cache_root() / "tokenizers" / f"{key}.model"
    with file_lock(path.with_suffix(".lock")):
        if not _is_whole(path):
            write_atomically(path, _train_with_room_for_bytes(_sample(data), data))
    tokenizers = Tokenizers(read_tokenizer_files({SHARED_MODEL: path}), data.source_end_token)
    if (size := len(tokenizers.source)) < data.vocab_size:
        log.warning(
            f"The text gives only {size:,} pieces, so that is the vocabulary's size, "
            f"not `data.vocab_size` ({data.vocab_size:,})."
        )
    elif size > data.vocab_size:
        log.warning(
            f"`data.vocab_size` ({data.vocab_size:,}) is too small to spare {BYTE_PIECES} pieces for byte fallback, "
            f"so they are added, and the vocabulary has {size:,}. Set `data.byte_fallback: false` to go without them."
        )
    return tokenizers


def _is_whole(path: Path) -> bool:
    try:
        read_tokenizer_files({SHARED_MODEL: path})
    except InputError:
        if path.exists():
            log.warning(f"The cached tokenizer {path} is damaged; training it again.")
        return False
    return True


def _sample(data: DataConfig) -> list[str]:
    """A uniform sample of both sides, the same for the same text."""
    generator = random.Random(0)
    sample: list[str] = []
    most, characters = _SAMPLE_SENTENCES, 0
    # The readers' doubts are told when the corpus is tokenised.
    with progress_bar("Reading text for SentencePiece") as advance, collecting_warnings():
        for seen, sentence in enumerate(_sentences(data), 1):
            if len(sample) < most:
                sample.append(sentence)
                characters += len(sentence)
            elif (slot := int(generator.random() * seen)) < most:
                characters += len(sentence) - len(sample[slot])
                sample[slot] = sentence
            while characters > _SAMPLE_CHARACTERS:
                slot = int(generator.random() * len(sample))
                sample[slot], sample[-1] = sample[-1], sample[slot]
                characters -= len(sample.pop())
                most = len(sample)
            if seen % 10_000 == 0:
                advance(10_000)
    if not sample:
        raise InputError(f"There is no text in {', '.join(map(str, data.train))}. Check `data.train`.")
    return sample


def _sentences(data: DataConfig) -> Iterator[str]:
    for corpus in data.train:
        for pair in read_pairs(corpus, data):
            yield from (sentence[:_SENTENCE_CHARACTERS] for sentence in pair if sentence.strip())


def _train_with_room_for_bytes(sentences: list[str], data: DataConfig) -> bytes:
    """The byte pieces count towards `vocab_size`, unless they do not fit, or make sentences too long to train on."""
    if data.byte_fallback is False:
        return _train(sentences, data, 0)
    try:
        within = _train(sentences, data, 0)
    except _TooFewPiecesError:
        return _train(sentences, data, BYTE_PIECES)
    if data.vocab_size >= _ROOMY_VOCABULARY or (lost := _share_too_long(within, sentences, data)) <= _TOLERATED_LOSS:
        return within
    beyond = _train(sentences, data, BYTE_PIECES)
    return beyond if lost - _share_too_long(beyond, sentences, data) > _TOLERATED_LOSS else within


def _share_too_long(model: bytes, sentences: list[str], data: DataConfig) -> float:
    encoded = Tokenizer(model, None).encode(random.Random(0).sample(sentences, min(len(sentences), _LENGTH_SAMPLE)))
    return sum(len(ids) >= data.max_length for ids in encoded) / len(encoded)


def _train(sentences: list[str], data: DataConfig, extra_pieces: int) -> bytes:
    has_bytes = data.byte_fallback is not False
    options = _NORMALIZATIONS[data.normalization or "none"]
    if data.special_tokens:
        options = options | {"user_defined_symbols": list(data.special_tokens)}
    is_seen = np.zeros(sys.maxunicode + 1, bool)  # a set of the characters takes ten times as long
    for start in range(0, len(sentences), 10_000):
        is_seen[np.frombuffer("".join(sentences[start : start + 10_000]).encode("utf-32-le"), np.uint32)] = True
    model = io.BytesIO()
    try:
        with progress_bar("Training SentencePiece"):
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type=data.sentencepiece_type,
                vocab_size=data.vocab_size + extra_pieces,
                hard_vocab_limit=False,
                character_coverage=0.9999 if is_seen.sum() > _LARGE_ALPHABET else 1.0,
                pad_id=0,
                bos_id=1,
                eos_id=2,
                unk_id=3,
                num_threads=min(os.cpu_count() or 1, 16),
                minloglevel=2,
                byte_fallback=has_bytes,
                **options,
            )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        least = int(needed[1]) if needed else is_seen.sum() + len(data.special_tokens) + 5 + BYTE_PIECES * has_bytes
        if data.vocab_size + extra_pieces < least:
            raise _TooFewPiecesError(
                f"`data.vocab_size` ({data.vocab_size:,}) cannot hold the characters of this text. "
                f"Set it to at least {least - extra_pieces}."
            ) from error
        raise InputError(
            f"SentencePiece found nothing to learn in {', '.join(map(str, data.train))} "
            f"({str(error).strip()[-120:]}). Check the text, or give `data.sentencepiece_model`."
        ) from error
    return model.getvalue()
