"""Brings what an earlier release stored up to today's format, as it is opened. No other code knows a version.

Format 1 was written by 0.1.0, and by 0.2.0 with `data_version: 2` unless the run had begun under 0.1.0.
"""

import json
from pathlib import Path
from typing import Any

from tfmp.checkpoints.manifest import FORMAT, MANIFEST_NAME, Manifest, with_defaults
from tfmp.config import Config, DataConfig
from tfmp.data.dataset import MANY_PASSES, Dataset
from tfmp.data.filters import KEPT, REASONS
from tfmp.data.identity import corpus_digest, files_of, training_data_digest
from tfmp.files import cache_root, digest_of

_DEFAULTS_OF_0_1 = {"decoding.early_stop": True, "decoding.max_input_length": 256}
# Such a run has seen the leaked pairs already, so dropping them would cost its exact resume and gain nothing.
# And it has never seen a stand-in for an inline code.
_DEFAULTS_OF_TRAINED_RUNS = {"data.filters.eval_overlap": False, "data.mask_codes": False}
_WRITE_SECONDS, _COPY_SECONDS = 2, 60


def upgraded_manifest(content: dict[str, Any]) -> dict[str, Any]:
    if content.get("format", 1) > 1:
        return content
    defaults: dict[str, Any] = {}
    if _data_version(content) == 1:
        defaults |= _DEFAULTS_OF_0_1
    if content.get("data"):
        defaults |= _DEFAULTS_OF_TRAINED_RUNS
    return content | {"format": FORMAT, "defaults": defaults}


def upgraded_config(stored: Config) -> Config:
    """A translation run's stored config states every key that its release had."""
    if stored.decoding.model_fields_set and "early_stop" not in stored.decoding.model_fields_set:
        stored = with_defaults(stored, _DEFAULTS_OF_0_1 | _DEFAULTS_OF_TRAINED_RUNS)
    return with_defaults(stored, {"data.mask_codes": False}) if stored.data.train else stored


def with_data_digests(
    manifest: Manifest, folder: Path, earlier: Config | None, data: DataConfig, dataset: Dataset
) -> Manifest:
    """Format 1 recorded the rows and not the files. This fills in today's digest of each, if it is unchanged."""
    if manifest.corpora or not manifest.data:
        return manifest
    version = _data_version(json.loads((folder / MANIFEST_NAME).read_bytes()))
    without_new_filters = data.model_copy(update={"filters": data.filters.model_copy(update={"markers": False})})
    if manifest.data in _row_digests(dataset):
        # 0.1.0 shuffled a much repeated corpus one pass at a time, which gave another order.
        passes = (count / len(kept) for count, kept in zip(dataset.pairs_an_epoch, dataset.kept_by_part, strict=True))
        rows = manifest.data if version == 1 and max(passes) > MANY_PASSES else dataset.digest
    elif manifest.data in _row_digests(Dataset(dataset.corpus, without_new_filters)) or (
        earlier
        and _settings(earlier.data) == _settings(data)
        and (version == 1 or any(corpus.path or len(files_of(corpus)) > 2 for corpus in data.train))
        and (_predates_training(data, folder.parents[1]) or _was_tokenized(data, manifest, version))
    ):
        rows = manifest.data
    else:
        return manifest
    return manifest.model_copy(update={"data": rows, "corpora": training_data_digest(data)})


def _data_version(content: dict[str, Any]) -> int:
    return int(content.get("data_version", 1))


def _row_digests(dataset: Dataset) -> list[str]:
    """Without filters, format 1 left out the last item, which says which pairs were kept."""
    is_filtered = ((dataset.reasons > REASONS.index("too_long")) & (dataset.reasons != KEPT)).any()
    return [dataset.digest] if is_filtered else [dataset.digest, digest_of(dataset.identity[:-1])]


def _settings(data: DataConfig) -> list[object]:
    """Those that decide the rows. A file may have moved since."""
    corpora = [
        {key: value.name if isinstance(value, Path) else value for key, value in corpus}
        | {"in": corpus.languages(data)}
        for corpus in data.train
    ]
    return [corpora, data.temperature, data.max_length, data.length_limits, data.truncate, dict(data.filters)]


def _predates_training(data: DataConfig, run: Path) -> bool:
    """Whether no file was written since the run last started, or, if the run is a copy, since it was copied."""
    log = run / "metrics.jsonl"
    try:
        events = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]  # a kill may cut the last short
        started = max(event["time"] for event in events if event["event"] == "start")
        written = log.stat().st_mtime
        latest = started if abs(written - events[-1]["time"]) < _WRITE_SECONDS else written + _COPY_SECONDS
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return all(file.stat().st_mtime <= latest for corpus in data.train for file in files_of(corpus))


def _was_tokenized(data: DataConfig, manifest: Manifest, version: int) -> bool:
    """Whether 0.2.0's token cache has these very bytes, for this run's tokenizer."""
    recipe = [3, version, manifest.tokenizer, data.length_limits if data.truncate else None]
    keys = (digest_of([recipe, corpus_digest(corpus, data)]) for corpus in data.train)
    return all((cache_root() / "tokens" / key).is_dir() for key in keys)
