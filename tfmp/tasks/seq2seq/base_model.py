"""What a run takes from the one that it fine-tunes, which `train.init_from` names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfmp.checkpoints.manifest import Manifest, architecture_of, with_defaults
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import Arrays
from tfmp.checkpoints.trained import Trained, open_trained, require_match, run_folder
from tfmp.config import Config, Corpus, DataConfig, ModelConfig
from tfmp.config.families import family_of, stored_model
from tfmp.data.extension import new_languages
from tfmp.data.language_codes import is_same_language
from tfmp.data.token_table import load_tables
from tfmp.data.tokenizer import Tokenizers, Vocabulary
from tfmp.errors import InputError
from tfmp.layers.weights import WeightSpec, generator_for, vocabulary_specs


def with_inherited_settings(config: Config) -> Config:
    """Unless stated, the architecture, the source prefix and an imported model's dropout are the base model's."""
    if config.train.init_from is None:
        return config
    run = RunDirectory(config.model_dir) if config.model_dir else None
    for path in filter(None, (config.model_dir, config.train.init_from)):
        RunDirectory(path).require_translation()
    if run and (manifest := run.newest_manifest()):  # the base model may be gone by now
        model, earlier = stored_model(manifest.architecture), run.earlier_config()
    else:
        earlier = RunDirectory.existing(run_folder(config.train.init_from)).read_config()
        model = earlier.model
    inherited = architecture_of(model) | (
        earlier.model.model_dump(include=model.dropout_keys()) if earlier and earlier.data.token_table else {}
    )
    data, decoding = config.data, config.decoding
    if earlier and "source_end_token" not in data.model_fields_set:
        data = data.model_copy(update={"source_end_token": earlier.data.source_end_token})
    if earlier and decoding.source_prefix is None:
        decoding = decoding.model_copy(update={"source_prefix": _prefix_to_keep(earlier.decoding.source_prefix, data)})
    if earlier and "renormalize_logits" not in decoding.model_fields_set:
        decoding = decoding.model_copy(update={"renormalize_logits": earlier.decoding.renormalize_logits})
    if earlier and earlier.data.token_table and earlier.data.token_table.is_file():
        data = _with_languages(data, earlier, is_resuming=bool(run and run.steps()))
    train = config.train
    if earlier and model.is_decoder_only:
        # A prompt takes room, and smoothing would teach it to spread its bets over a whole vocabulary of languages.
        batch = train.batch_tokens if isinstance(train.batch_tokens, int) else train.effective_batch_tokens
        length = earlier.data.max_length if run and run.steps() else min(earlier.data.max_length, batch or 1)
        data = with_defaults(data, {"prompt": earlier.data.prompt, "max_length": length})
        train = with_defaults(train, {"label_smoothing": 0.0})
    if decoding.source_prefix:
        data = _with_prefix(data, decoding.source_prefix)
    return config.model_copy(
        update={"model": _with_unstated(config.model, inherited), "data": data, "train": train, "decoding": decoding}
    )


def _with_languages(data: DataConfig, earlier: Config, is_resuming: bool) -> DataConfig:
    """A multilingual model's are part of its input, as a prefix is. A new one's code makes the vocabulary grow."""
    table = earlier.data.token_table
    codes = (table and load_tables(table.read_bytes(), str(table))[1].languages) or ()
    if not (codes or earlier.data.prompt):
        return data
    keys = ("source_language", "target_language")
    inherited: dict[str, Any] = {key: getattr(earlier.data, key) for key in (*keys, "extend_vocabulary")}
    if not is_resuming:
        # What all corpora state holds for the evaluation sets too.
        stated = [{getattr(corpus, key) or getattr(data, key) for corpus in data.train} for key in keys]
        agreed = [each.pop() if len(each) == 1 else None for each in stated]
        for key, own, other, base in zip(keys, agreed, agreed[::-1], earlier.languages, strict=True):
            inherited[key] = own or (None if base and other and is_same_language(base, other) else base)
        inherited["extend_vocabulary"] = bool(new_languages(codes, data))
    return data.model_copy(update={key: value for key, value in inherited.items() if key not in data.model_fields_set})


def with_new_tokens(config: Config, tokenizers: Tokenizers) -> Config:
    """Settles `train.lora.new_tokens`: as the run has had it, or else as many as the base model lacks."""
    if (lora := config.train.lora) is None or lora.new_tokens is not None:
        return config
    count = 0
    if config.model_dir and (manifest := RunDirectory(config.model_dir).newest_manifest()):
        count = (manifest.lora or {}).get("new_tokens", 0)
    elif config.train.init_from and config.data.extend_vocabulary:
        base = RunDirectory(run_folder(config.train.init_from)).read_tokenizers(tokenizers.source_end_token)
        count = max(len(tokenizers.source) - len(base.source), len(tokenizers.target) - len(base.target))
    train = config.train.model_copy(update={"lora": lora.model_copy(update={"new_tokens": count})})
    return config.model_copy(update={"train": train})


def _with_unstated(model: ModelConfig, inherited: dict[str, Any]) -> ModelConfig:
    """A `model.type` that is stated and differs is left for `require_match` to refuse."""
    stated = model.model_dump(mode="json", exclude_unset=True)
    if stated.get("type", inherited["type"]) != inherited["type"]:
        return model
    family = family_of(inherited)
    if foreign := sorted(stated.keys() - family.model_fields.keys()):
        raise InputError(
            f"`model.{foreign[0]}` has no effect on {inherited['type']}, which the model of `train.init_from` is. "
            "Remove it, or set it null."
        )
    return stored_model(inherited | stated)


def _prefix_to_keep(inherited: str | None, data: DataConfig) -> str | None:
    """The base model's, unless every corpus states another. Then it is theirs, if they agree."""
    stated = {corpus.source_prefix for corpus in data.train}
    if not inherited or not stated or stated & {None, inherited}:
        return inherited
    return (stated.pop() or None) if len(stated) == 1 else None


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


