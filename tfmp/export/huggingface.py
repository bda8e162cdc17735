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
    config, converter = trained.config, converter_for(trained)
    longest = max(config.model.max_positions or _USUAL_LENGTH, config.data.max_length)
    describe = _of_language_model if config.model.is_decoder_only else _of_encoder_decoder
    ids, search, tokenizer = describe(trained, longest)
    settings = converter.hf_settings(config.model, trained.tokenizers, longest)
    header: dict[str, Any] = {"model_type": converter.model_type, "architectures": [converter.architecture]}
    header["is_encoder_decoder"] = not config.model.is_decoder_only
    if prefix := config.decoding.source_prefix:
        header["prefix"] = prefix
        log.info(f"The tokenizer of `transformers` adds no prefix, so put {prefix!r} before each source yourself.")
    write_json(folder / "config.json", header | ids | settings)
    if banned := trained.tokenizers.target.banned_ids:
        search["bad_words_ids"] = [[index] for index in banned]
    write_json(folder / "generation_config.json", ids | search)
    tokenizer |= {"model_max_length": longest, "clean_up_tokenization_spaces": False}
    write_json(folder / "tokenizer_config.json", converter.write_tokenizer(trained.tokenizers, folder) | tokenizer)
    _write_weights(trained, converter, settings["tie_word_embeddings"], folder / "model.safetensors")


def _of_language_model(trained: Trained, longest: int) -> tuple[dict[str, Any], ...]:
    """The special tokens' ids, the search's settings and the tokenizer's."""
    target, decoding = trained.tokenizers.target, trained.config.decoding
    assert target.chat
    stated = {key: sign for key, sign in target.chat.signs.items() if key in ("bos_token", "pad_token")}
    ids: dict[str, Any] = {"bos_token_id": None, "pad_token_id": None}
    ids |= {f"{key}_id": target.tokens.index(sign) for key, sign in stated.items()}
    ids["eos_token_id"] = [target.end_id, *target.ids_of(target.chat.other_ends)]
    search = _generation_settings(decoding, longest, 0)
    del search["max_length"]  # which would count the prompt
    search["max_new_tokens"] = (decoding.max_output_length or trained.config.data.max_length) + 1
    log.info(f"`transformers` adds no prompt, so give it {trained.tokenizers.prompt!r} yourself.")
    return ids, search, {"tfmp_prompt": trained.tokenizers.prompt} | _languages(trained)


def _languages(trained: Trained) -> dict[str, Any]:
    return dict(zip(("source_lang", "target_lang"), trained.config.languages, strict=True))


def _of_encoder_decoder(trained: Trained, longest: int) -> tuple[dict[str, Any], ...]:
    config, tokenizers, target = trained.config, trained.tokenizers, trained.tokenizers.target
    ids = {
        "decoder_start_token_id": target.start_id,
        "eos_token_id": target.end_id,
        "pad_token_id": target.tokens.index(_PADDING),
    }
    search = _generation_settings(config.decoding, longest, tokenizers.opening_length)
    told = {
        key: language_token(name, tokenizers.languages)
        for key, name in zip(("src_lang", "tgt_lang"), config.languages, strict=True)
        if name and tokenizers.languages
    }
    if opening := told.get("tgt_lang") or (target.table and target.table.opening):
        search["forced_bos_token_id"] = target.tokens.index(opening)
    signs = {
        "unk_token": target.tokens[target.unknown_id],
        "eos_token": target.tokens[target.end_id],
        "pad_token": _PADDING,
    }
    return ids, search, signs | _languages(trained) | {key: code_in(token) for key, token in told.items()}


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
    nearest = min(
        obstacles, key=lambda each: (len(obstacles[each]), each.model_type != getattr(model, "exported_as", ""))
    )
    found, sides = obstacles[nearest], (tokenizers.source, tokenizers.target)
    if not model.is_decoder_only:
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
