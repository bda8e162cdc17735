"""What a run of a user's Keras model settles, or refuses, before a framework loads."""

from dataclasses import dataclass
from pathlib import Path

from tfmp.checkpoints.manifest import KERAS_TASK, Manifest
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import Arrays
from tfmp.checkpoints.trained import run_folder
from tfmp.config import Config
from tfmp.errors import InputError
from tfmp.tasks.keras_model.user_code import UserCode
from tfmp.training.changes import describe_changes, flatten, refuse_another_base_model
from tfmp.training.plan import Plan

_IN_THE_MODEL = "Set that in the model's function"
# The settings that are a translation model's, by key or section, with what to do in their place.
_NOT_FOR_KERAS = {
    "data": "The data comes from --data",
    "model": "The model comes from --model",
    "decoding": "Nothing is translated",
    "optimizer": "Give `model.compile` the optimizer and its schedule",
    "train.batch_tokens": "Use `train.batch_size`",
    "train.effective_batch_tokens": "Use `train.effective_batch_size`",
    "train.label_smoothing": "Give that to the loss in `model.compile`",
    "train.rdrop_weight": _IN_THE_MODEL,
    "train.recompute": "Use `keras.RematScope` in the model's function",
    "train.average_last": "Give the optimizer `use_ema=True`",
    "train.lora": "Call `enable_lora` on its layers in the model's function",
    "train.shard_optimizer": "A Keras optimizer keeps its state whole",
    "train.kernels": "Your model runs its own layers",
    "train.fp8_output_layer": "fp8 applies to every dense layer whose sizes allow it",
}
_FOR_BOTH = "optimizer.loss_scale"


@dataclass(frozen=True)
class KerasCode:
    model: UserCode
    data: UserCode
    callbacks: UserCode | None = None


class KerasPlan(Plan):
    def write_setup(self) -> None:
        unused = [key for key in _keys(self.config) if _replacement(key)]
        each_epoch = "eval_every" not in self.config.train.model_fields_set
        self.run.write_config(self.config, without=[*unused, *["train.eval_every"] * each_epoch])


def _keys(config: Config, stated_only: bool = False) -> list[str]:
    return list(flatten(config.model_dump(mode="json", exclude_unset=stated_only)))


def _replacement(key: str) -> str | None:
    remedies = (remedy for part, remedy in _NOT_FOR_KERAS.items() if f"{key}.".startswith(f"{part}."))
    return None if key == _FOR_BOTH else next(remedies, None)


def keras_config(config: Config) -> Config:
    """Refuses a setting that would have no effect."""
    for key in _keys(config, stated_only=True):
        if remedy := _replacement(key):
            raise InputError(f"`{key}` is for translation, and does nothing for your own model. Remove it. {remedy}.")
    metric = config.train.eval_metric if "eval_metric" in config.train.model_fields_set else "loss"
    train = config.train.model_copy(update={"eval_metric": metric.removeprefix("val_")})
    return config.model_copy(update={"train": train})


def plan_keras_run(config: Config, run: RunDirectory, with_eval: bool) -> KerasPlan:
    manifest = Manifest(task=KERAS_TASK, architecture={}, tokenizer="", seed=config.seed)
    stored, origin = None, "new"
    if run.steps():
        refuse_another_base_model(run, config)
        checkpoint = run.newest_intact()
        _require_keras(checkpoint.manifest, run.path, "Choose a new --model_dir.")
        if checkpoint.manifest.seed != config.seed:
            raise InputError(
                f"`seed` is {config.seed}, and this run has used {checkpoint.manifest.seed}, so it cannot resume "
                "exactly. Undo the change, or train in a new --model_dir."
            )
        manifest.progress, stored = checkpoint.manifest.progress, checkpoint.state
        origin = f"resuming from step {manifest.progress.step:,}{describe_changes(run, config)}"
    elif base := config.train.init_from:
        weights, folder = _base_weights(base)
        stored, origin = {"weights": weights}, f"new, with the weights of {folder}"
    manifest.progress.is_evaluation_due &= with_eval
    manifest.progress.selection.is_outdated = not with_eval
    return KerasPlan(config, run, manifest, stored, origin, with_eval)


def _base_weights(path: Path) -> tuple[Arrays, Path]:
    run = RunDirectory.existing(run_folder(path))
    checkpoint, _ = run.select(None if run.path == path else str(path.absolute()))
    _require_keras(checkpoint.manifest, path, "Point `train.init_from` at a run of your own model.")
    return checkpoint.state["weights"], checkpoint.folder


def _require_keras(manifest: Manifest, path: Path, remedy: str) -> None:
    if manifest.task != KERAS_TASK:
        raise InputError(f"{path} holds a translation model. {remedy}")
