"""A small image classifier and its data, in the form that `--model` and `--data` take."""

import keras
import numpy as np
from keras import layers


def build() -> tuple[keras.Model, tuple[np.ndarray, np.ndarray]]:
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Conv2D(32, 3, activation="relu", name="stem"),
            layers.Conv2D(64, 3, activation="relu", name="body", dtype="float32"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(250, activation="relu", name="hidden"),
            layers.Dense(16, name="logits"),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    generator = np.random.default_rng(0)
    images, labels = generator.random((16, 16, 16, 3), np.float32), generator.integers(16, size=16)
    return model, (images, labels)


def batches(split: str) -> tuple[np.ndarray, np.ndarray]:
    """Noise, whose class says how bright it is."""
    generator = np.random.default_rng(["train", "eval"].index(split))
    count = 2000 if split == "train" else 200
    images, labels = generator.random((count, 16, 16, 3), np.float32), generator.integers(16, size=count)
    images += labels[:, None, None, None] / 4
    return images, labels
