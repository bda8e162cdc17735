"""Turns a model from Hugging Face into a tfmp run directory."""

from pathlib import Path

from tfmp.api.new_run import write_imported_run
from tfmp.config import Config, load_config
from tfmp.data.token_table import TABLE_FILE, dump_tables
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.files import require_empty
from tfmp.importers.huggingface.checkpoint import read_hf_weights
from tfmp.importers.huggingface.hub import SETTINGS, ModelSource
from tfmp.importers.huggingface.settings import Settings
from tfmp.importers.huggingface.weights import converted_weights
from tfmp.models.huggingface import TokenizerConfig

_TRAINED_LENGTH = 512  # of both families' public models


def import_hf(name: str, output_dir: Path, source_prefix: str | None = None, revision: str | None = None) -> Config:
    """Writes all of the run directory or nothing, and only reads the original."""
    require_empty(output_dir)
    source = ModelSource(name, revision)
    settings = Settings.of(source.folder_with(SETTINGS))
    converter = settings.converter(name)  # before the weights are downloaded
    folder = source.folder_with_weights()

    hf = converter.read_tokenizer(folder)
    target = settings.with_bans(hf.target)
    tables = dump_tables(target if hf.source == hf.target else hf.source, target)
    tokenizers = Tokenizers(hf.models | {TABLE_FILE: tables}, source_end_token=True)
    weights, languages = read_hf_weights(folder), TokenizerConfig.of(folder)
    model = converter.fixed | converter.read_settings(folder, weights)
    keys = {
        "model": model,
        "decoding": settings.decoding(source_prefix, hf.source),
        "data": {
            "source_language": languages.source_lang,
            "target_language": languages.target_lang,
            "vocab_size": len(tokenizers.target),
            "max_length": min(_TRAINED_LENGTH, model.get("max_positions", _TRAINED_LENGTH)),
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
    write_imported_run(
        output_dir,
        config,
        tokenizers,
        converted_weights(weights, converter, config.model, tokenizers.vocabulary, folder),
    )
    return config
