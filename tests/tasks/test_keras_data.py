"""A user's batches: their order, their place on a resume, and their faults."""

import re
import time

import keras
import numpy as np
import pytest

from tests.support import events
from tests.tasks import nets
from tests.tasks.runs import SLOW, assert_close, state_of, weights_of
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.errors import DivergedError, InputError

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*does not support masking")]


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


def test_an_integer_past_32_bits_is_kept_or_refused_and_never_wrapped(train, backend):
    def data(split):
        return nets.points(split)[0], np.full((20, 1), 2**32)

    if backend == "jax":
        with pytest.raises(InputError, match="past JAX's 32 bits"):
            train("run", nets.linear, data)
        return
    result = train("run", nets.linear, data, "train.max_steps=1")
    assert events(result.model_dir, "train")[0]["metrics"]["mae"] == pytest.approx(2**32)
