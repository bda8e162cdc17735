"""A user's Keras model, held to `model.fit`, to itself after a resume, and to itself however an update is split."""

import re
import signal
import time
from dataclasses import replace

import keras
import numpy as np
import pytest

from tests.steps import relative_error
from tests.support import events
from tests.tasks import nets
from tfmp.api import train_keras
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.engines import choosing
from tfmp.errors import DivergedError, InputError, StoppedError
from tfmp.kernels.fused import FusedKernels
from tfmp.precisions import PRECISIONS
from tfmp.tasks.keras_model.task import KerasTask
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.step import TrainingStep
from tfmp.training.trainer import Session

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*does not support masking")]
IN_ORDER = ("train.batch_size=8", "train.shuffle=false")
SLOW = {"marks": pytest.mark.slow}


def weights_of(result):
    return keras.saving.load_model(result.model_dir / "model.keras", compile=False).get_weights()


def state_of(result):
    state = RunDirectory(result.model_dir).newest_intact().state
    return {(group, name): array.tolist() for group in ("weights", "optimizer") for name, array in state[group].items()}


def assert_close(ours, theirs, tolerance=2e-5):
    for mine, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, wanted, atol=tolerance)


def fitted(build, data, **options):
    keras.utils.set_random_seed(1)
    model = build()
    start = model.get_weights()
    history = model.fit(nets.dataset(data("train")), **{"epochs": 2} | options, verbose=0, shuffle=False).history
    assert max(np.abs(a - b).max() for a, b in zip(start, model.get_weights(), strict=True)) > 0.01
    return model, history


def stop_by_signal(monkeypatch, at):
    run_step = Session.run_step

    def signalling(self, *arguments):
        run_step(self, *arguments)
        if self.step == at:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Session, "run_step", signalling)


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (nets.conv, nets.images),
        pytest.param(nets.recurrent, nets.tokens, **SLOW),
        pytest.param(nets.bert, nets.sentences, **SLOW),
        pytest.param(nets.bert_with_adamw, nets.sentences, **SLOW),
    ],
)
def test_it_ends_with_the_weights_of_fit_and_resumes_exactly(train, backend, monkeypatch, build, data):
    whole = train("whole", build, data, *IN_ORDER, "train.log_every=4")
    model, history = fitted(build, data)
    assert_close(weights_of(whole), model.get_weights())
    logged = events(whole.model_dir, "train")
    for name, values in history.items():
        if name.endswith("_loss") and backend == "tensorflow":
            continue  # there `fit` lets a short batch count as a whole one in each output's loss
        assert [(event["metrics"] | event)[name] for event in logged] == pytest.approx(values, rel=1e-4)
    assert logged[-1]["examples_per_s"] / logged[-1]["steps_per_s"] == pytest.approx(7)

    stop_by_signal(monkeypatch, at=5)
    with pytest.raises(StoppedError):
        train("resumed", build, data, *IN_ORDER)
    assert state_of(train("resumed", build, data, *IN_ORDER)) == state_of(whole)


@pytest.mark.parametrize(
    ("build", "data"),
    [
        pytest.param(nets.plain_conv, nets.images, **SLOW),
        (nets.tagger, nets.tokens),
        pytest.param(nets.recurrent, nets.tokens, **SLOW),
        pytest.param(nets.plain_bert, nets.sentences, **SLOW),
    ],
)
def test_without_batch_norm_two_replicas_match_one_with_twice_the_batch(train, build, data):
    """An epoch's updates are 8 + 8 and 8 + 4 examples."""
    one = train("one", build, data, "train.batch_size=16", "train.log_every=2")
    two = train("two", build, data, "train.batch_size=8", "train.log_every=2", "num_gpus=2")
    assert_close(weights_of(two), weights_of(one))
    for ours, theirs in zip(*(events(each.model_dir, "train") for each in (two, one)), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)


@pytest.mark.slow
def test_with_batch_norm_and_dropout_two_replicas_match_accumulation(train):
    summed = train("summed", nets.conv, nets.image_batches, "train.effective_batch_size=16", "xla=true")
    assert_close(weights_of(train("two", nets.conv, nets.image_batches, "num_gpus=2", "xla=true")), weights_of(summed))


