"""Users' models and data, as `--model` and `--data` take them."""

import keras
import numpy as np
from keras import layers, ops

LOGITS = {"from_logits": True}


def draw(split):
    return np.random.default_rng(["train", "eval"].index(split))


def dataset(arrays, size=8):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


def conv(normalizes=True):
    """Two inputs and outputs, with all that `compile` can be given."""
    image, extra = keras.Input((6, 6, 2), name="image", dtype="uint8"), keras.Input((3,), name="extra")
    x = layers.Conv2D(4, 3, kernel_regularizer="l2", use_bias=False)(layers.Rescaling(1 / 255)(image))
    x = layers.Dropout(0.25)(layers.BatchNormalization(momentum=0.7)(x)) if normalizes else x
    x = layers.Concatenate()([layers.GlobalAveragePooling2D()(ops.tanh(x)), extra])
    outputs = {
        "kind": layers.Dense(3, name="kind", kernel_constraint=keras.constraints.MaxNorm(0.9))(x),
        "size": layers.Dense(1, name="size")(x),
    }
    model = keras.Model({"image": image, "extra": extra}, outputs)
    rate = keras.optimizers.schedules.CosineDecay(0.05, 10)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1, global_clipnorm=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    losses = {"kind": keras.losses.SparseCategoricalCrossentropy(**LOGITS), "size": "mse"}
    model.compile(optimizer, losses, {"kind": 1.0, "size": 0.3}, metrics={"kind": ["accuracy"], "size": ["mae"]})
    return model


def plain_conv():
    return conv(normalizes=False)


def images(split):
    """28 examples, so the last batch is short."""
    generator = draw(split)
    x = {"image": generator.integers(256, size=(28, 6, 6, 2), dtype=np.uint8), "extra": generator.random((28, 3))}
    y = {"kind": generator.integers(3, size=28), "size": generator.random((28, 1), np.float32)}
    return x, y, {"kind": generator.random(28, np.float32), "size": generator.random(28, np.float32)}


def image_batches(split):
    return dataset(images(split))


def tagger(*between):
    """It tags each token, and the padding is masked."""
    embedding = layers.Embedding(20, 4, mask_zero=True)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), embedding, *between, layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.5, momentum=0.9), keras.losses.SparseCategoricalCrossentropy(**LOGITS))
    return model


def recurrent():
    return tagger(layers.Bidirectional(layers.LSTM(4, return_sequences=True)))


def tokens(split):
    generator = draw(split)
    is_real = np.arange(5) < generator.integers(1, 6, size=(28, 1))
    return generator.integers(1, 20, size=(28, 5), dtype=np.int32) * is_real, generator.integers(3, size=(28, 5))


class SummingAdamW(keras.optimizers.AdamW):
    """On TensorFlow, `fit` would square each occurrence of a token in the batch apart, and not their sum."""

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(ops.add(gradient, ops.zeros(variable.shape)), variable, learning_rate)


def bert(dropout=0.1, optimizer=None):
    import keras_hub

    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 16, "max_sequence_length": 5}
    backbone = keras_hub.models.BertBackbone(vocabulary_size=20, dropout=dropout, **sizes)
    model = keras_hub.models.BertTextClassifier(backbone, num_classes=3, preprocessor=None, dropout=dropout)
    optimizer = optimizer or keras.optimizers.SGD(0.02, momentum=0.9)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(**LOGITS))
    return model


def bert_with_adamw():
    """With a larger epsilon, as Adam would blow up the rounding in the key's bias, whose gradient is zero."""
    return bert(optimizer=SummingAdamW(0.01, epsilon=1e-3))


def plain_bert():
    return bert(dropout=0.0)


def sentences(split):
    ids, tags = tokens(split)
    return {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": (ids > 0).astype(np.int32)}, tags[:, 0]


def attentive(rate=0.05):
    """Its dense layers are of every kind: two that fp8 cannot take, and each equation that attention has."""
    x = inputs = keras.Input((8, 32))
    x = x + layers.MultiHeadAttention(2, 16, name="attention", flash_attention=False)(x, x)
    x = layers.Dense(64, "gelu", name="wide")(layers.LayerNormalization()(x))
    x = layers.EinsumDense("abc,bc->ac", 64, name="pooling")(x)
    model = keras.Model(inputs, layers.Dense(3, name="narrow")(x))
    model.compile(keras.optimizers.SGD(rate), keras.losses.SparseCategoricalCrossentropy(**LOGITS))
    return model


def nearly_still():
    return attentive(1e-6)


def vectors(split):
    x = draw(split).standard_normal((60, 8, 32), np.float32)
    return x, x[:, :, :3].sum(axis=1).argmax(axis=1)


def linear():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="only")])
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


def points(split):
    """The evaluation's targets are zero, so it gets worse as the model learns."""
    x = draw(split).random((20, 3), np.float32)
    return x, (x.sum(axis=1, keepdims=True) + 2) * (split == "train")
