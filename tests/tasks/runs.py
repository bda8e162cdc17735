"""What a Keras run has left, for comparing."""

import keras
import numpy as np
import pytest

from tfmp.checkpoints.run_directory import RunDirectory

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
