"""What a run takes from the one that it fine-tunes, which `train.init_from` names."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tfmp.checkpoints.manifest import Manifest, architecture_of
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import MANIFEST_NAME, Arrays
from tfmp.checkpoints.trained import Trained, open_trained, require_match
from tfmp.config import Config, Corpus, DataConfig, ModelConfig
from tfmp.data.tokenizer import Tokenizers, Vocabulary, padded_vocabulary


def parent_run(path: Path) -> Path:
    return path.parents[1] if (path / MANIFEST_NAME).exists() else path


def open_parent(path: Path) -> Trained:
    return open_trained(parent_run(path), None if parent_run(path) == path else str(path))


def with_inherited_settings(config: Config) -> Config:
    """The architecture and the source prefix are the parent's wherever the config does not state them."""
    if config.train.init_from is None:
        return config
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and (manifest := run.newest_manifest()):  # the parent may be gone by now
        model, earlier = ModelConfig(**manifest.architecture), run.earlier_config()
    else:
        earlier = RunDirectory.existing(parent_run(config.train.init_from)).read_config()
        model = earlier.model
    unstated = {key: value for key, value in architecture_of(model).items() if key not in config.model.model_fields_set}
    data, decoding = config.data, config.decoding
    if earlier and "source_end_token" not in data.model_fields_set:
        data = data.model_copy(update={"source_end_token": earlier.data.source_end_token})
    if earlier and decoding.source_prefix is None:
        decoding = decoding.model_copy(update={"source_prefix": earlier.decoding.source_prefix})
    if decoding.source_prefix:
        data = _with_prefix(data, decoding.source_prefix)
    return config.model_copy(
        update={"model": config.model.model_copy(update=unstated), "data": data, "decoding": decoding}
    )


def _with_prefix(data: DataConfig, prefix: str) -> DataConfig:
    """Or the model would be trained on other inputs than it is later given."""

    def prefixed(corpus: Corpus) -> Corpus:
        return corpus if corpus.source_prefix is not None else corpus.model_copy(update={"source_prefix": prefix})

    held_out: Any = tuple(map(prefixed, data.eval_sets)) or None
    return data.model_copy(
        update={
            "train": tuple(map(prefixed, data.train)),
            "eval": held_out[0] if isinstance(data.eval, Corpus) else held_out,
        }
    )


def inherited_weights(config: Config, tokenizers: Tokenizers) -> tuple[Arrays, str]:
    """With rows for any tokens that were added, and a description of where they come from."""
    assert config.train.init_from is not None
    parent = open_parent(config.train.init_from)
    expected = tokenizers if config.data.extend_vocabulary else parent.tokenizers
    theirs = Manifest(architecture=architecture_of(parent.config.model), tokenizer=expected.digest)
    require_match(config.train.init_from, theirs, config.model, tokenizers)
    return _grown(parent, tokenizers.vocabulary, config.seed), parent.description


def weights_to_start_from(config: Config, vocabulary: Vocabulary, shapes: dict[str, tuple[int, ...]]) -> Arrays | None:
    """The run's newest, or its parent's. None for a new run, and for weights of another shape."""
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and run.steps():
        weights = run.newest_intact(("weights",)).state["weights"]
    elif config.train.init_from:
        weights = _grown(open_parent(config.train.init_from), vocabulary, config.seed)
    else:
        return None
    return weights if {name: value.shape for name, value in weights.items()} == shapes else None


def _grown(parent: Trained, vocabulary: Vocabulary, seed: int) -> Arrays:
    """A new token's row is drawn like the old ones: it starts as improbable as any, and differs from the others."""
    weights, before = dict(parent.weights), parent.tokenizers.vocabulary
    sizes = dict.fromkeys(
        ("target_embedding.table", "output.table", "output.bias"), (before.target_size, vocabulary.target_size)
    )
    sizes["source_embedding.table"] = (before.source_size, vocabulary.source_size)
    for name, (old, new) in sizes.items():
        if name in weights and new > old:
            kept = weights[name][:old]
            noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(
                (new - old, *kept.shape[1:])
            )
            weights[name] = np.zeros((padded_vocabulary(new), *kept.shape[1:]), np.float32)
            weights[name][:new] = np.concatenate([kept, kept.mean(axis=0) + noise * kept.std(axis=0) * (kept.ndim > 1)])
    return weights
