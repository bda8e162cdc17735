"""Turns an OpenNMT-tf run into a tfmp run directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tfmp.api.new_run import write_imported_run
from tfmp.checkpoints.store import Blocks
from tfmp.config import Config
from tfmp.data.tokenizer import Tokenizers
from tfmp.files import require_empty
from tfmp.importers.opennmt.architecture import settle_architecture
from tfmp.importers.opennmt.catalog import Keys, find_model_type
from tfmp.importers.opennmt.checkpoint import (
    TheirCheckpoint,
    named_checkpoint,
    newest_checkpoint,
    read_opennmt_checkpoint,
)
from tfmp.importers.opennmt.config import Note, TheirConfig
from tfmp.importers.opennmt.data_keys import carry_data
from tfmp.importers.opennmt.draft import Draft
from tfmp.importers.opennmt.frozen_layers import carry_frozen_layers
from tfmp.importers.opennmt.optimizer_keys import carry_optimizer
from tfmp.importers.opennmt.tokenization import carry_tokenizers
from tfmp.importers.opennmt.training_keys import carry_training
from tfmp.importers.opennmt.unsupported import leave_the_rest
from tfmp.importers.opennmt.weights import converted_weights, stored_architecture
from tfmp.logs import log

_DEFINITION = "model_description.py"  # OpenNMT-tf writes it beside the checkpoints


@dataclass(frozen=True)
class Request:
    configs: Sequence[Path]
    model_type: str
    output_dir: Path
    definition: Path | None = None
    heads: int | None = None
    checkpoint_path: Path | None = None
    with_weights: bool = True
    force_auto_config: bool = False


@dataclass(frozen=True)
class Imported:
    config: Config
    checkpoint: TheirCheckpoint | None
    left_behind: list[Note]
    changed: list[Note]


def import_opennmt(request: Request) -> Imported:
    """Writes all of the run directory or nothing, and only reads the original."""
    model_type = find_model_type(request.model_type)
    require_empty(request.output_dir)
    opennmt = TheirConfig(request.configs)
    model_dir = opennmt.path("model_dir")
    prefix = _choose_checkpoint(request, model_dir)
    checkpoint = read_opennmt_checkpoint(prefix) if prefix else None
    beside = (place / _DEFINITION for place in (prefix and prefix.parent, model_dir) if place)
    definition = request.definition or next((path for path in beside if path.is_file()), None)
    stored = stored_architecture(checkpoint) if checkpoint else {}
    model = settle_architecture(request.model_type, definition, stored, request.heads, opennmt.left_behind)
    if opennmt.switch("auto_config") is not False or request.force_auto_config:
        opennmt.add_defaults(model_type.auto_config(model["hidden_size"]))

    tokenizers = carry_tokenizers(opennmt, model_dir)
    config = _carry_config(opennmt, model, tokenizers, model_dir)
    weights = converted_weights(checkpoint, config.model, tokenizers.vocabulary) if checkpoint else None
    whole = {name: Blocks(weight.shape, [weight]) for name, weight in (weights or {}).items()}
    write_imported_run(request.output_dir, config, tokenizers, whole, checkpoint.step if checkpoint else 0)
    if checkpoint:
        _note_what_restarts(opennmt, checkpoint)
    return Imported(config, checkpoint, opennmt.left_behind, opennmt.changed)


def _choose_checkpoint(request: Request, model_dir: Path | None) -> Path | None:
    if not request.with_weights:
        return None
    if request.checkpoint_path:
        return named_checkpoint(request.checkpoint_path)
    prefix = newest_checkpoint(model_dir) if model_dir else None
    if prefix is None:
        where = f"There is no checkpoint in {model_dir}" if model_dir else "The config has no `model_dir`"
        log.warning(f"{where}, so no weights come along. If there is one, name it with --checkpoint_path.")
    elif newest_checkpoint(average := prefix.parent / "avg"):
        log.info(f"Taking the newest checkpoint. For the average, pass --checkpoint_path {average}")
    return prefix


def _carry_config(opennmt: TheirConfig, model: Keys, tokenizers: Tokenizers, model_dir: Path | None) -> Config:
    is_shared = tokenizers.source.tokens == tokenizers.target.tokens
    if model["tie_embeddings"] == "auto":
        model = model | {"tie_embeddings": "all" if is_shared else "target"}
    if model["tie_embeddings"] in ("all", "inputs") and not is_shared:
        raise opennmt.refusal(
            "data.target_vocabulary", "is not the source's, and the model shares one table. Give both the same file"
        )
    draft = Draft(opennmt)
    draft.set("model", dict(model))
    draft.set("data.source_end_token", tokenizers.source_end_token)
    draft.set("data.vocab_size", len(tokenizers.target))
    carry_data(opennmt, draft, model_dir, tokenizers.source_end_token)
    carry_optimizer(opennmt, draft)
    carry_training(opennmt, draft)
    carry_frozen_layers(opennmt, draft, model)
    leave_the_rest(opennmt)
    return draft.finish()


def _note_what_restarts(opennmt: TheirConfig, checkpoint: TheirCheckpoint) -> None:
    name = checkpoint.prefix.name
    opennmt.left_behind.append(Note("optimizer state", name, "Adam's moments start from zero; the schedule goes on."))
