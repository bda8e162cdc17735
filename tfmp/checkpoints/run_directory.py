"""The layout of a run directory, and which of its checkpoints to use."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import safe_open

from tfmp.checkpoints.manifest import FORMAT, KERAS_TASK, Manifest, Progress
from tfmp.checkpoints.migrations import upgraded_config
from tfmp.checkpoints.store import (
    BASE_FOLDER,
    MANIFEST_NAME,
    Arrays,
    Checkpoint,
    DamagedCheckpointError,
    base_file,
    read_checkpoint,
    read_manifest,
    write_arrays,
)
from tfmp.config import Config, dump_config, load_config
from tfmp.data.tokenizer import FILE_NAMES, Tokenizers
from tfmp.errors import InputError
from tfmp.files import (
    PARTIAL_SUFFIX,
    file_lock,
    file_sha256,
    remove_directory,
    replacing,
    reporting_write_errors,
    write_atomically,
)
from tfmp.logs import log

WEIGHT_GROUPS = ("weights", "ema")
KERAS_MODEL, LAST_KERAS_MODEL = "model.keras", "last.keras"
_WRITTEN_NAMES = ("config.yml", "metrics.jsonl", KERAS_MODEL, LAST_KERAS_MODEL, *FILE_NAMES.values())
_OWN_NAMES = {*_WRITTEN_NAMES, "run.json", "autotune.json", "checkpoints", BASE_FOLDER, "trackers", ".lock"}


def run_that_owns(file: Path) -> Path | None:
    """The run or lone checkpoint that has, or may come to have, a file of its own at this absolute path."""
    for folder in file.parents:
        name = file.relative_to(folder).parts[0]
        if (name in _OWN_NAMES or name.startswith("events.out.")) and RunDirectory(folder).exists():
            return folder
    is_checkpoint = (file.parent / MANIFEST_NAME).is_file()
    return file.parent if is_checkpoint and (file.name == MANIFEST_NAME or file.suffix == ".safetensors") else None


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yml"
        self.metrics_file = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.average_folder = self.checkpoints / "average"
        self._marker = path / "run.json"

    @classmethod
    def existing(cls, path: Path) -> "RunDirectory":
        run = cls(path)
        if not run.exists():
            raise InputError(f"{path} is not a run directory. Give the `model_dir` that `tfmp train` used.")
        return run

    def exists(self) -> bool:
        if not self._marker.is_file():
            return bool(self.steps())
        try:
            version = int(json.loads(self._marker.read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._marker} is unreadable. Restore it, or delete it.") from error
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, from a newer tfmp. Upgrade tfmp to open it.")
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the only writer, and clears what a killed one left half done."""
        if not self.exists():
            for name in _WRITTEN_NAMES:
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} is not a run directory, and a run would overwrite its {name}. "
                        "Choose a new folder for `model_dir`."
                    )
        busy = f"Another tfmp process is writing to {self.path}. Wait for it, or choose another --model_dir."
        with file_lock(self.path / ".lock", busy):
            for leftover in self.checkpoints.glob(f".step-*{PARTIAL_SUFFIX}"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield

    def write_setup(self, config: Config, tokenizers: Tokenizers) -> None:
        """The stored config points at this folder's own files, so the folder can be moved."""
        write_atomically(self._marker, json.dumps({"format": FORMAT}))
        with reporting_write_errors(self.path):
            tokenizers.save(self.path)
        files = {key: Path(name) if name in tokenizers.files else None for key, name in FILE_NAMES.items()}
        self.write_config(config.model_copy(update={"data": config.data.model_copy(update=files)}))

    def keep_base(self, frozen: Arrays, stored: str | None) -> str | None:
        """Returns their digest. `stored` is that of the checkpoint that they come from, whose file may have them."""
        if not frozen:
            return None
        if stored:
            with safe_open(base_file(self.path, stored), "np") as file:
                if set(file.keys()) == frozen.keys():
                    return stored
        new = base_file(self.path, "new")
        with reporting_write_errors(new):
            new.parent.mkdir(exist_ok=True)
            for leftover in new.parent.glob(f".{new.name}.*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            with replacing(new) as partial:
                write_arrays(frozen, partial)
            new.replace(base_file(self.path, digest := file_sha256(new)))
        return digest

    def write_config(self, config: Config, without: Collection[str] = ()) -> None:
        write_atomically(self._marker, json.dumps({"format": FORMAT}))
        write_atomically(self.config_file, dump_config(config.model_copy(update={"model_dir": Path()}), without))

    def read_config(self) -> Config:
        if not self.config_file.is_file():
            raise InputError(f"{self.config_file} is missing. Restore it, or run `tfmp train` again to write it.")
        return upgraded_config(load_config([self.config_file]))

    def earlier_config(self) -> Config | None:
        """For comparing with the one given, so a lost or damaged one is no obstacle."""
        with suppress(InputError, OSError):
            return self.read_config() if self.config_file.read_bytes().strip() else None
        return None

    def require_translation(self) -> None:
        if (manifest := self.newest_manifest()) and manifest.task == KERAS_TASK:
            raise InputError(
                f"{self.path} holds your own Keras model, and this is for translation models. Train it on with "
                f"--model and --data, or open its {KERAS_MODEL} with `keras.saving.load_model`."
            )

    def read_tokenizers(self, source_end_token: bool) -> Tokenizers:
        self.require_translation()
        return Tokenizers.from_directory(self.path, source_end_token)

    def step_folder(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", folder.name) for folder in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_manifest(self) -> Manifest | None:
        """For what all of a run's checkpoints share."""
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpointError):
                return read_manifest(self.step_folder(step))
        return None

    def newest_intact(self, groups: Collection[str] | None = None) -> Checkpoint:
        steps = self.steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet. Train until the first `train.save_every`.")
        for step in reversed(steps):
            try:
                return read_checkpoint(self.step_folder(step), groups)
            except InputError as error:
                if not self.step_folder(step).exists():  # a run in progress has pruned it
                    return self.newest_intact(groups)
                if not isinstance(error, DamagedCheckpointError):
                    raise
                log.warning(f"Passing over the damaged checkpoint {self.step_folder(step)}: {error.problem}.")
        raise InputError(
            f"Every checkpoint in {self.checkpoints} is damaged. Restore one from a backup, or train in a "
            "new `model_dir`."
        )

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resume passed over, so that they can be written anew."""
        for later in (self.step_folder(other) for other in self.steps() if other > step):
            aside = later.with_name(f"damaged-{later.name}")
            with reporting_write_errors(aside):
                shutil.rmtree(aside, ignore_errors=True)
                later.rename(aside)

    def steps_to_average(self) -> list[int]:
        """The scheduled ones, which are evenly spaced, and the newest."""
        steps = self.steps()
        return [*filter(self._is_scheduled, steps[:-1]), *steps[-1:]]

    def _is_scheduled(self, step: int) -> bool:
        with suppress(DamagedCheckpointError):
            return read_manifest(self.step_folder(step)).is_scheduled
        return True

    def prune(self, keep: int, best_step: int | None) -> None:
        """Keeps that many scheduled checkpoints, the best, and the newest with one to fall back on."""
        steps = self.steps()
        kept = {best_step, *steps[-min(keep, 2) :], *list(filter(self._is_scheduled, steps))[-keep:]}
        for step in steps:
            if step not in kept:
                with reporting_write_errors(self.step_folder(step)):
                    remove_directory(self.step_folder(step))

    def select(self, choice: str | None) -> tuple[Checkpoint, str]:
        """The weights that `--checkpoint` names, and what they are.

        By default: the average if it is current and has won, else the best, else the newest.
        """
        if choice is None:
            return self._select_by_rule()
        if choice == "latest":
            return self.newest_intact(WEIGHT_GROUPS), "the newest"
        folder = self._named_folder(choice)
        if (not (folder / MANIFEST_NAME).exists() and folder.parent != self.checkpoints) or not folder.is_dir():
            raise InputError(
                f"There is no checkpoint {choice!r} in {self.path}. Give latest, best, average (after `tfmp "
                f"average`), a checkpoint's folder, or one of the steps {self.steps()}."
            )
        return read_checkpoint(folder, WEIGHT_GROUPS), "as asked"

    def steps_in_current_average(self, newest: Progress) -> list[int]:
        """Empty unless it was made from the newest checkpoint, and not from an earlier training of the same step."""
        average = read_manifest(self.average_folder)
        return average.averaged_steps if average.progress == newest else []

    def _named_folder(self, choice: str) -> Path:
        if choice == "best":
            best = self.newest_intact(()).manifest.progress.selection.best_step
            if best is None:
                raise InputError(f"{self.path} has no best checkpoint. Train with --with_eval, or use latest.")
            return self.step_folder(best)
        if choice.isdecimal():
            return self.step_folder(int(choice))
        return self.checkpoints / choice if (self.checkpoints / choice).is_dir() else Path(choice)

    def _select_by_rule(self) -> tuple[Checkpoint, str]:
        has_average = self.average_folder.is_dir()
        if has_average and not self.steps():
            return read_checkpoint(self.average_folder, WEIGHT_GROUPS), "the only one"
        try:
            is_default = has_average and read_manifest(self.average_folder).is_default
            if is_default and (steps := self.steps_in_current_average(self.newest_intact(()).manifest.progress)):
                description = f"the average of {len(steps)} checkpoints up to the newest"
                return read_checkpoint(self.average_folder, WEIGHT_GROUPS), description
        except DamagedCheckpointError as error:
            log.warning(f"{error} It is passed over.")
        return self.best_or_newest()

    def best_or_newest(self, groups: Collection[str] | None = WEIGHT_GROUPS) -> tuple[Checkpoint, str]:
        selection = self.newest_intact(()).manifest.progress.selection
        try:
            if selection.best_step is not None and not selection.is_outdated:
                return read_checkpoint(self.step_folder(selection.best_step), groups), "the best in evaluation"
        except DamagedCheckpointError as error:
            log.warning(f"{error} Using the newest.")
        return self.newest_intact(groups), "the newest"
