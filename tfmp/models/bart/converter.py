"""BART, and mBART-50, which normalises before each block and is told its languages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import tokenizers as library

from tfmp.data.language_codes import MBART_CODE
from tfmp.data.pipeline import PIPELINE_FILE, unigram_pipeline
from tfmp.data.tokenizer import Tokenizers, piece_messages
from tfmp.errors import InputError
from tfmp.models.bart import tokenizer
from tfmp.models.bart.layout import ALL_FIX, BartLayout
from tfmp.models.huggingface import TheirTokenizer, TokenizerConfig, read_file, read_piece_model
from tfmp.models.transformer.config import Transformer

# In the order of their ids, which the public models' files do not state.
_MBART_LANGUAGES = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX "
    "ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN "
    "pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)


class Bart(BartLayout):
    model_type, title, architecture = "bart", "BART", "BartForConditionalGeneration"
    fixed: ClassVar[dict[str, Any]] = ALL_FIX | {"positions": "learned", "embedding_norm": True, "norm": "post"}
    is_trained_on_sentences = False

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        hf = self.read_config(folder)
        tokenizer.require_class(folder, hf, "Bart|Roberta", "BartTokenizer", "Choose a BART with BART's own tokenizer.")
        is_whole = (folder / PIPELINE_FILE).exists()
        return tokenizer.from_pipeline(
            read_file(folder / PIPELINE_FILE) if is_whole else _byte_level(folder), folder, hf
        )

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        yield from super().obstacles(model, tokenizers)
        yield from tokenizer.obstacles(tokenizers, None)

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        adds_space = tokenizers.target.decode(tokenizers.target.encode(["a"])[0]) == " a"
        return tokenizer.write_pipeline(tokenizers, folder, "Bart") | {"add_prefix_space": adds_space}


class MBart(BartLayout):
    model_type, title, architecture = "mbart", "mBART-50", "MBartForConditionalGeneration"
    fixed: ClassVar[dict[str, Any]] = Bart.fixed | {"norm": "pre"}

    def read_tokenizer(self, folder: Path) -> TheirTokenizer:
        hf = self.read_config(folder)
        remedy = "The first mBART, of 25 languages, puts its codes elsewhere. Choose an mBART-50."
        tokenizer.require_class(folder, hf, "MBart50", "MBartTokenizer", remedy)
        if hf.decoder_start_token_id not in (None, hf.eos_token_id):
            raise InputError(
                f"{folder / 'config.json'}: `decoder_start_token_id` is {hf.decoder_start_token_id}, and mBART-50 is "
                f"trained to start from its end token. Make it {hf.eos_token_id}."
            )
        is_whole = (folder / PIPELINE_FILE).exists()
        content = read_file(folder / PIPELINE_FILE) if is_whole else _unigram(folder)
        return tokenizer.from_pipeline(content, folder, hf, MBART_CODE)

    def obstacles(self, model: Transformer, tokenizers: Tokenizers) -> Iterator[str]:
        yield from super().obstacles(model, tokenizers)
        yield from tokenizer.obstacles(tokenizers, MBART_CODE)

    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        return tokenizer.write_pipeline(tokenizers, folder, "MBart50")


def _byte_level(folder: Path) -> bytes:
    paths = [folder / name for name in ("vocab.json", "merges.txt")]
    for path in paths:
        read_file(path)
    try:
        built = library.Tokenizer(library.models.BPE.from_file(*map(str, paths)))
    except Exception as error:  # the library raises no narrower kind
        raise InputError(f"Cannot read {paths[0]} with {paths[1].name} ({error}). Download both again.") from error
    built.pre_tokenizer = library.pre_tokenizers.ByteLevel(
        add_prefix_space=bool(TokenizerConfig.of(folder).add_prefix_space)
    )
    built.decoder = library.decoders.ByteLevel()
    return str(built.to_str()).encode()


def _unigram(folder: Path) -> bytes:
    """fairseq's four signs take the place of SentencePiece's three."""
    model = piece_messages().ModelProto.FromString(read_piece_model(folder / tokenizer.PIECES_FILE))
    last = [*_MBART_LANGUAGES.split(), tokenizer.MASK]
    pieces = [(sign, 0.0) for sign in tokenizer.SIGNS] + [(each.piece, each.score) for each in model.pieces[3:]]
    built = unigram_pipeline(pieces + [(token, 0.0) for token in last], 3, model.normalizer_spec.precompiled_charsmap)
    built.add_special_tokens([*tokenizer.SIGNS, *last])
    return str(built.to_str()).encode()
