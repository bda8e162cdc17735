"""Decides which tokenizer a run uses: its own, its base model's, one that is given, or a new one."""

from collections.abc import Iterator

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import run_folder
from tfmp.config import Config, DataConfig
from tfmp.data.extension import extend_tokenizers
from tfmp.data.tokenizer import Tokenizers, given_tokenizer_paths, read_tokenizer_files
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.errors import InputError
from tfmp.logs import log


def choose_tokenizers(config: Config) -> Tokenizers:
    """A run that has a checkpoint keeps its own, and a fine-tuned one takes its base model's."""
    data, given = config.data, given_tokenizer_paths(config.data)
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and run.steps():
        tokenizers, origin = _tokenizers_to_resume_with(run, config), f"of {run.path}"
    elif config.train.init_from:
        base = RunDirectory.existing(run_folder(config.train.init_from))
        tokenizers = _extended(base, data) if data.extend_vocabulary else _stored_or_given(base, data)
        origin = f"of {base.path}"
    else:
        tokenizers, origin = tokenizers_for(data), "that the config gives"
    if config.train.init_from and not given:
        _warn_of_another_recipe(RunDirectory(run_folder(config.train.init_from)), data, tokenizers)
    sides = (tokenizers.source, tokenizers.target)
    if broken := [token for token in data.special_tokens if not any(side.keeps_whole(token) for side in sides)]:
        raise InputError(
            f"The tokenizer {origin} does not keep {broken[0]!r} of `data.special_tokens` whole. "
            "Remove it there, or start a new `model_dir`: from scratch, or fine-tuning with `data.extend_vocabulary`."
        )
    for setting in _unmet_settings(data, tokenizers):
        log.warning(f"`data.{setting}` has no effect, as the tokenizer {origin} is used: {tokenizers.describe()}.")
    if not config.model.has_source_table and tokenizers.source.tokens != tokenizers.target.tokens:
        raise InputError(
            f"`model.tie_embeddings: {config.model.tie_embeddings}` needs one vocabulary, and the two sides have "
            "different ones. Set it to target or none."
        )
    return tokenizers.prompted(data.prompt)


def _extended(base: RunDirectory, data: DataConfig) -> Tokenizers:
    original = base.read_tokenizers(data.source_end_token)
    extended = extend_tokenizers(original, data)
    if _stored_or_given(base, data).digest not in (original.digest, extended.digest):
        raise InputError(
            f"`data.extend_vocabulary` extends the tokenizer of {base.path}, and the config gives another. "
            f"Remove the key that names {next(iter(given_tokenizer_paths(data).values()))}."
        )
    return extended


def _tokenizers_to_resume_with(run: RunDirectory, config: Config) -> Tokenizers:
    if config.data.extend_vocabulary:  # any files that the config names are the base model's
        return run.read_tokenizers(config.data.source_end_token)
    earlier = None if given_tokenizer_paths(config.data) or config.train.init_from else run.earlier_config()
    tokenizers = _stored_or_given(run, config.data)
    if earlier and (key := next(_changed_recipe_keys(earlier.data, config.data), None)):
        raise InputError(
            f"`data.{key}` is {getattr(config.data, key)}, and the tokenizer of {run.path} was trained with "
            f"{getattr(earlier.data, key)}. Pass --set data.{key}={getattr(earlier.data, key)}, or train in a new "
            "`model_dir`."
        )
    return tokenizers


def _stored_or_given(run: RunDirectory, data: DataConfig) -> Tokenizers:
    """A given file that has gone, or that is the run's copy to the byte, is no change."""
    given = given_tokenizer_paths(data)
    if not given:
        return run.read_tokenizers(data.source_end_token)
    copies = {
        name: copy
        for name, path in given.items()
        if (copy := run.path / name).exists() and (not path.exists() or path.read_bytes() == copy.read_bytes())
    }
    is_stored = len(copies) == len(given)
    return Tokenizers(read_tokenizer_files(given | copies, as_stored=is_stored), data.source_end_token)


def _warn_of_another_recipe(base: RunDirectory, data: DataConfig, tokenizers: Tokenizers) -> None:
    earlier = base.earlier_config()
    for key in _changed_recipe_keys(earlier.data, data) if earlier else ():
        log.warning(
            f"`data.{key}` ({getattr(data, key)}) has no effect, as `train.init_from` brings the tokenizer of "
            f"{base.path}: {tokenizers.describe()}."
        )


def _changed_recipe_keys(before: DataConfig, now: DataConfig) -> Iterator[str]:
    keys = ("vocab_size", "sentencepiece_type")
    return (key for key in keys if key in now.model_fields_set and getattr(before, key) != getattr(now, key))


def _unmet_settings(data: DataConfig, tokenizers: Tokenizers) -> Iterator[str]:
    if data.byte_fallback not in (None, bool(tokenizers.target.byte_ids)):
        yield "byte_fallback"
    if data.normalization not in (None, "nfkc" if tokenizers.target.normalizes else "none"):
        yield "normalization"
