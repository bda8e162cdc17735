"""The tokenizers that come from fairseq: each sentence opens with <s>, or with its language's code."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfmp.data.pipeline import PIPELINE_FILE, load_pipeline
from tfmp.data.token_table import is_unused
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.models.bart.layout import BartConfig
from tfmp.models.huggingface import TheirTokenizer, TokenizerConfig, token_table

PIECES_FILE = "sentencepiece.bpe.model"
SIGNS = OPENING, _, _, _ = "<s>", "<pad>", "</s>", "<unk>"  # at these ids
MASK = "<mask>"


def require_class(folder: Path, hf: BartConfig, allowed: str, default: str, remedy: str) -> None:
    """The class decides where the signs go, and the files do not say."""
    name = TokenizerConfig.of(folder).tokenizer_class or hf.tokenizer_class or default
    if not re.fullmatch(f"({allowed})Tokenizer(Fast)?", name):
        raise InputError(f"The `tokenizer_class` of {folder} is {name}, which tfmp does not have. {remedy}")


def from_pipeline(content: bytes, folder: Path, hf: BartConfig, code: str | None = None) -> TheirTokenizer:
    """`code` is the pattern of a language's token."""
    theirs = load_pipeline(content, str(folder / PIPELINE_FILE))
    ids, stated = theirs.get_vocab(), TokenizerConfig.of(folder).added_tokens(folder)
    tokens = {index: token for index, token in stated.items() if token not in ids}
    added = {*tokens.values(), *(token.content for token in theirs.get_added_tokens_decoder().values())}
    tokens |= {index: token for token, index in ids.items()}
    return with_table({PIPELINE_FILE: content}, tokens, added, folder, hf, code)


def with_table(
    files: dict[str, bytes],
    tokens: Mapping[int, str],
    added: Collection[str],
    folder: Path,
    hf: BartConfig,
    code: str | None,
) -> TheirTokenizer:
    # A model that was tuned in fairseq has no row for the mask.
    tokens = {index: token for index, token in sorted(tokens.items()) if token != MASK or index < hf.vocab_size}
    own = [
        token for token in tokens.values() if token in added and token not in (*SIGNS, MASK) and not is_unused(token)
    ]
    languages = tuple(token for token in own if code and re.fullmatch(code, token))
    if code and not languages:
        raise InputError(f"The tokenizer of {folder} has no language codes. Give the one that belongs to this model.")
    start_id = hf.eos_token_id if hf.decoder_start_token_id is None else hf.decoder_start_token_id
    table = token_table(
        tokens,
        hf.vocab_size,
        start_id,
        hf.eos_token_id,
        SIGNS[3],
        [token for token in own if token not in languages],
        folder,
        opening=None if code else OPENING,
        languages=languages or None,
        controls=tuple(token for token in tokens.values() if token in (*SIGNS[:2], MASK)),
    )
    return TheirTokenizer(files, table, table)


def obstacles(tokenizers: Tokenizers, code: str | None) -> Iterator[str]:
    has_its_opening = (
        any(re.fullmatch(code, each) for each in tokenizers.languages) if code else not tokenizers.languages
    )
    if not (tokenizers.opening_length and has_its_opening and tokenizers.source is tokenizers.target):
        yield "a tokenizer that is not its own"


def write_pipeline(tokenizers: Tokenizers, folder: Path, name: str) -> dict[str, Any]:
    """Returns its keys of tokenizer_config.json."""
    (folder / PIPELINE_FILE).write_bytes(tokenizers.target.pipeline_with_ids())
    listed = {"additional_special_tokens": list(tokenizers.languages)} if tokenizers.languages else {}
    return {"tokenizer_class": f"{name}Tokenizer", **listed}
