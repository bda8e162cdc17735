"""A user's Keras model, held to `model.fit`, to itself after a resume, and to itself however an update is split."""

import signal
from dataclasses import replace

import keras
import numpy as np
import pytest

from tests.steps import relative_error
from tests.support import events
from tests.tasks import nets
from tests.tasks.runs import IN_ORDER, SLOW, assert_close, state_of, weights_of
from tfmp.api import train_keras
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.engines import choosing
from tfmp.errors import StoppedError
from tfmp.kernels.fused import FusedKernels
from tfmp.precisions import PRECISIONS
from tfmp.tasks.keras_model.task import KerasTask
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.step import TrainingStep
from tfmp.training.trainer import Session

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*does not support masking")]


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


@pytest.mark.slow("jax")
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
