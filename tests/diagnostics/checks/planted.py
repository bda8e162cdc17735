"""Small Keras models, each sound or with the same five faults planted in it."""

import keras
import numpy as np
from keras import layers, ops

BATCH = 8


class Widened(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 64), autocast=False)

    def call(self, x):
        return ops.matmul(x, self.kernel)


def convolutional(width, name, **options):
    return layers.Conv2D(width, 3, strides=1 + (name == "first"), padding="same", name=name, **options)


def recurrent(width, name, **options):
    return layers.LSTM(width, return_sequences=True, name=name, **options)


def attention(width, name, **options):
    layer = layers.MultiHeadAttention(1, width, dropout=0.1, name=name, **options)
    return lambda x: layer(x, x)


KINDS = {
    "convolutional": (convolutional, (8, 8, 3)),
    "recurrent": (recurrent, (8, 16)),
    "attention": (attention, (8, 16)),
}


def build(kind, has_faults=True):
    make, shape = KINDS[kind]
    inputs = keras.Input(shape)
    x = make(16, "first")(inputs)
    if has_faults:
        x = make(250, "odd")(make(64, "wide", dtype="float32")(x))
        faint = layers.Rescaling(1e-14, dtype="float32", name="fade")(layers.Dense(64, name="faint")(x))
        hot = layers.Rescaling(4e4, name="hot")(layers.Rescaling(1, offset=10, name="warm")(Widened(name="mixed")(x)))
        x = layers.Add(dtype="float32", name="sum")([faint, layers.Rescaling(1e-5, dtype="float32", name="cool")(hot)])
    model = keras.Model(inputs, layers.Dense(8, activation="softmax", name="head")(layers.Flatten()(x)))
    model.compile("sgd", "sparse_categorical_crossentropy")
    generator = np.random.default_rng()  # unseeded, and yet every precision must get the same batch
    return model, (generator.normal(size=(BATCH, *shape)).astype("float32"), generator.integers(8, size=BATCH))
