"""Turns a model from Hugging Face into a tfmp run directory."""

from pathlib import Path

from tfmp.api.new_run import write_imported_run
from tfmp.config import Config, load_config
from tfmp.config.combinations import prompt_problem
from tfmp.config.schema import with_line_breaks
from tfmp.data.language_codes import Languages, language_name, language_token
from tfmp.data.token_table import TABLE_FILE, TokenTable, dump_tables
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.files import require_empty
from tfmp.generate.source_tags import language_codes
from tfmp.importers.huggingface.checkpoint import read_hf_weights
from tfmp.importers.huggingface.hub import SETTINGS, TOKENIZER, ModelSource
from tfmp.importers.huggingface.settings import Settings
from tfmp.importers.huggingface.weights import converted_weights
from tfmp.logs import log
from tfmp.models.huggingface import TokenizerConfig

_SIDES = ("source", "target")
_TRAINED_LENGTH = 512  # of the public models that translate


def import_hf(
    name: str,
    output_dir: Path,
    source_prefix: str | None,
    revision: str | None,
    languages: Languages,
    prompt: str | None = None,
) -> Config:
    """Writes all of the run directory or nothing, and only reads the original."""
    require_empty(output_dir)
    if prompt is not None and (problem := prompt_problem(prompt)):
        raise InputError(f"--prompt {problem}")
    source = ModelSource(name, revision)
    settings = Settings.of(source.folder_with(SETTINGS))
    converter = settings.converter(name)  # before the weights are downloaded
    if prompt and converter.fixed["type"] != "causal_lm":
        raise InputError(f"--prompt is for a language model, and {name} is a {converter.title}. Use --source_prefix.")
    folder = source.folder_with(TOKENIZER)

    hf = converter.read_tokenizer(folder)
    target = settings.with_bans(hf.target)
    tables = dump_tables(target if hf.source == hf.target else hf.source, target)
    tokenizers = Tokenizers(hf.models | {TABLE_FILE: tables}, source_end_token=True)
    options = TokenizerConfig.of(folder)
    tokenizers = tokenizers.prompted(with_line_breaks(prompt) or options.tfmp_prompt)
    stated = settings.languages(options, hf.target)
    source_language, target_language = (given or own for given, own in zip(languages, stated, strict=True))
    for language in filter(None, (source_language, target_language)) if tokenizers.languages else ():
        language_token(language, tokenizers.languages)
    if tokenizers.prompt:
        _describe_prompt(tokenizers.prompt, target, (source_language, target_language))
    if languages[1] and source_prefix is None and (codes := language_codes(tokenizers.source)):
        source_prefix = f"{language_token(languages[1], codes)} "
    folder = source.folder_with_weights()
    weights = {converter.full_name(key): tensor for key, tensor in read_hf_weights(folder).items()}
    model, decoding = (
        converter.fixed | converter.read_settings(folder, weights),
        settings.decoding(source_prefix, hf.source),
    )
    positions = model.get("max_positions", _TRAINED_LENGTH)
    keys = {
        "model": model,
        "decoding": decoding | {"split_sentences": converter.is_trained_on_sentences},
        "data": {
            "source_language": source_language,
            "target_language": target_language,
            "prompt": tokenizers.prompt,
            "vocab_size": len(tokenizers.target),
            "max_length": min(_TRAINED_LENGTH, positions) if converter.is_trained_on_sentences else positions,
        },
    }
    try:
        config = load_config([keys])
    except InputError as error:
        problem = str(error).replace("the config dict: ", "")
        raise InputError(
            f"The settings in {folder / 'config.json'} make no model that tfmp can build. {problem}"
        ) from error
    if not config.model.has_source_table and tokenizers.source.tokens != tokenizers.target.tokens:
        raise InputError(
            f"{folder} has one embedding table and two vocabularies. Check `separate_vocabs` in tokenizer_config.json."
        )
    converted = converted_weights(weights, converter, config.model, tokenizers.vocabulary, folder)
    write_imported_run(output_dir, config, tokenizers, converted, origin=source.origin)
    return config


def _describe_prompt(prompt: str, table: TokenTable, languages: Languages) -> None:
    place = (
        "inside the model's chat template" if table.chat and table.chat.template else "and there is no chat template"
    )
    names = "".join(
        f"; the {side} is {language_name(name)}" for side, name in zip(_SIDES, languages, strict=True) if name
    )
    log.info(f"The prompt is {prompt!r}, {place}{names}")
    if spelt := [token for token in table.silent if token in prompt]:
        log.warning(
            f"The prompt spells {spelt[0]}, which stays text. Special tokens come from the chat template alone."
        )
