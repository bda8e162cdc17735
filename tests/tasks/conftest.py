import pytest

from tfmp.api.train import TrainOptions, own_code, train_alone
from tfmp.config import load_config


@pytest.fixture
def train(backend, tmp_path):
    def run(name, model, data, *settings, callbacks=(), with_eval=False):
        flags = {"model_dir": str(tmp_path / name), "backend": backend, "device": "cpu"}
        options = TrainOptions(with_eval=with_eval, baseline=False, own=own_code(model, data, callbacks))
        return train_alone(load_config([], ["train.max_epochs=2", *settings], flags), options)

    yield run
    import keras

    keras.config.set_dtype_policy("float32")
