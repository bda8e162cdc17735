"""Layers that own weights. A weight's name is its key in a checkpoint."""

import math
from typing import Any

import keras
from keras import ops

from tfmp.config import ModelConfig
from tfmp.kernels.interface import DenseWeights, NormWeights, Tensor
from tfmp.layers.context import INFERENCE, Pass
from tfmp.layers.weights import WeightSpec, glorot_uniform, ones


def add_weight(layer: keras.layers.Layer, name: str, spec: WeightSpec) -> Any:
    """Values come from `initial_weights`. No autocast: kernels cast only what they multiply."""
    weight = layer.add_weight(shape=spec.shape, initializer="zeros", name=name, autocast=False)
    weight.spec = spec
    return weight


class NamedLayer(keras.layers.Layer):
    def __init__(self, name: str, policy: str) -> None:
        super().__init__(name=name, dtype=policy)
        self.built = True

    def new_weight(self, role: str, spec: WeightSpec) -> Any:
        return add_weight(self, f"{self.name}.{role}", spec)


class Dense(NamedLayer):
    def __init__(self, name: str, policy: str, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__(name, policy)
        matrix = WeightSpec((inputs, outputs), glorot_uniform, is_decayed=True, is_dense_matrix=True)
        self.kernel = self.new_weight("kernel", matrix)
        self.bias = self.new_weight("bias", WeightSpec((outputs,))) if has_bias else None

    def values(self) -> DenseWeights:
        return DenseWeights(self.name, self.kernel.value, None if self.bias is None else self.bias.value)

    def call(self, x: Tensor, run: Pass = INFERENCE, biased: bool = True) -> Tensor:
        return run.kernels.dense(x, self.values(), biased)


class Norm(NamedLayer):
    def __init__(self, name: str, policy: str, config: ModelConfig) -> None:
        super().__init__(name, policy)
        self.gamma = self.new_weight("gamma", WeightSpec((config.hidden_size,), ones))
        self.beta = self.new_weight("beta", WeightSpec((config.hidden_size,))) if config.norm_type == "layer" else None
        self.epsilon = config.norm_epsilon

    def values(self) -> NormWeights:
        return NormWeights(self.gamma.value, None if self.beta is None else self.beta.value, self.epsilon, self.name)


class Embedding(NamedLayer):
    def __init__(self, name: str, policy: str, spec: WeightSpec, config: ModelConfig) -> None:
        super().__init__(name, policy)
        self.table = self.new_weight("table", spec)
        self.scale = math.sqrt(config.hidden_size) if config.scale_embeddings else 1.0

    def call(self, ids: Tensor) -> Tensor:
        """In float32: a 16-bit gather's gradient is a slow scatter that sums in 16 bits."""
        return ops.take(self.table.value, ids, axis=0) * self.scale
