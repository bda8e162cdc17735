"""Layers that own weights. A weight's name is its key in a checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfmp.config import ModelConfig
from tfmp.data.tokenizer import padded_vocabulary
from tfmp.kernels.interface import DenseWeights, NormWeights, Tensor
from tfmp.layers.context import INFERENCE, Pass


class NamedLayer(keras.layers.Layer):
    def __init__(self, name: str, policy: str) -> None:
        super().__init__(name=name, dtype=policy)
        self.built = True

    def new_weight(self, role: str, *shape: int) -> Any:
        """Values come from `initial_weights`. No autocast: kernels cast only what they multiply."""
        return self.add_weight(shape=shape, initializer="zeros", name=f"{self.name}.{role}", autocast=False)


def is_dense_matrix(name: str, shape: Sequence[int]) -> bool:
    """Embeddings are tables, and the LSTM's recurrent kernel has a matrix for each direction."""
    return name.endswith(".kernel") and len(shape) == 2


class Dense(NamedLayer):
    def __init__(self, name: str, policy: str, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__(name, policy)
        self.kernel = self.new_weight("kernel", inputs, outputs)
        self.bias = self.new_weight("bias", outputs) if has_bias else None

    def values(self) -> DenseWeights:
        return DenseWeights(self.name, self.kernel.value, None if self.bias is None else self.bias.value)

    def call(self, x: Tensor, run: Pass = INFERENCE, biased: bool = True) -> Tensor:
        return run.kernels.dense(x, self.values(), biased)


class Norm(NamedLayer):
    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy)
        self.gamma = self.new_weight("gamma", config.hidden_size)
        self.beta = self.new_weight("beta", config.hidden_size) if config.norm_type == "layer" else None
        self.epsilon = config.norm_epsilon

    def values(self) -> NormWeights:
        return NormWeights(self.gamma.value, None if self.beta is None else self.beta.value, self.epsilon, self.name)


class Embedding(NamedLayer):
    def __init__(self, name: str, policy: str, vocab_size: int, config: ModelConfig) -> None:
        super().__init__(name, policy)
        self.table = self.new_weight("table", padded_vocabulary(vocab_size), config.hidden_size)
        self.scale = math.sqrt(config.hidden_size) if config.scale_embeddings else 1.0

    def call(self, ids: Tensor) -> Tensor:
        """In float32: a 16-bit gather's gradient is a slow scatter that sums in 16 bits."""
        return ops.take(self.table.value, ids, axis=0) * self.scale