OPTIMIZERS = {
    "its own update": lambda: keras.optimizers.Nadam(0.05),
    "a moving average": lambda: keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5),
    "several": lambda: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.05), {".*bias": keras.optimizers.SGD(0.1, 0.9)})
    ),
}


@pytest.mark.slow("jax")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_takes_the_steps_that_it_takes_in_fit(train, kind):
    def build():
        model = nets.linear()
        model.compile(OPTIMIZERS[kind](), "mse")
        return model

    train("run", build, nets.points, *IN_ORDER, "train.max_steps=2")
    assert_close(weights_of(train("run", build, nets.points, *IN_ORDER)), fitted(build, nets.points)[0].get_weights())


def noisy_dataset(shuffled):
    def batches(split):
        import tensorflow as tf

        data = shuffled(tf.data.Dataset.from_tensor_slices(nets.points(split)))
        return data.map(lambda x, y: (x + tf.random.uniform([3]), y)).batch(5)

    return batches


class NoisyPoints(keras.utils.PyDataset):
    def __init__(self, split):
        super().__init__()
        self.x, self.y = nets.points(split)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.x[index::4] + np.random.random((5, 3)), self.y[index::4]


@pytest.mark.slow("tensorflow")
@pytest.mark.parametrize(
    "data",
    [
        pytest.param(nets.points, id="arrays"),
        pytest.param(NoisyPoints, id="PyDataset"),
        pytest.param(noisy_dataset(lambda data: data), id="tf.data"),
        pytest.param(noisy_dataset(lambda data: data.shuffle(20).shuffle(4)), id="shuffled twice"),
        pytest.param(noisy_dataset(lambda data: data.shuffle(20).cache().shuffle(4)), id="cached", **SLOW),
    ],
)
def test_random_data_differs_in_each_epoch_and_resumes_at_its_place(train, data, capsys):
    settings = ("train.batch_size=5", "train.max_epochs=3", "train.save_every=4")
    whole = train("whole", nets.linear, data, *settings)
    run = RunDirectory(whole.model_dir)
    first_batches = {run.select(str(step))[0].manifest.progress.cursor.digest for step in (4, 8)}
    assert len(first_batches) == 2
    train("resumed", nets.linear, data, *settings, "train.max_steps=10")
    assert state_of(train("resumed", nets.linear, data, *settings)) == state_of(whole)
    log = capsys.readouterr().err
    assert "not exactly" not in log and "changed: train.max_steps 10 -> 100000)" in log


@pytest.mark.slow("tensorflow")
def test_changed_data_or_another_model_is_noticed_on_a_resume(train, capsys):
    train("run", nets.linear, nets.points, "train.batch_size=5", "train.max_steps=2")
    with pytest.raises(InputError, match="has had 2 batches of its epoch"):
        train("run", nets.linear, nets.points, "train.batch_size=20")
    with pytest.raises(InputError, match=r"does not fit the checkpoint .* is of shape"):
        train("run", nets.recurrent, nets.tokens, "train.batch_size=5")
    train("run", nets.linear, lambda _: nets.points("eval"), "train.batch_size=5")
    assert "gives another batch at this place" in capsys.readouterr().err


@pytest.mark.slow("tensorflow")
def test_the_best_evaluation_is_the_finished_model_and_patience_stops_the_run(train, cli):
    settings = (*IN_ORDER, "train.max_epochs=9", "train.early_stopping.patience=2", "train.eval_metric=val_mae")
    result = train("run", nets.linear, nets.points, *settings, with_eval=True)
    evaluated = events(result.model_dir, "eval")
    assert [(event["step"], event["is_best"]) for event in evaluated] == [(3, True), (6, False), (9, False)]
    for name, event in (("model.keras", evaluated[0]), ("last.keras", evaluated[-1])):
        model = keras.saving.load_model(result.model_dir / name)
        assert model.evaluate(*nets.points("eval"), verbose=0) == pytest.approx(
            [event["loss"], event["metrics"]["mae"]]
        )
    best = weights_of(result)
    (result.model_dir / "model.keras").unlink()  # as if a kill had come just after the last save
    assert_close(weights_of(train("run", nets.linear, nets.points, *settings, with_eval=True)), best)
    tuned = train(
        "tuned", nets.linear, nets.points, f"train.init_from={result.model_dir}", "train.freeze=[sequential/only/k]"
    )
    assert [np.array_equal(*pair) for pair in zip(weights_of(tuned), best, strict=True)] == [True, False]
    cli.ok("report", result.model_dir, "--output", result.model_dir.parent / "report.html")
    for command in (
        ["export", "--format", "keras", "--output_dir", result.model_dir.parent / "out"],
        ["average", "--last", 2],
        ["train", "--config", result.model_dir / "config.yml"],
    ):
        assert "holds your own Keras model" in cli.refused(*command, "--model_dir", result.model_dir)


