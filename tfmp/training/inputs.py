"""Finds what a config trains from: its corpora, its tokenizers and the run that it fine-tunes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfmp.checkpoints.manifest import architecture_of
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import MANIFEST_NAME, Arrays
from tfmp.checkpoints.trained import Trained, open_trained
from tfmp.config import Config, DataConfig, ModelConfig
from tfmp.data.dataset import Dataset, prepare_dataset
from tfmp.data.identity import DATA_VERSION, ensure_present, is_present
from tfmp.data.readers import read_pairs
from tfmp.data.readers.records import DROPPED
from tfmp.data.survey import held_out_texts, survey_corpus
from tfmp.data.tokenizer import Tokenizers, given_tokenizer_paths, read_tokenizer_files
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.errors import InputError
from tfmp.logs import log


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    cache_folder: Path
    version: int
    report: dict[str, Any]


def prepare_training_data(
    config: Config, tokenizers: Tokenizers, eval_pairs: list[tuple[str, str]] | None
) -> TrainingData:
    """Gives all its warnings every time, from the cache where it can."""
    if config.data.filters.eval_overlap:  # which must drop the same pairs whether or not the run evaluates
        eval_pairs = eval_pairs or read_eval_pairs(config)
    version = data_version(config)
    dataset, folder = prepare_dataset(config.data, tokenizers, held_out_texts(eval_pairs, config.data), version)
    return TrainingData(dataset, folder, version, survey_corpus(dataset, tokenizers, eval_pairs, config.data))


def data_version(config: Config) -> int:
    """That which the run began with."""
    manifest = RunDirectory(config.model_dir).newest_manifest() if config.model_dir else None
    return manifest.data_version if manifest and manifest.data else DATA_VERSION


def with_inherited_settings(config: Config) -> Config:
    """With `train.init_from`, the architecture is the parent's wherever the config does not state it."""
    if config.train.init_from is None:
        return config
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and (manifest := run.newest_manifest()):  # the parent may be gone by now
        model, earlier = ModelConfig(**manifest.architecture), run.earlier_config()
    else:
        earlier = RunDirectory.existing(_parent_run(config.train.init_from)).read_config()
        model = earlier.model
    unstated = {key: value for key, value in architecture_of(model).items() if key not in config.model.model_fields_set}
    data = config.data
    if earlier and "source_end_token" not in data.model_fields_set:
        data = data.model_copy(update={"source_end_token": earlier.data.source_end_token})
    return config.model_copy(update={"model": config.model.model_copy(update=unstated), "data": data})


def require_training_data(config: Config) -> None:
    if not config.data.train:
        raise InputError("The config has no `data.train`. Add a corpus, as in `- {source: a.en, target: a.de}`.")
    for corpus in config.data.train:
        ensure_present(corpus, config.data)


def read_eval_pairs(config: Config) -> list[tuple[str, str]]:
    return without_dropped(read_eval_records(config))