def inherited_weights(config: Config, tokenizers: Tokenizers) -> tuple[Arrays, Trained]:
    """With rows for any tokens that were added, and the base model as it was."""
    assert config.train.init_from is not None
    base = open_trained(config.train.init_from)
    is_extension = config.data.extend_vocabulary and tokenizers.source_end_token == base.tokenizers.source_end_token
    expected = tokenizers if is_extension else base.tokenizers
    theirs = Manifest(architecture=architecture_of(base.config.model), tokenizer=expected.digest)
    require_match(config.train.init_from, theirs, config.model, tokenizers)
    weights = _grown(base, tokenizers.vocabulary, config.seed)
    for name, spec in _vocabulary_specs(base, tokenizers.vocabulary).items():
        if weights[name] is not base.weights[name] and len(spec.shape) > 1 and config.train.freezes(name):
            raise InputError(
                f"`data.extend_vocabulary` adds rows to {name}, and `train.freeze` would leave them random. "
                "Take that table out of `train.freeze`."
            )
    return weights, base


def weights_to_start_from(config: Config, vocabulary: Vocabulary, specs: Mapping[str, WeightSpec]) -> Arrays | None:
    """The run's newest, or its base model's. None for a new run, and for weights of another shape."""
    run = RunDirectory(config.model_dir) if config.model_dir else None
    if run and run.steps():
        weights = run.newest_intact(("weights",)).inference_weights(raw=True)
    elif config.train.init_from:
        weights = _grown(open_trained(config.train.init_from), vocabulary, config.seed)
    else:
        return None
    shapes = {name: spec.shape for name, spec in specs.items()}
    return weights if {name: value.shape for name, value in weights.items()} == shapes else None


def _vocabulary_specs(base: Trained, vocabulary: Vocabulary) -> dict[str, WeightSpec]:
    return vocabulary_specs(base.config.model, vocabulary.source_size, vocabulary.target_size)


def _grown(base: Trained, vocabulary: Vocabulary, seed: int) -> Arrays:
    """A new token's row is drawn like the old ones: it starts as improbable as any, and differs from the others."""
    weights, both = dict(base.weights), (base.tokenizers.vocabulary, vocabulary)
    for name, spec in _vocabulary_specs(base, vocabulary).items():
        old, new = (each.source_size if spec.vocabulary == "source" else each.target_size for each in both)
        if new > old:
            kept = weights[name][:old]
            noise = generator_for(name, seed).standard_normal((new - old, *kept.shape[1:]))
            weights[name] = np.zeros(spec.shape, np.float32)
            weights[name][:new] = np.concatenate([kept, kept.mean(axis=0) + noise * kept.std(axis=0) * (kept.ndim > 1)])
    return weights
