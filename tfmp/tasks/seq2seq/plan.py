"""Everything about a translation run that can be settled, or refused, before a framework loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfmp.checkpoints.manifest import Manifest, Progress, architecture_of, with_defaults
from tfmp.checkpoints.migrations import with_data_digests
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import require_match
from tfmp.config import Config, DataConfig
from tfmp.data.dataset import Dataset
from tfmp.data.held_out import HeldOut
from tfmp.data.identity import training_data_digest
from tfmp.data.stream import Cursor
from tfmp.data.token_cache import for_corpus
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.files import digest_of
from tfmp.logs import log
from tfmp.models.blocks import adapted_blocks
from tfmp.tasks.seq2seq.base_model import inherited_weights, with_new_tokens
from tfmp.tasks.seq2seq.inputs import prepare_training_data, read_eval_sets, require_training_data
from tfmp.tasks.seq2seq.source_sample import require_language_codes, with_decoding_for
from tfmp.tasks.seq2seq.tokenizer_choice import choose_tokenizers
from tfmp.training.changes import describe_changes, refuse_another_base_model
from tfmp.training.plan import Plan, carried_over


@dataclass
class Seq2SeqPlan(Plan):
    tokenizers: Tokenizers
    dataset: Dataset
    cache_folder: Path
    eval_sets: list[HeldOut]  # none without --with_eval
    base_files: dict[str, str]  # the digests of the checkpoint that a new run starts from

    def write_setup(self) -> None:
        self.run.write_setup(self.config, self.tokenizers)

    def data_facts(self) -> dict[str, Any]:
        return {
            "`data.max_length`": self.dataset.max_length,
            "the tokenizer's digest": self.manifest.tokenizer,
            "the digests of `train.init_from`": self.base_files,
            "the training data's digest": self.manifest.data,
            "the evaluation set's digest": self.manifest.progress.selection.judged_by,
            "the digests of all evaluation sets": [each.digest for each in self.eval_sets],
        }

    def describe_data(self) -> str:
        is_generated = any(corpus.generated for corpus in self.config.data.train)
        text = self.dataset.describe_counts() + ("; this corpus is generated, not real text" if is_generated else "")
        prefixes = dict.fromkeys(
            repr(corpus.source_prefix) for corpus in self.config.data.train if corpus.source_prefix
        )
        if self.tokenizers.languages:
            told = (for_corpus(self.tokenizers, corpus, self.config.data) for corpus in self.config.data.train)
            pairs = (" to ".join(self.tokenizers.target.tokens[ids[0]] for ids in each.openings) for each in told)
            text += f"; {', '.join(dict.fromkeys(pairs))}"
        text += f"; the prompt is {self.tokenizers.prompt!r}" if self.tokenizers.prompt else ""
        return text + (f"; sources begin with {' or '.join(prefixes)}" if prefixes else "")


def plan_run(config: Config, run: RunDirectory, with_eval: bool) -> Seq2SeqPlan:
    """Writes to the token cache only."""
    run.require_translation()
    if run.average_folder.is_dir() and not run.steps():
        raise InputError(
            f"{run.path} has only its average left, which cannot be resumed and which a new run would replace. "
            f"Choose a new `model_dir`, with `train.init_from: {run.path}` to start from that average."
        )
    if run.steps():
        refuse_another_base_model(run, config)
    require_training_data(config)
    eval_sets = read_eval_sets(config) if with_eval else []
    checkpoint = run.newest_intact() if run.steps() else None
    defaults = checkpoint.manifest.defaults if checkpoint else {}
    config = with_defaults(config, defaults)
    tokenizers = choose_tokenizers(config)
    config = with_new_tokens(config, tokenizers)
    manifest = Manifest(architecture=architecture_of(config.model), tokenizer=tokenizers.digest, defaults=defaults)
    stored, origin, base_files = None, "new", {}
    if checkpoint:
        require_match(checkpoint.folder, checkpoint.manifest, config.model, tokenizers)
        before = checkpoint.manifest
        _require_same_adapters(config, before, run)
        manifest.base, manifest.imported_from = before.base, before.imported_from if before.lora else None
        stored = checkpoint.state | (
            {"weights": checkpoint.base() | checkpoint.state["weights"]} if before.base else {}
        )
        origin = f"resuming from step {before.progress.step:,}"
    elif config.train.init_from:
        weights, base = inherited_weights(config, tokenizers)
        stored, origin = {"weights": weights}, f"new, with the weights of {base.description}"
        base_files = base.manifest.files
        manifest.imported_from = base.manifest.imported_from if config.train.lora and not base.manifest.lora else None
    elif config.train.lora:
        log.warning(
            "`train.lora` adapts the model of `train.init_from`. That is not set, so random weights are frozen."
        )
    manifest.lora = _adapter_settings(config)

    if config.decoding.source_prefix and all(corpus.source_prefix is None for corpus in config.data.train):
        log.warning(
            f"Translating will put {config.decoding.source_prefix!r} before each source (`decoding.source_prefix`), "
            "and no corpus has a `source_prefix`. Unless your text has it already, give the corpora that too."
        )
    data = prepare_training_data(config, tokenizers, eval_sets)
    dataset, corpora = data.dataset, _corpora_digest(config.data, tokenizers)
    config = with_decoding_for(config, run.earlier_config() if checkpoint else None, dataset, tokenizers)
    if not checkpoint:
        require_language_codes(config, dataset, tokenizers, eval_sets)
    if checkpoint:
        before = with_data_digests(checkpoint.manifest, checkpoint.folder, run.earlier_config(), config.data, dataset)
        manifest.progress = _resumed_progress(before, config, dataset, corpora)
        origin += describe_changes(run, config)
    if eval_sets:
        judged_by = digest_of([config.train.eval_metric, eval_sets[0].records])
        manifest.progress.selection = carried_over(manifest.progress.selection, judged_by)
        # What a base model could already do is the yardstick for what fine-tuning gains and forgets.
        is_scored_first = bool(stored or eval_sets[0].corpus.name)
        manifest.progress.is_evaluation_due |= is_scored_first and manifest.progress.step == 0
    manifest.progress.is_evaluation_due &= bool(eval_sets)
    manifest.progress.selection.is_outdated = not eval_sets
    manifest.data, manifest.corpora, manifest.seed = dataset.digest, corpora, config.seed
    return Seq2SeqPlan(
        config, run, manifest, stored, origin, with_eval, tokenizers, dataset, data.cache_folder, eval_sets, base_files
    )


def _adapter_settings(config: Config) -> dict[str, Any] | None:
    if (lora := config.train.lora) is None:
        return None
    return lora.model_dump(exclude={"dropout", "targets"}) | {
        "blocks": list(adapted_blocks(config.model, config.train))
    }


def _require_same_adapters(config: Config, before: Manifest, run: RunDirectory) -> None:
    if (now := _adapter_settings(config)) == before.lora:
        return
    change = f"was trained {'with' if before.lora else 'without'} `train.lora`"
    if now and before.lora:
        key = next(key for key in now if now[key] != before.lora[key])
        change = f"was trained with `train.lora.{key}: {before.lora[key]}`"
        change = "has adapters in other blocks (`train.lora.targets`, `train.freeze`)" if key == "blocks" else change
    raise InputError(
        f"The run in {run.path} {change}, which cannot change on the way. Undo the change, or go on from its weights "
        f"in a new `model_dir`, with `train.init_from: {run.path}`."
    )


def _corpora_digest(data: DataConfig, tokenizers: Tokenizers) -> str:
    """A multilingual model's languages are in its rows."""
    digest = training_data_digest(data)
    return digest_of([digest, [each.direction(data) for each in data.train]]) if tokenizers.told_sides else digest


