"""Writes a folder that `transformers` loads, for a model of one of its families."""

from pathlib import Path
from typing import Any

from tfmp.checkpoints.store import Arrays, write_arrays
from tfmp.checkpoints.trained import Trained
from tfmp.config import DecodingConfig
from tfmp.data.language_codes import code_in, language_token
from tfmp.errors import InputError
from tfmp.logs import log
from tfmp.models.huggingface import Converter, all_converters, write_json

_PADDING = "<pad>"
_USUAL_LENGTH = 512


def export_huggingface(trained: Trained, folder: Path) -> None:
    config, tokenizers, target = trained.config, trained.tokenizers, trained.tokenizers.target
    converter, longest = (
        converter_for(trained),
        max(config.model.max_positions or _USUAL_LENGTH, config.data.max_length),
    )
    ids = {
        "decoder_start_token_id": target.start_id,
        "eos_token_id": target.end_id,
        "pad_token_id": target.tokens.index(_PADDING),
    }
    settings = converter.hf_settings(config.model, tokenizers, longest)
    header: dict[str, Any] = {
        "model_type": converter.model_type,
        "architectures": [converter.architecture],
        "is_encoder_decoder": True,
    }
    if prefix := config.decoding.source_prefix:
        header["prefix"] = prefix
        log.info(f"The tokenizer of `transformers` adds no prefix, so put {prefix!r} before each source yourself.")
    write_json(folder / "config.json", header | ids | settings)

    search = _generation_settings(config.decoding, longest, tokenizers.opening_length)
    told = {
        key: language_token(name, tokenizers.languages)
        for key, name in zip(("src_lang", "tgt_lang"), config.languages, strict=True)
        if name and tokenizers.languages
    }
    if opening := told.get("tgt_lang") or (target.table and target.table.opening):
        search["forced_bos_token_id"] = target.tokens.index(opening)
    if target.banned_ids:
        search["bad_words_ids"] = [[index] for index in target.banned_ids]
    write_json(folder / "generation_config.json", ids | search)

    signs = {
        "unk_token": target.tokens[target.unknown_id],
        "eos_token": target.tokens[target.end_id],
        "pad_token": _PADDING,
    }
    languages = dict(zip(("source_lang", "target_lang"), config.languages, strict=True))
    languages |= {key: code_in(token) for key, token in told.items()}
    options = {"model_max_length": longest, "clean_up_tokenization_spaces": False}
    write_json(
        folder / "tokenizer_config.json", converter.write_tokenizer(tokenizers, folder) | signs | languages | options
    )
    _write_weights(trained, converter, settings["tie_word_embeddings"], folder / "model.safetensors")


def _generation_settings(ours: DecodingConfig, longest: int, opening: int) -> dict[str, Any]:
    search: dict[str, Any] = {"num_beams": 1 if ours.is_sampling else ours.beam_size}
    search["max_length"] = ours.max_output_length + opening + 2 if ours.max_output_length else longest  # start and end
    if ours.is_sampling:  # `transformers` keeps the 50 likeliest tokens unless it is told 0
        search |= {"do_sample": True, "top_k": ours.sampling_topk or 0, "top_p": ours.sampling_topp or 1.0}
        search["temperature"] = ours.sampling_temperature or 1.0
    elif ours.beam_size > 1:
        search["length_penalty"] = ours.length_penalty
        search |= {"early_stopping": True} if ours.early_stop else {}
    return search | ({"renormalize_logits": True} if ours.renormalize_logits else {})


def converter_for(trained: Trained) -> Converter[Any]:
    model, tokenizers = trained.config.model, trained.tokenizers
    if not (candidates := [each for each in all_converters().values() if each.fixed["type"] == model.type]):
        raise InputError(
            f"`transformers` has no `model.type: {model.type}`. Export it with --format keras or saved_model."
        )
    obstacles = {
        converter: [
            *(
                f"`model.{key}: {str(getattr(model, key)).lower()}`"
                for key, value in converter.fixed.items()
                if getattr(model, key) != value
            ),
            *converter.obstacles(model, tokenizers),
        ]
        for converter in candidates
    }
    nearest = min(obstacles, key=lambda converter: len(obstacles[converter]))
    found, sides = obstacles[nearest], (tokenizers.source, tokenizers.target)
    found += [f"`model.kv_heads: {model.kv_heads}`"] * (model.key_value_heads != model.heads)
    found += ["a vocabulary without SentencePiece"] * any(not side.has_pieces for side in sides)
    found += [f"a vocabulary without {_PADDING}"] * any(_PADDING not in side.tokens for side in sides)
    found += ["`data.source_end_token: false`"] * (not tokenizers.source_end_token)
    if found:
        raise InputError(
            f"`transformers` has no model like this one. The nearest is {nearest.title}, which cannot express "
            f"{'; '.join(found)}. Export it in another --format, or fine-tune a model from `tfmp import_hf`."
        )
    return nearest


def _write_weights(trained: Trained, converter: Converter[Any], are_tied: bool, path: Path) -> None:
    """Where config.json does not tie the tables, each is written under all of its names."""
    hf: Arrays = {}
    for weight in converter.weights(trained.config.model, trained.tokenizers.vocabulary):
        parts = weight.split(trained.weights[weight.ours])
        hf |= dict(zip(weight.hf, parts, strict=True)) | dict.fromkeys(() if are_tied else weight.copies, parts[0])
    write_arrays(hf, path, {"format": "pt"})
