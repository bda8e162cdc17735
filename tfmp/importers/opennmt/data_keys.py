"""The corpora in OpenNMT-tf's `data` section, and the limits on their lengths."""

import math
from pathlib import Path

from tfmp.importers.opennmt.config import TheirConfig
from tfmp.importers.opennmt.draft import Draft

_WIDTH_MULTIPLE = 8  # for tensor cores
_LENGTH_KEYS = ("train.maximum_features_length", "train.maximum_labels_length")
_WIDTH_WITHOUT_LIMIT = 256


def carry_data(opennmt: TheirConfig, draft: Draft, model_dir: Path | None, source_end_token: bool) -> None:
    train = _corpora(opennmt, "train", model_dir)
    if weights := opennmt.entries("data.train_files_weights"):
        if len(weights) != len(train):
            raise opennmt.refusal("data.train_files_weights", f"needs one weight for each of {len(train)} corpora")
        train = [corpus | {"weight": weight} for corpus, weight in zip(train, weights, strict=True)]
    draft.set("data.train", train, "data.train_files_weights")
    evaluation = _corpora(opennmt, "eval", model_dir)
    if len(evaluation) > 1:
        raise opennmt.refusal("data.eval_features_file", "has several files. Give one")
    draft.set("data.eval", evaluation[0] if evaluation else None)
    _carry_lengths(opennmt, draft, source_end_token)


def _corpora(opennmt: TheirConfig, split: str, model_dir: Path | None) -> list[dict[str, Path]]:
    keys = (f"data.{split}_features_file", f"data.{split}_labels_file")
    sources, targets = (opennmt.paths(key, model_dir) for key in keys)
    if len(sources) != len(targets):
        raise opennmt.refusal(
            keys[0], f"has {len(sources)} file(s), and `{keys[1]}` has {len(targets)}. Give one target for each source"
        )
    for key, paths in zip(keys, (sources, targets), strict=True):
        for path in paths:
            if not path.exists():
                opennmt.change(key, f"{path} does not exist. Correct `data.{split}` in config.yml before you train.")
    return [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]


def _carry_lengths(opennmt: TheirConfig, draft: Draft, source_end_token: bool) -> None:
    limits = {key: opennmt.number(key) for key in _LENGTH_KEYS}
    longest = max(limit or _WIDTH_WITHOUT_LIMIT for limit in limits.values())
    width = math.ceil(longest / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    draft.set("data.max_length", width, _LENGTH_KEYS[0])
    for (key, limit), side in zip(limits.items(), ("source", "target"), strict=True):
        if limit and limit < longest:
            has_end_token = side == "target" or source_end_token  # which only tfmp counts
            draft.set(f"data.max_{side}_length", min(width, limit + has_end_token), key)
        elif limit != width:
            before = f"{limit:g}" if limit else "no limit"
            opennmt.change(key, f"{before} becomes {width}: `data.max_length` is best a multiple of 8.")
