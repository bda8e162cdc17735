"""Evaluates a user's model with Keras's own `evaluate`, and writes the finished one."""

import json
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfmp.checkpoints.run_directory import KERAS_MODEL, LAST_KERAS_MODEL, RunDirectory
from tfmp.config import TrainConfig
from tfmp.engines.base import Trainer
from tfmp.engines.keras_internals import metric_directions
from tfmp.errors import InputError
from tfmp.files import digest_of, reporting_write_errors
from tfmp.logs import log
from tfmp.tasks.keras_model.callbacks import Callbacks
from tfmp.tasks.keras_model.data import Split, digest_of_batch, unpacked
from tfmp.tasks.keras_model.model import KerasModel, flat_metrics
from tfmp.training.task import Evaluation


def eval_mode(model: KerasModel, train: TrainConfig) -> str:
    name, known = train.eval_metric, list(model.metrics())
    if name not in known:
        raise InputError(f"`train.eval_metric` is {name}, and the model has no such metric. Use {' or '.join(known)}.")
    mode = train.eval_mode or ("min" if name.endswith("loss") else metric_directions(model.model).get(name))
    if mode is None:
        raise InputError(f"Keras does not say whether a higher {name} is better. Set `train.eval_mode` to max or min.")
    return mode


class KerasEvaluator(keras.callbacks.Callback):
    trainer: Trainer

    def __init__(self, model: KerasModel, split: Split, train: TrainConfig, callbacks: Callbacks | None) -> None:
        super().__init__()
        if split.is_endless:
            raise InputError(f"{split} never ends, so an evaluation would not. Remove its `.repeat()`, or add `.take`.")
        self._owner, self._split, self._metric, self.mode = model, split, train.eval_metric, eval_mode(model, train)
        self._groups = ["weights", "optimizer"] if callbacks else ["weights"]
        self._callbacks = keras.callbacks.CallbackList([self, *(callbacks.list.callbacks if callbacks else ())])
        self._abandoned = threading.Event()
        with closing(split.epoch(0)) as batches:
            if (first := next(batches, None)) is None:
                raise InputError(f"{split} gives no batch. Give it some, or leave out --with_eval.")
        self.digest = digest_of([self._metric, self.mode, split.length, digest_of_batch(first)])

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._abandoned.is_set():
            raise CancelledError

    def precompiling(self, may_use_gpu: threading.Event) -> AbstractContextManager[None]:
        """Keras compiles only by evaluating, which would change the model's metrics under the training."""
        return nullcontext()

    def evaluate(self, before: Mapping[str, Mapping[str, float]], abandoned: threading.Event) -> Evaluation:
        self._abandoned, split = abandoned, self._split
        for group in self._groups:
            self._owner.write(group, self.trainer.group(group))
        data = {"x": split.given}
        if split.is_arrays:
            data = dict(zip(("x", "y", "sample_weight"), unpacked(split.given), strict=True))
            data["batch_size"] = split.batch_size
        with self._owner.quoting("gives a model that cannot be evaluated"):
            results = self._owner.model.evaluate(**data, verbose=0, callbacks=self._callbacks, return_dict=True)
        metrics = flat_metrics(results)
        line = " | ".join(f"{name} {value:.4f}" for name, value in ({"loss": 0.0} | metrics).items())
        score = metrics[self._metric] * (1 if self.mode == "max" else -1)
        return Evaluation(
            score=score, fields={"loss": metrics.pop("loss"), "metrics": metrics}, lines=[line], by_set={}
        )


def obstacle_to_saving(model: Any) -> str | None:
    try:
        json.dumps(keras.saving.serialize_keras_object(model))
    except Exception as error:  # a layer's `get_config` may raise anything
        return " ".join(str(error).split())[:200]
    return None


def write_finished_model(model: KerasModel, run: RunDirectory, callbacks: Callbacks | None) -> None:
    """With the best evaluation's weights, unless a callback has put others in place. The last are then kept too."""

    def load(state: Any) -> None:
        model.restore(state, str(run.path))
        model.optimizer.finalize_variable_values(model.model.trainable_weights)  # a moving average, as in `fit`

    newest = run.newest_intact()
    load(newest.state)
    step, selection = newest.manifest.progress.step, newest.manifest.progress.selection
    what, has_best = f"step {step:,}", not selection.is_outdated and selection.best_step not in (None, step)
    if callbacks:
        before = model.read("weights")
        callbacks.end()
        if any(not np.array_equal(weight, before[name]) for name, weight in model.read("weights").items()):
            what, has_best = "the weights that the callbacks left", False
    (run.path / LAST_KERAS_MODEL).unlink(missing_ok=True)
    if has_best:
        _save(model.model, run.path / LAST_KERAS_MODEL, what)
        best, why = run.best_or_newest(groups=None)
        load(best.state)
        what = f"step {best.manifest.progress.step:,}, {why}"
    _save(model.model, run.path / KERAS_MODEL, what)


def _save(model: Any, path: Path, what: str) -> None:
    is_whole = obstacle_to_saving(model) is None
    path = path if is_whole else path.with_suffix(".weights.h5")
    with reporting_write_errors(path), tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        partial = Path(folder, path.name)  # Keras goes by the name
        (model.save if is_whole else model.save_weights)(partial)
        partial.replace(path)
    log.info(f"Wrote {path} ({what})")
