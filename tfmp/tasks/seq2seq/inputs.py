"""Finds the corpora that a config trains and evaluates on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfmp.checkpoints.manifest import with_defaults
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import Config, Corpus, DataConfig
from tfmp.data.dataset import Dataset, prepare_dataset
from tfmp.data.held_out import HeldOut, held_out_texts
from tfmp.data.identity import ensure_present, is_present
from tfmp.data.markers import without_markers
from tfmp.data.readers import read_bare_pairs, with_prefix
from tfmp.data.statistics import corpus_statistics
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.logs import log


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    cache_folder: Path
    report: dict[str, Any]


def prepare_training_data(config: Config, tokenizers: Tokenizers, eval_sets: Sequence[HeldOut] = ()) -> TrainingData:
    """Gives all its warnings every time, from the cache where it can."""
    if not eval_sets:  # the same pairs must be dropped whether or not the run evaluates
        eval_sets = read_eval_sets(config) if config.data.filters.eval_overlap else eval_sets_at_hand(config)
    dataset, folder = prepare_dataset(config.data, tokenizers, held_out_texts(eval_sets), config.model.is_decoder_only)
    return TrainingData(dataset, folder, corpus_statistics(dataset, tokenizers, eval_sets, config.data))


def with_run_defaults(config: Config) -> Config:
    manifest = RunDirectory(config.model_dir).newest_manifest() if config.model_dir else None
    return with_defaults(config, manifest.defaults) if manifest else config


def require_training_data(config: Config) -> None:
    if not config.data.train:
        raise InputError("The config has no `data.train`. Add a corpus, as in `- {source: a.en, target: a.de}`.")
    for corpus in config.data.train:
        ensure_present(corpus, config.data)


def read_eval_sets(config: Config) -> list[HeldOut]:
    if not config.data.eval_sets:
        raise InputError("--with_eval needs `data.eval`. Add it, as in `eval: {source: val.en, target: val.de}`.")
    return [_read_eval_set(corpus, config.data) for corpus in config.data.eval_sets]


def eval_sets_at_hand(config: Config) -> list[HeldOut]:
    """For a run that does not evaluate, which must not fail or download for them. It may have some and not others."""
    sets = []
    for corpus in config.data.eval_sets:
        try:
            if not corpus.tfds or is_present(corpus, config.data):
                sets.append(_read_eval_set(corpus, config.data))
        except InputError as error:
            log.warning(f"--with_eval would fail, and that set's sentences cannot be kept out of training. {error}")
    return sets


def read_references(corpus: Corpus, data: DataConfig) -> list[tuple[str, str]]:
    """Without the prefix, and with `DROPPED` for each pair that cannot be scored."""
    read = list(read_bare_pairs(corpus, data))
    kept = without_markers(read) if data.filters.markers else read
    if count := sum(pair is not before for pair, before in zip(kept, read, strict=True)):
        log.warning(f"{count:,} pair(s) of {corpus} are left out for a marker, which stands in for a translation.")
    return kept


def _read_eval_set(corpus: Corpus, data: DataConfig) -> HeldOut:
    ensure_present(corpus, data)
    held_out = HeldOut(corpus, [with_prefix(pair, corpus.source_prefix) for pair in read_references(corpus, data)])
    if not held_out.pairs:
        raise InputError(f"There are no pairs in {corpus}. Point `data.eval` at some.")
    return held_out
