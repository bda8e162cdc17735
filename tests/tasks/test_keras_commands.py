"""A user's Keras model from the command line and from Python, in processes of their own."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import tfmp
from tests.namespace import private_network
from tests.support import ROOT, events
from tests.tasks import nets

pytestmark = pytest.mark.engine
NETS = nets.__file__
FROM_TFDS = """
import keras, tensorflow as tf, tensorflow_datasets as tfds

def build():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model

def batches(split):
    name = {{"train": "train", "eval": "validation"}}[split]
    pairs = tfds.builder_from_directory({folder!r}).as_dataset(split=name, shuffle_files=True)
    lengths = pairs.map(lambda pair: tuple(tf.strings.length(pair[side])[None] / 50 for side in ("en", "de")))
    return lengths.shuffle(64).batch(32)
"""


def weights_in(folder):
    return keras.saving.load_model(folder / "model.keras", compile=False).get_weights()


@pytest.mark.slow
def test_the_manual_s_example_is_logged_against_fp32_and_evaluated(cli, tmp_path):
    example = ROOT / "examples" / "own_model.py"
    flags = ("--model", f"{example}:build", "--data", f"{example}:batches", "--model_dir", tmp_path, "--device", "cpu")
    settings = ("--set=train.max_steps=8", "--set=train.log_every=4", "--precision", "bf16")
    with cli.start("train", *flags, *settings, "--with_eval") as process:
        log = process.communicate()[1]
    assert process.returncode == 0, log
    (baseline,), last = events(tmp_path, "baseline"), events(tmp_path, "train")[-1]
    assert (baseline["precision"], baseline["tf32"]) == ("fp32", False)
    assert last["speedup_vs_fp32"] == pytest.approx(last["examples_per_s"] / baseline["examples_per_s"])
    assert "tokens_per_s" not in last and "examples/s" in log
    assert [event["step"] for event in events(tmp_path, "eval")] == [8]
    assert keras.saving.load_model(tmp_path / "model.keras").get_layer("stem").compute_dtype == "bfloat16"


@pytest.mark.slow
def test_python_s_train_gives_the_callbacks_what_they_learnt(backend, tmp_path):
    history = keras.callbacks.History()
    config = {"model_dir": str(tmp_path), "backend": backend, "device": "cpu", "train": {"max_epochs": 3}}
    assert tfmp.train(config, model=nets.linear, data=nets.points, callbacks=[history]).step == 3
    assert history.history["loss"] == pytest.approx([event["loss"] for event in events(tmp_path, "train")])


@pytest.mark.slow
def test_two_workers_match_one_that_accumulates(cli, train, tmp_path):
    settings = ("train.batch_size=8", "train.max_epochs=2", "train.effective_batch_size=16")
    flags = ["--model", f"{NETS}:conv", "--data", f"{NETS}:images", "--model_dir", tmp_path / "two", "--device", "cpu"]
    flags += [*(f"--set={each}" for each in settings), "--with_eval", "--distributed", "--num_workers", 2]
    with private_network() as start:
        place = ("--coordinator", "127.0.0.1:29500", "--worker_index")
        workers = [start("-m", "tfmp", *cli.arguments("train", *flags, *place, index)) for index in range(2)]
        logs = [worker.communicate(timeout=300)[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], logs
    train("one", nets.conv, nets.images, *settings, with_eval=True)
    for ours, theirs in zip(weights_in(tmp_path / "two"), weights_in(tmp_path / "one"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.slow
def test_shuffled_tfds_resumes_exactly_in_another_process(cli, tmp_path):
    subprocess.run([sys.executable, "-m", "tests.tfds_fixture", tmp_path / "tfds"], check=True, cwd=ROOT)
    folder = str(tmp_path / "tfds" / "wmt14_translate" / "de-en" / "1.0.0")
    (file := tmp_path / "net.py").write_text(FROM_TFDS.format(folder=folder))
    for name, steps in (("whole", 30), ("resumed", 17), ("resumed", 30)):
        flags = ("--model", f"{file}:build", "--data", f"{file}:batches", "--model_dir", tmp_path / name)
        with cli.start("train", *flags, "--device=cpu", f"--set=train.max_steps={steps}") as process:
            log = process.communicate()[1]
        assert process.returncode == 0 and "not exactly" not in log, log
    whole, resumed = ([x.tolist() for x in weights_in(tmp_path / name)] for name in ("whole", "resumed"))
    assert whole == resumed