def _resumed_progress(manifest: Manifest, config: Config, dataset: Dataset, corpora: str) -> Progress:
    progress = manifest.progress
    if manifest.data is None or (manifest.data, manifest.seed) == (dataset.digest, config.seed):
        return progress
    if (manifest.corpora, manifest.seed) == (corpora, config.seed):
        log.warning(
            "The training files are unchanged, but they are now read or filtered otherwise, by a newer tfmp or for "
            "another `data.eval`. The run keeps its weights and its step, and begins its current epoch again."
        )
        cursor = Cursor(epoch=progress.cursor.epoch, rows_taken=progress.cursor.rows_taken)
        return progress.model_copy(update={"cursor": cursor})
    if manifest.seed != config.seed:
        change = f"`seed` is {config.seed}, and this run has used {manifest.seed}"
    else:
        change = "The training data (its text, languages, weights, filters or length limits) is not this run's"
    if not config.data.allow_change:
        raise InputError(
            f"{change}, so it cannot resume exactly. Undo the change; or pass --set data.allow_change=true "
            "to go on from the start of the new data; or fine-tune in a new `model_dir` with `train.init_from`."
        )
    log.warning(f"{change}. Going on from the start of the data, as `data.allow_change` permits.")
    return progress.model_copy(update={"cursor": Cursor(rows_taken=progress.cursor.rows_taken)})
