"""T5's tokenizer, which `transformers` saves as a SentencePiece model, as tokenizer.json, or as both.

A run always holds it as a SentencePiece model, since a SavedModel can run no other.
"""

import base64
import binascii
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import tokenizers as library

from tfmp.data.pipeline import PIPELINE_FILE, unigram_pipeline
from tfmp.data.token_table import is_unused
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizer, Tokenizers, load_piece_model, piece_messages
from tfmp.errors import InputError
from tfmp.models.huggingface import (
    AddedToken,
    HuggingFaceFile,
    TheirTokenizer,
    TokenizerConfig,
    read_json,
    read_piece_model,
    token_table,
)

_SIGNS = ["<pad>", "</s>", "<unk>"]  # at the ids that `transformers` takes for granted
_SENTINEL = re.compile(r"<extra_id_\d+>")


class _Unigram(HuggingFaceFile):
    type: Literal["Unigram"] = "Unigram"
    vocab: list[tuple[str, float]]
    byte_fallback: Literal[False] = False


class _Normalizer(HuggingFaceFile):
    """`Strip` and `Replace` stand for SentencePiece's own treatment of spaces."""

    type: Literal["Sequence", "Precompiled", "Strip", "Replace"]
    normalizers: tuple["_Normalizer", ...] = ()
    precompiled_charsmap: str | None = None
    pattern: dict[Literal["Regex"], Literal[" {2,}"]] | None = None

    def rules(self) -> str:
        return self.precompiled_charsmap or "".join(step.rules() for step in self.normalizers)


class _Numbered(AddedToken):
    id: int


class _TokenizerFile(HuggingFaceFile):
    model: _Unigram
    normalizer: _Normalizer | None = None
    added_tokens: tuple[_Numbered, ...] = ()


def read(folder: Path, size: int, start_id: int, end_id: int) -> TheirTokenizer:
    """From tokenizer.json where there is one, as `transformers` does."""
    options = TokenizerConfig.of(folder)
    signs, added = options.signs(), options.added_tokens(folder)
    if (path := folder / "tokenizer.json").exists():
        hf = read_json(path, _TokenizerFile)
        added |= {token.id: token.content for token in hf.added_tokens}
        pieces = [piece for piece, _ in hf.model.vocab]
        content = _piece_model(hf, signs, set(added.values()) - set(signs), path)
    else:
        content = read_piece_model(folder / "spiece.model")
        pieces = [piece.piece for piece in piece_messages().ModelProto.FromString(content).pieces]
        added = {
            len(pieces) + n: f"<extra_id_{options.extra_ids - 1 - n}>" for n in range(min(size, options.extra_ids))
        } | added
    tags = [token for token in added.values() if token not in signs and not is_unused(token)]
    table = token_table(dict(enumerate(pieces)) | added, size, start_id, end_id, signs[0], tags, folder)
    return TheirTokenizer({SHARED_MODEL: content}, table, table)


def _piece_model(hf: _TokenizerFile, signs: list[str], added: set[str], path: Path) -> bytes:
    model = piece_messages().ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.unk_piece = model.trainer_spec.UNIGRAM, signs[0]
    for piece, score in hf.model.vocab:
        if piece not in added:
            kind = "UNKNOWN" if piece == signs[0] else "CONTROL" if piece in signs else "NORMAL"
            model.pieces.add(piece=piece, score=score, type=kind)
    try:
        model.normalizer_spec.precompiled_charsmap = base64.b64decode(
            hf.normalizer.rules() if hf.normalizer else "", validate=True
        )
        load_piece_model(content := bytes(model.SerializeToString()), "")
    except (binascii.Error, ValueError, InputError) as error:
        raise InputError(f"{path} has pieces or rules that SentencePiece cannot load. Download it again.") from error
    return content


def obstacles(tokenizers: Tokenizers) -> Iterator[str]:
    side = tokenizers.target
    model = piece_messages().ModelProto.FromString(side.model or b"")
    is_unigram = model.trainer_spec.model_type == model.trainer_spec.UNIGRAM
    is_usual = side.tokens[:3] == _SIGNS and is_unigram and not side.byte_ids
    if tokenizers.source is not side or not is_usual or not model.normalizer_spec.remove_extra_whitespaces:
        yield "any tokenizer but one unigram model without byte fallback, whose first ids are <pad>, </s> and <unk>"


def write(side: Tokenizer, folder: Path) -> dict[str, Any]:
    assert side.model is not None
    model, tokens = piece_messages().ModelProto.FromString(side.model), list(side.tokens)
    while is_unused(tokens[-1]):
        tokens.pop()
    scores, tags = {piece.piece: piece.score for piece in model.pieces}, side.table.tags if side.table else ()
    pieces = [(token, scores.get(token, 0.0)) for token in tokens]
    built = unigram_pipeline(pieces, side.unknown_id, model.normalizer_spec.precompiled_charsmap)
    built.post_processor = library.processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", side.end_id)])
    for token in (token for token in tokens if token in _SIGNS or token in tags or token not in scores):
        # A tag that was added for fine-tuning is text, which decoding must keep.
        is_special = token in _SIGNS or bool(_SENTINEL.fullmatch(token)) or is_unused(token)
        built.add_tokens([library.AddedToken(token, special=is_special, normalized=False)])
    (folder / PIPELINE_FILE).write_text(built.to_str(), encoding="utf-8")
    if list(scores) == tokens[: len(scores)]:  # not once it is extended, as its new ids follow the sentinels
        (folder / "spiece.model").write_bytes(side.model)
    sentinels = [token for token in tokens if _SENTINEL.fullmatch(token)]
    return {"tokenizer_class": "T5Tokenizer", "extra_ids": len(sentinels), "additional_special_tokens": sentinels[::-1]}
