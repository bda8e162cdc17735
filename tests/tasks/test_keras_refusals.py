"""Keras models, data and callbacks that could not be trained rightly."""

import keras
import numpy as np
import pytest

from tests.tasks import nets
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.errors import InputError

pytestmark = pytest.mark.engine


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


class Noise(keras.layers.Layer):
    def call(self, x):
        return x + keras.random.normal((1,))

    def compute_output_shape(self, shape):
        return shape


def compiled(*layers, kind=keras.Sequential, optimizer="sgd", loss="mse"):
    def build():
        model = kind([keras.Input((3,)), *(make() for make in layers), keras.layers.Dense(1, dtype="float32")])
        model.compile(optimizer() if callable(optimizer) else optimizer, loss)
        return model

    return build


def stateful():
    model = keras.Sequential([keras.Input((3, 1), batch_size=4), keras.layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    return model


ON_BATCH = keras.callbacks.LambdaCallback(on_train_batch_end=print)


REFUSED = {
    "its own `train_step`": (compiled(kind=OwnStep), nets.points),
    "has no loss|No loss": (compiled(loss=None), nets.points),
    "SeedGenerator": (compiled(Noise), nets.points),
    "assigns to its trainable weight": (
        compiled(lambda: keras.layers.SpectralNormalization(keras.layers.Dense(2))),
        nets.points,
    ),
    "none of its layers has the policy": (compiled(), nets.points, "precision=bf16"),
    "`train.effective_batch_size` in its place": (
        compiled(optimizer=lambda: keras.optimizers.SGD(gradient_accumulation_steps=2)),
        nets.points,
    ),
    "is no mean": (compiled(loss=keras.losses.MeanSquaredError("sum")), nets.points, "num_gpus=2"),
    "Remove `stateful`": (stateful, lambda _: (np.ones((8, 3, 1)), np.ones(8)), "num_gpus=2", "train.batch_size=4"),
    "`optimizer.learning_rate` is for translation": (nets.linear, nets.points, "optimizer.learning_rate=1"),
    "Use `train.batch_size`": (nets.linear, nets.points, "train.batch_tokens=512"),
    "returned a list": (nets.linear, lambda split: list(nets.points(split))),
    r"arrays of \[3, 20\] examples": (nets.linear, lambda split: (nets.points(split)[0], np.ones(3))),
    "needs `.batch`": (nets.linear, lambda _: nets.dataset((np.ones((4, 3)), np.ones(4))).unbatch()),
    "x as text": (nets.linear, lambda _: (np.array(["a"]), np.ones(1))),
    "gives batches of 8": (nets.linear, lambda split: nets.dataset(nets.points(split)), "train.batch_size=4"),
    "Use loss or mae": (nets.linear, nets.points, "train.eval_metric=accuracy"),
    "never ends": (nets.linear, lambda split: nets.dataset(nets.points(split)).repeat()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_not_be_trained_rightly_is_refused_before_the_run_begins(train, tmp_path, message):
    with pytest.raises(InputError, match=message):
        train("run", *REFUSED[message], with_eval=True)
    assert not RunDirectory(tmp_path / "run").exists()


@pytest.mark.parametrize(
    "callback", [ON_BATCH, keras.callbacks.ProgbarLogger(), keras.callbacks.ModelCheckpoint("a.keras", save_freq=5)]
)
def test_a_callback_on_batches_is_refused_by_name(train, callback):
    with pytest.raises(InputError, match=f"The callback {type(callback).__name__} has `on_train_batch_"):
        train("run", nets.linear, nets.points, callbacks=[callback])
