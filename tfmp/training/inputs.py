"""Finds the corpora that a config trains and evaluates on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import Config
from tfmp.data.dataset import Dataset, prepare_dataset
from tfmp.data.held_out import HeldOut, held_out_texts
from tfmp.data.identity import DATA_VERSION, ensure_present, is_present
from tfmp.data.readers import read_pairs
from tfmp.data.survey import survey_corpus
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.logs import log


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    cache_folder: Path
    version: int
    report: dict[str, Any]


def prepare_training_data(config: Config, tokenizers: Tokenizers, eval_sets: Sequence[HeldOut] = ()) -> TrainingData:
    """Gives all its warnings every time, from the cache where it can."""
    if config.data.filters.eval_overlap:  # which must drop the same pairs whether or not the run evaluates
        eval_sets = eval_sets or read_eval_sets(config)
    version = data_version(config)
    dataset, folder = prepare_dataset(config.data, tokenizers, held_out_texts(eval_sets), version)
    return TrainingData(dataset, folder, version, survey_corpus(dataset, tokenizers, eval_sets, config.data))


def data_version(config: Config) -> int:
    """That which the run began with."""
    manifest = RunDirectory(config.model_dir).newest_manifest() if config.model_dir else None
    return manifest.data_version if manifest and manifest.data else DATA_VERSION


def require_training_data(config: Config) -> None:
    if not config.data.train:
        raise InputError("The config has no `data.train`. Add a corpus, as in `- {source: a.en, target: a.de}`.")
    for corpus in config.data.train:
        ensure_present(corpus, config.data)


def read_eval_sets(config: Config) -> list[HeldOut]:
    if not config.data.eval_sets:
        raise InputError("--with_eval needs `data.eval`. Add it, as in `eval: {source: val.en, target: val.de}`.")
    sets = []
    for corpus in config.data.eval_sets:
        ensure_present(corpus, config.data)
        sets.append(HeldOut(corpus, list(read_pairs(corpus, config.data, as_version_1=data_version(config) == 1))))
        if not sets[-1].pairs:
            raise InputError(f"There are no pairs in {corpus}. Point `data.eval` at some.")
    return sets


def eval_sets_at_hand(config: Config) -> list[HeldOut]:
    """For the warnings of a run that does not evaluate, which must not fail or download for them."""
    corpora = config.data.eval_sets
    try:
        return read_eval_sets(config) if corpora and all(is_present(each, config.data) for each in corpora) else []
    except InputError as error:
        log.warning(f"--with_eval would fail. {error}")
        return []
