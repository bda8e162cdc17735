"""Runs Keras callbacks between epochs, and keeps what they have learnt in the checkpoint."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from tfmp.checkpoints.manifest import Progress
from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import Trainer
from tfmp.errors import InputError
from tfmp.tasks.keras_model.model import KerasModel
from tfmp.tasks.keras_model.user_code import UserCode
from tfmp.training.task import Evaluation

_GROUP, _ATTRIBUTES, _ARRAY = "callbacks", "attributes", "stored array"
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_IN_ITS_PLACE = {
    "BackupAndRestore": "A run resumes by itself",
    "ModelCheckpoint": 'Give it save_freq="epoch", or use `train.save_every`',
    "ProgbarLogger": "The log shows the progress",
    "TensorBoard": "The run directory has TensorBoard's events already",
    "ThroughputLogger": "The log has those figures already",
}


class Callbacks:
    def __init__(self, model: KerasModel, code: UserCode, callbacks: Sequence[Any], params: dict[str, Any]) -> None:
        self._model, self._code = model, code
        for callback in callbacks:
            _require_epoch_hooks(callback)
        self._named = {f"{n} {type(callback).__name__}": callback for n, callback in enumerate(callbacks)}
        self.list = keras.callbacks.CallbackList(list(callbacks), model=model.model, verbose=0, **params)
        self._epochs_ended, self._logs = 0, dict[str, Any]()
        self._at_start: dict[str, dict[str, str]] = {}
        self._on_device: dict[str, Arrays] = {}

    def __str__(self) -> str:
        return ", ".join(type(callback).__name__ for callback in self._named.values())

    def begin(self, stored: dict[str, Arrays] | None, progress: Progress) -> None:
        """Before the trainer takes the model's variables."""
        for callback in self._named.values() if progress.step else ():
            if isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True  # or it would wipe the earlier epochs
        with self._code.quoting("failed"):
            self.list.on_train_begin()
        self._at_start = {name: _storable(callback, {}, name) for name, callback in self._named.items()}
        self._epochs_ended = progress.cursor.epoch
        if arrays := (stored or {}).get(_GROUP):
            kept = json.loads(arrays[_ATTRIBUTES].tobytes())
            self._epochs_ended = kept["epochs_ended"]
            for name in self._named.keys() & kept.keys():
                vars(self._named[name]).update(_restored(kept[name], arrays))
        self._on_device = {group: self._model.read(group) for group in self._model.variables}

    def before_step(self, trainer: Trainer, progress: Progress) -> None:
        with self._passing_changes_to(trainer):
            self._model.model.reset_metrics()
            self.list.on_epoch_begin(progress.cursor.epoch)

    def after_step(self, trainer: Trainer, progress: Progress, evaluation: Evaluation | None) -> None:
        if self._epochs_ended == progress.cursor.epoch:
            return
        self._on_device = trainer.read_state()
        for group in self._model.variables:
            self._model.write(group, self._on_device[group])
        self._logs, model = self._model.metrics(), self._model.model
        if evaluation:
            results = {"loss": evaluation["fields"]["loss"]} | evaluation["fields"]["metrics"]
            self._logs |= {f"val_{name}": value for name, value in results.items()}
        model.stop_training = False
        with self._passing_changes_to(trainer):
            for callback in self._named.values():
                callback.on_epoch_end(progress.cursor.epoch - 1, self._logs)
                if model.stop_training and not progress.stopped_by:
                    progress.stopped_by = type(callback).__name__
        self._epochs_ended = progress.cursor.epoch

    def end(self) -> None:
        with self._code.quoting("failed"):
            self.list.on_train_end(self._logs)

    def state(self) -> dict[str, Arrays]:
        arrays: Arrays = {}
        kept = json.dumps(self._changes(arrays) | {"epochs_ended": self._epochs_ended})
        return {_GROUP: arrays | {_ATTRIBUTES: np.frombuffer(kept.encode(), np.uint8)}}

    def learnt(self) -> list[dict[str, Any]]:
        """For each callback, the attributes that training has changed."""
        arrays: Arrays = {}
        return [_restored(changes, arrays) for changes in self._changes(arrays).values()]

    def _changes(self, arrays: Arrays) -> dict[str, Any]:
        """Only these are restored, so a resume can still change a setting such as a patience."""
        return {
            name: {
                attribute: text
                for attribute, text in _storable(callback, arrays, name).items()
                if text != self._at_start[name].get(attribute) or _ARRAY in text
            }
            for name, callback in self._named.items()
        }

    @contextmanager
    def _passing_changes_to(self, trainer: Trainer) -> Iterator[None]:
        with self._code.quoting("failed"):
            yield
        for group in self._model.variables:
            before, after = self._on_device[group], self._model.read(group)
            trainer.assign({group: {name: x for name, x in after.items() if not np.array_equal(x, before[name])}})
            self._on_device[group] = after


def _require_epoch_hooks(callback: Any) -> None:
    kinds, name = keras.callbacks, type(callback).__name__
    if not isinstance(callback, kinds.Callback):
        raise InputError(f"`callbacks` has a {name}. Give instances of keras.callbacks.Callback.")
    # tfmp does the one's work itself, and the other's batch hook does nothing between epochs.
    idle = [kinds.TerminateOnNaN, *[kinds.ModelCheckpoint] * (getattr(callback, "save_freq", None) == "epoch")]
    for hook in _BATCH_HOOKS:
        function = getattr(getattr(callback, hook), "__func__", None)
        if function not in [getattr(kind, hook) for kind in (kinds.Callback, *idle)]:
            remedy = _IN_ITS_PLACE.get(name, "Move its work to `on_epoch_end`, or a rate to the optimizer's schedule")
            raise InputError(
                f"The callback {name} has `{hook}`, and tfmp calls callbacks between epochs only, since the host "
                f"runs many steps ahead of the GPU. {remedy}."
            )


def _storable(callback: Any, arrays: Arrays, label: str) -> dict[str, str]:
    """As JSON, each attribute that is made of numbers, text and arrays. Adds those to `arrays`."""
    texts = {}
    for attribute, value in vars(callback).items():
        found: Arrays = {}

        def encode(leaf: Any, found: Arrays = found, key: str = f"{label} {attribute}") -> Any:
            if not (isinstance(leaf, np.ndarray | np.generic) or ops.is_tensor(leaf)):
                raise TypeError
            array = np.array(ops.convert_to_numpy(leaf))
            if not array.ndim:
                return array.item()
            found[name := f"{key} {len(found)}"] = array
            return {_ARRAY: name}

        with suppress(TypeError, ValueError):  # a file, a function or the model
            texts[attribute] = json.dumps(value, default=encode)
            arrays |= found
    return texts


def _restored(texts: dict[str, str], arrays: Arrays) -> dict[str, Any]:
    def decode(entries: dict[str, Any]) -> Any:
        return arrays[entries[_ARRAY]] if _ARRAY in entries else entries

    return {attribute: json.loads(text, object_hook=decode) for attribute, text in texts.items()}
