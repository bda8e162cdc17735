"""Marian: BART's layout with fixed positions, and a SentencePiece model for each side."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tfmp.config.keys import Size
from tfmp.data.token_table import TokenTable
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizer, Tokenizers
from tfmp.errors import InputError
from tfmp.kernels.sinusoids import position_table
from tfmp.models.bart.layout import ALL_FIX, STACKS, BartConfig, BartLayout
from tfmp.models.huggingface import (
    Stored,
    StoredTensor,
    TheirTokenizer,
    TokenizerConfig,
    added_token,
    read_json,
    read_piece_model,
    token_table,
    write_json,
)
from tfmp.models.transformer.config import Transformer

_SIDES = ("source", "target")


class _Config(BartConfig):
    vocab_size: Size = 58101
    decoder_vocab_size: Size | None = None
    decoder_start_token_id: int = 58100
    eos_token_id: int = 0


class Marian(BartLayout):
    model_type, title, architecture = "marian", "Marian", "MarianMTModel"
    fixed: ClassVar[dict[str, Any]] = ALL_FIX | {"positions": "marian", "embedding_norm": False, "norm": "post"}
    config_class = _Config

    def hf_settings(self, model: Transformer, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        return super().hf_settings(model, tokenizers, max_length) | {
            "decoder_vocab_size": len(tokenizers.target),
            "share_encoder_decoder_embeddings": not model.has_source_table,
            "forced_eos_token_id": tokenizers.target.end_id,
        }

    def unused(self, model: Transformer, weights: Stored) -> list[str]:
        """A position table counts only if it is the usual one, to within the rounding of 16 bits."""

        def is_usual(table: StoredTensor) -> bool:
            if table.shape[1:] != (model.hidden_size,):
                return False
            return np.allclose(table.whole(), position_table(table.shape[0], model.hidden_size, "marian"), atol=2**-8)

        positions = (f"model.{stack}.embed_positions.weight" for stack in STACKS)
        return [name for name in positions if name in weights and is_usual(weights[name])] + super().unused(
            model, weights
        )

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        yield from super().obstacles(model, tokenizers)
        if tokenizers.opening_length:
            yield "a token that opens each sentence"
        source, target = tokenizers.source, tokenizers.target
        if source.end_id != target.end_id or source.tokens[source.unknown_id] != target.tokens[target.unknown_id]:
            yield "an end or unknown token that differs between the sides"
        for tag in _tags_of(source):
            if not _is_language_code(tag) and not _has_one_id(tag, tokenizers):
                yield f"the special token {tag}, whose id differs between the sides"
        if source.table is None and (code := next(filter(_is_language_code, source.tokens), None)):
            yield f"the special token {code}, which it would split as a language code"

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        hf, options = read_json(folder / "config.json", _Config), TokenizerConfig.of(folder)
        signs, added = options.signs(), options.added_tokens(folder)
        target_size = hf.vocab_size if hf.share_encoder_decoder_embeddings else hf.decoder_vocab_size
        sides: list[TokenTable] = []
        for name, size in (
            ("vocab.json", hf.vocab_size),
            ("target_vocab.json" if options.separate_vocabs else "vocab.json", target_size or hf.vocab_size),
        ):
            ids = read_json(folder / name, dict[str, int])
            tokens = {index: token for token, index in ids.items()}
            if len(tokens) < len(ids):
                raise InputError(f"{folder / name} gives two tokens the same id. Download it again.")
            tokens |= {index: token for index, token in added.items() if token not in ids and index not in tokens}
            known = set(tokens.values())
            tags = [token for token in ids if _is_language_code(token)]
            tags += [token for token in added.values() if token in known and token not in (*signs, *tags)]
            # A source has no start token. With a vocabulary of its own, the target's id would name an ordinary token.
            is_own = not sides and (options.separate_vocabs or size != (target_size or size))
            start_id = hf.eos_token_id if is_own else hf.decoder_start_token_id
            sides.append(token_table(tokens, size, start_id, hf.eos_token_id, signs[0], tags, folder))
        models = {f"{side}.{SHARED_MODEL}": read_piece_model(folder / f"{side}.spm") for side in _SIDES}
        return TheirTokenizer(models, *sides)

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        source, target = tokenizers.source, tokenizers.target
        for name, side in zip(_SIDES, (source, target), strict=True):
            assert side.model is not None
            (folder / f"{name}.spm").write_bytes(side.model)
        write_json(folder / "vocab.json", _ids_of(source))
        if are_separate := source.tokens != target.tokens:
            write_json(folder / "target_vocab.json", _ids_of(target))
        tags = [tag for tag in _tags_of(source) if _has_one_id(tag, tokenizers)]
        return {
            "tokenizer_class": "MarianTokenizer",
            "separate_vocabs": are_separate,
            "added_tokens_decoder": {source.tokens.index(tag): added_token(tag, False) for tag in tags},
        }


def _is_language_code(token: str) -> bool:
    """Such as >>deu<<, with which a source tells a multilingual model its target language."""
    return len(token) > 4 and token.startswith(">>") and token.endswith("<<")


def _ids_of(side: Tokenizer) -> dict[str, int]:
    return {token: index for index, token in enumerate(side.tokens)}


def _tags_of(side: Tokenizer) -> tuple[str, ...]:
    return side.table.tags if side.table else ()


def _has_one_id(tag: str, tokenizers: Tokenizers) -> bool:
    """`transformers` gives an added token the same id on both sides."""
    index = tokenizers.source.tokens.index(tag)
    return tokenizers.target.tokens[index : index + 1] == [tag]
