"""M2M-100, whose tokenizer is SentencePiece with a list of ids, and NLLB-200, whose tokenizer is a tokenizer.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

from tfmp.config.keys import Size
from tfmp.data.language_codes import M2M_CODE, NLLB_CODE
from tfmp.data.pipeline import PIPELINE_FILE
from tfmp.data.token_table import is_unused
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizers
from tfmp.errors import InputError
from tfmp.models.bart import tokenizer
from tfmp.models.bart.layout import ALL_FIX, BartConfig, BartLayout
from tfmp.models.huggingface import (
    TheirTokenizer,
    TokenizerConfig,
    added_token,
    read_file,
    read_json,
    read_piece_model,
    write_json,
)
from tfmp.models.transformer.config import Transformer

# By the tokenizer's `language_codes`. Their ids follow those of vocab.json, in this order.
_LANGUAGES = {
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr "
    "ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps "
    "pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}
_TOKENS = {name: tuple(f"__{code}__" for code in codes.split()) for name, codes in _LANGUAGES.items()}


class _Config(BartConfig):
    vocab_size: Size = 128112
    activation_function: Literal["relu", "gelu", "silu", "swish", "gelu_pytorch_tanh", "gelu_new"] = "relu"
    attention_dropout: float = 0.1
    encoder_layerdrop: float = 0.05
    decoder_layerdrop: float = 0.05
    scale_embedding: bool = True
    pad_token_id: Literal[1] = 1  # the positions count on from it


class M2M100(BartLayout):
    model_type, title, architecture = "m2m_100", "M2M-100 or NLLB-200", "M2M100ForConditionalGeneration"
    fixed: ClassVar[dict[str, Any]] = ALL_FIX | {
        "positions": "m2m_100",
        "embedding_norm": False,
        "norm": "pre",
        "output_bias": False,
    }
    config_class = _Config

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        hf, options = self.read_config(folder), TokenizerConfig.of(folder)
        tokenizer.require_class(
            folder, hf, "Nllb|M2M100", "M2M100Tokenizer", "Choose a model with NLLB's or M2M-100's."
        )
        if (options.tokenizer_class or hf.tokenizer_class or "").startswith("Nllb"):
            if options.legacy_behaviour:
                raise InputError(
                    f"{folder / 'tokenizer_config.json'}: `legacy_behaviour` puts the language's code after the "
                    "sentence, which tfmp does not. If the model was trained as NLLB itself was, make it false."
                )
            return tokenizer.from_pipeline(read_file(folder / PIPELINE_FILE), folder, hf, NLLB_CODE)
        ids = read_json(folder / "vocab.json", dict[str, int])
        added = dict(
            enumerate(_TOKENS[options.language_codes if options.language_codes in _TOKENS else "m2m100"], len(ids))
        )
        known = {*ids, *added.values()}
        added = {index: token for index, token in options.added_tokens(folder).items() if token not in known} | added
        tokens = added | {index: token for token, index in ids.items()}
        files = {SHARED_MODEL: read_piece_model(folder / tokenizer.PIECES_FILE)}
        return tokenizer.with_table(files, tokens, set(added.values()), folder, hf, M2M_CODE)

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        yield from super().obstacles(model, tokenizers)
        side = tokenizers.target
        if found := list(tokenizer.obstacles(tokenizers, NLLB_CODE if side.pipeline else M2M_CODE)):
            yield from found
        elif side.table and not side.pipeline:
            later = side.tokens[side.tokens.index(tokenizers.languages[0]) + len(tokenizers.languages) :]
            if tokenizers.languages not in _TOKENS.values() or not all(
                is_unused(t) or t in side.table.tags for t in later
            ):
                yield "new languages or characters, since its tokenizer there has a fixed list of them"

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        side = tokenizers.target
        if side.pipeline:
            return tokenizer.write_pipeline(tokenizers, folder, "Nllb")
        assert side.model and side.table
        (folder / tokenizer.PIECES_FILE).write_bytes(side.model)
        first = side.tokens.index(tokenizers.languages[0])
        write_json(folder / "vocab.json", {token: index for index, token in enumerate(side.tokens[:first])})
        last = max(map(side.tokens.index, (*tokenizers.languages, *side.table.tags)))
        added = {index: side.tokens[index] for index in range(first, last + 1)}
        return {
            "tokenizer_class": "M2M100Tokenizer",
            "language_codes": next(name for name, tokens in _TOKENS.items() if tokens == tokenizers.languages),
            "added_tokens_decoder": {
                at: added_token(token, token not in side.table.tags) for at, token in added.items()
            },
            "additional_special_tokens": list(tokenizers.languages),
        }