def halving(epoch, rate):
    return rate * 0.9


@pytest.mark.slow("tensorflow")
def test_callbacks_do_what_they_do_in_fit_through_a_resume(train, tmp_path, monkeypatch):
    def callbacks(log):
        return [
            keras.callbacks.LearningRateScheduler(halving),
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            keras.callbacks.CSVLogger(tmp_path / log),
            keras.callbacks.TerminateOnNaN(),
        ]

    held_out = nets.dataset(nets.points("eval"))
    model, history = fitted(
        nets.linear, nets.points, epochs=9, callbacks=callbacks("fit.csv"), validation_data=held_out
    )
    stop_by_signal(monkeypatch, at=8)
    arguments = ("run", nets.linear, nets.points, *IN_ORDER, "train.max_epochs=9")
    with pytest.raises(StoppedError):
        train(*arguments, callbacks=callbacks("tfmp.csv"), with_eval=True)
    result = train(*arguments, callbacks=callbacks("tfmp.csv"), with_eval=True)
    assert result.step == 3 * len(history["loss"]) == 15
    assert result.callback_attributes[2]["stopped_epoch"] == 4
    assert_close(weights_of(result), model.get_weights())
    ours, theirs = (np.genfromtxt(tmp_path / log, delimiter=",", names=True) for log in ("tfmp.csv", "fit.csv"))
    assert ours.dtype.names == theirs.dtype.names
    np.testing.assert_allclose(ours.tolist(), theirs.tolist(), rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", **SLOW)])
def test_16_bits_follow_fp32_and_an_overflow_only_lowers_the_scale(train, precision):
    result = train("run", nets.linear, nets.points, f"precision={precision}", "train.max_epochs=9", "train.log_every=1")
    logged = events(result.model_dir, "train")
    skipped = sum(event["skipped_steps"] for event in logged)
    assert (skipped > 0, logged[-1]["loss_scale"]) == (
        (True, 2**14 / 2**skipped) if precision == "fp16" else (False, None)
    )
    keras.config.set_dtype_policy("float32")
    exact = train("exact", nets.linear, nets.points, f"train.max_epochs={9 - skipped}")
    for ours, theirs in zip(weights_of(result), weights_of(exact), strict=True):
        assert 0 < np.abs(ours - theirs).max() < 0.02


@pytest.mark.slow("jax")
def test_in_fp8_each_dense_layer_that_fits_gets_its_gradient_to_scale(train, monkeypatch, capsys):
    """In Triton's interpreter, which has no bf16 and cannot run under XLA. The first step only measures."""
    from tests.kernels.triton_interpreter import launch

    first = (*IN_ORDER, "train.batch_size=60", "train.log_every=1")
    keras.utils.set_random_seed(1)
    start, exact = (
        nets.attentive().get_weights(),
        train("exact", nets.attentive, nets.vectors, *first, "train.max_epochs=1"),
    )
    monkeypatch.setitem(PRECISIONS, "fp8", replace(PRECISIONS["fp8"], policy="float32"))
    monkeypatch.setattr(KernelChoice, "build", lambda _: FusedKernels(launch, ["fp8 casts"]))
    monkeypatch.setattr(train_keras, "verified_fp8_casts", lambda *_: KernelChoice(("fp8 casts",)))
    monkeypatch.setattr(KerasTask, "_require_xla", lambda _: None)
    choose = choosing.choose_runtime
    monkeypatch.setattr(choosing, "choose_runtime", lambda *given: (replace(choose(*given)[0], precision="fp8"), ""))
    narrow = train("fp8", nets.attentive, nets.vectors, *first)
    assert "5 dense layers; in bf16 for their shape or kind: pooling, narrow" in capsys.readouterr().err
    assert [event["skipped_steps"] for event in events(narrow.model_dir, "train")] == [1, 0]
    steps = zip(start, weights_of(narrow), weights_of(exact), strict=True)
    errors = [
        relative_error(ours - was, theirs - was) for was, ours, theirs in steps if np.abs(theirs - was).max() > 1e-6
    ]
    assert 0.01 < max(errors) < 0.3, errors


@pytest.mark.parametrize("xla", ["true", pytest.param("null", **SLOW)])
def test_the_check_of_the_step_counts_its_flops_and_leaves_no_trace(train, monkeypatch, xla):
    """It is made on GPUs only."""
    plain, reports = train("plain", nets.linear, nets.points, f"xla={xla}"), []
    initialize = TrainingStep.__init__

    def checking(self, engine, task, stored):
        initialize(self, engine, task, stored)
        reports.append((train_keras.check_keras_step(self, task), task.flops_an_example))

    monkeypatch.setattr(TrainingStep, "__init__", checking)
    assert state_of(train("checked", nets.linear, nets.points, f"xla={xla}")) == state_of(plain)
    ((report, flops),) = reports
    assert flops == 2 * 2 * 3  # forward, and the kernel's gradient
    assert (report.checks[0].name, report.checks[0].status) == ("step placement", "pass")


@pytest.mark.slow
def test_on_tensorflow_a_layer_that_runs_in_cudnn_is_kept_out_of_bf16(train, backend, capsys):
    def build():
        model = nets.recurrent()
        model.layers[1].forward_layer.supports_jit = False  # as Keras marks it on a GPU
        return model

    result = train("run", build, nets.tokens, "precision=bf16", "train.max_steps=2")
    assert ("Float32:   forward_lstm, as" in capsys.readouterr().err) == (backend == "tensorflow")
    assert_close(weights_of(result), weights_of(train("exact", nets.recurrent, nets.tokens, "train.max_steps=2")), 0.01)


@pytest.mark.slow("tensorflow")
def test_a_starved_device_is_reported(train, capsys):
    class Slow(NoisyPoints):
        def __getitem__(self, index):
            time.sleep(0.05)
            return super().__getitem__(index)

    train("run", nets.linear, Slow, "train.max_epochs=16", "train.log_every=32")
    assert re.search("Input is the limit.*a PyDataset `workers`", capsys.readouterr().err)


@pytest.mark.slow("tensorflow")
def test_a_py_dataset_may_fill_the_same_arrays_for_every_batch(train):
    class Refilling(NoisyPoints):
        arrays = (np.zeros((5, 3), np.float32), np.zeros((5, 1), np.float32))

        def __getitem__(self, index):
            self.arrays[0][:], self.arrays[1][:] = super().__getitem__(index)
            return self.arrays

    assert_close(*(weights_of(train(data.__name__, nets.linear, data)) for data in (Refilling, NoisyPoints)))


@pytest.mark.slow("tensorflow")
def test_a_model_that_keras_cannot_save_whole_leaves_its_weights(train, capsys):
    class Unsaveable(keras.layers.Dense):
        def get_config(self):
            raise NotImplementedError("no config")

    def build():
        model = keras.Sequential([keras.Input((3,)), Unsaveable(1)])
        model.compile("sgd", "mse")
        return model

    result, model = train("run", build, nets.points), build()
    assert "will end with model.weights.h5: no config" in capsys.readouterr().err
    model.load_weights(result.model_dir / "model.weights.h5")
    stored = RunDirectory(result.model_dir).newest_intact().state["weights"]
    assert sorted(x.tolist() for x in stored.values() if x.ndim == 2) == [model.get_weights()[0].tolist()]


def test_bad_data_in_mid_run_loses_no_step_and_nan_is_a_divergence(train, tmp_path):
    class Failing(NoisyPoints):
        def __len__(self):
            return 50

        def __getitem__(self, index):
            return super().__getitem__(0 if index < 40 else 1 // 0)

    with pytest.raises(InputError, match=r"in `__getitem__`, line \d+: ZeroDivisionError"):
        train("failing", nets.linear, Failing, "train.shuffle=false")
    assert 20 < RunDirectory(tmp_path / "failing").steps()[-1] < 40
    with pytest.raises(DivergedError, match=r"arose in the output of only.*NaN in the data"):
        train("nan", nets.linear, lambda split: tuple(np.nan * x for x in nets.points(split)))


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