def without_dropped(records: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [pair for pair in records if pair is not DROPPED]


def read_eval_records(config: Config) -> list[tuple[str, str]]:
    """With an empty pair for each dropped row, which is how a checkpoint knows the set that chose its best."""
    if config.data.eval is None:
        raise InputError("--with_eval needs `data.eval`. Add it, as in `eval: {source: val.en, target: val.de}`.")
    ensure_present(config.data.eval, config.data)
    pairs = list(read_pairs(config.data.eval, config.data, as_version_1=data_version(config) == 1))
    if not without_dropped(pairs):
        raise InputError(f"There are no pairs in {config.data.eval}. Point `data.eval` at some.")
    return pairs


def eval_pairs_at_hand(config: Config) -> list[tuple[str, str]] | None:
    """For the warnings of a run that does not evaluate, which must not fail or download for them."""
    try:
        return read_eval_pairs(config) if config.data.eval and is_present(config.data.eval, config.data) else None
    except InputError as error:
        log.warning(f"--with_eval would fail. {error}")
        return None


def choose_tokenizers(config: Config) -> Tokenizers:
    """A run that has a checkpoint keeps its own, and a fine-tuned one takes its parent's."""
    data, given = config.data, given_tokenizer_paths(config.data)
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and run.steps():
        tokenizers, origin = _tokenizers_to_resume_with(run, config), f"of {run.path}"
    elif config.train.init_from:
        parent = RunDirectory.existing(_parent_run(config.train.init_from))
        tokenizers, origin = _stored_or_given(parent, data), f"of {parent.path}"
    else:
        tokenizers, origin = tokenizers_for(data), "that the config gives"
    if config.train.init_from and not given:
        _warn_of_another_recipe(RunDirectory(_parent_run(config.train.init_from)), data, tokenizers)
    sides = (tokenizers.source, tokenizers.target)
    if broken := [token for token in data.special_tokens if not any(side.keeps_whole(token) for side in sides)]:
        raise InputError(
            f"The tokenizer {origin} does not keep {broken[0]!r} of `data.special_tokens` whole. "
            "Remove it there, or train a new tokenizer in a new `model_dir`."
        )
    for setting in _unmet_settings(data, tokenizers):
        log.warning(f"`data.{setting}` has no effect, as the tokenizer {origin} is used: {tokenizers.describe()}.")
    if config.model.tie_embeddings == "all" and tokenizers.source.tokens != tokenizers.target.tokens:
        raise InputError(
            "`model.tie_embeddings: all` needs one vocabulary, and the two sides have different ones. "
            "Set it to target or none."
        )
    return tokenizers


def _tokenizers_to_resume_with(run: RunDirectory, config: Config) -> Tokenizers:
    earlier = None if given_tokenizer_paths(config.data) or config.train.init_from else run.earlier_config()
    if earlier and (key := next(_changed_recipe_keys(earlier.data, config.data), None)):
        raise InputError(
            f"`data.{key}` is {getattr(config.data, key)}, and the tokenizer of {run.path} was trained with "
            f"{getattr(earlier.data, key)}. Undo the change, or train in a new `model_dir`."
        )
    return _stored_or_given(run, config.data)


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


def _warn_of_another_recipe(parent: RunDirectory, data: DataConfig, tokenizers: Tokenizers) -> None:
    earlier = parent.earlier_config()
    for key in _changed_recipe_keys(earlier.data, data) if earlier else ():
        log.warning(
            f"`data.{key}` ({getattr(data, key)}) has no effect, as `train.init_from` brings the tokenizer of "
            f"{parent.path}: {tokenizers.describe()}."
        )


def _changed_recipe_keys(before: DataConfig, now: DataConfig) -> Iterator[str]:
    keys = ("vocab_size", "sentencepiece_type")
    return (key for key in keys if key in now.model_fields_set and getattr(before, key) != getattr(now, key))


def _unmet_settings(data: DataConfig, tokenizers: Tokenizers) -> Iterator[str]:
    if data.byte_fallback not in (None, bool(tokenizers.target.byte_ids)):
        yield "byte_fallback"
    if data.normalization not in (None, "nfkc" if tokenizers.target.normalizes else "none"):
        yield "normalization"


def weights_to_start_from(config: Config, shapes: dict[str, tuple[int, ...]]) -> Arrays | None:
    """The run's newest, or its parent's. None for a new run, and for weights of another shape."""
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and run.steps():
        weights = run.newest_intact(("weights",)).state["weights"]
    elif config.train.init_from:
        weights = open_parent(config.train.init_from).weights
    else:
        return None
    return weights if {name: value.shape for name, value in weights.items()} == shapes else None


def _parent_run(path: Path) -> Path:
    return path.parents[1] if (path / MANIFEST_NAME).exists() else path


def open_parent(path: Path) -> Trained:
    return open_trained(_parent_run(path), None if _parent_run(path) == path else str(path))
