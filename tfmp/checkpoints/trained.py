"""A trained model, read from its run directory and checked against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tfmp.checkpoints.manifest import Manifest, architecture_changes
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import MANIFEST_NAME, Arrays
from tfmp.config import Config, ModelConfig
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError


@dataclass(frozen=True)
class Trained:
    config: Config
    tokenizers: Tokenizers
    weights: Arrays
    description: str
    manifest: Manifest


def run_folder(path: Path) -> Path:
    """The run that a checkpoint's folder lies in, or else the path itself."""
    if not (path / MANIFEST_NAME).exists():
        return path
    if not RunDirectory(run := path.resolve().parent.parent).exists():
        raise InputError(
            f"The checkpoint {path} lies outside its run, which has its tokenizer and config. Put it back in that "
            "run's `checkpoints` folder."
        )
    return run


def open_trained(
    model_dir: Path, choice: str | None = None, raw_weights: bool = False, without_base: bool = False
) -> Trained:
    """`model_dir` may be the folder of one of a run's checkpoints, which is then the choice."""
    run = RunDirectory.existing(run_folder(model_dir))
    checkpoint, reason = run.select(choice if run.path == model_dir else str(model_dir.absolute()))
    config = run.read_config()
    tokenizers = run.read_tokenizers(config.data.source_end_token).prompted(config.data.prompt)
    require_match(checkpoint.folder, checkpoint.manifest, config.model, tokenizers)
    kind = "" if "ema" not in checkpoint.state else ", raw weights" if raw_weights else ", moving average"
    weights = (checkpoint.trained_weights if without_base else checkpoint.inference_weights)(raw_weights)
    return Trained(config, tokenizers, weights, f"{checkpoint.folder} ({reason}{kind})", checkpoint.manifest)


def open_ensemble(model_dirs: Sequence[Path], choice: str | None, raw_weights: bool) -> list[Trained]:
    members = [open_trained(folder, choice, raw_weights) for folder in model_dirs]
    first = members[0]
    for member in members[1:]:
        if member.tokenizers.digest != first.tokenizers.digest:
            raise InputError(
                f"The models of an ensemble must share one tokenizer, and {member.description} has another than "
                f"{first.description}. Train the others with the first's, as `data.sentencepiece_model`, or fine-tune "
                "them from one base model."
            )
        mine, theirs = ((each.config.model.is_decoder_only, each.tokenizers.prompt) for each in (member, first))
        if mine != theirs:
            raise InputError(
                f"{member.description} reads its source in another way than {first.description}. The models of an "
                "ensemble must share one `data.prompt`, and all have an encoder or none."
            )
    return members


def require_match(folder: Path, manifest: Manifest, model: ModelConfig, tokenizers: Tokenizers) -> None:
    differences = architecture_changes(manifest, model)
    if manifest.tokenizer != tokenizers.digest:
        differences.append("the tokenizer (its files or `data.source_end_token`) is another")
    if differences:
        raise InputError(
            f"The config does not fit the checkpoint {folder}: {'; '.join(differences)}. "
            "Undo the change, or train in a new `model_dir`."
        )
