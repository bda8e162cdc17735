"""Layers that own weights. A weight's name is its key in a checkpoint."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfmp.config import ModelConfig
from tfmp.config.schema import LoraConfig
from tfmp.kernels.interface import Adapter, DenseWeights, NormWeights, Tensor
from tfmp.layers.context import INFERENCE, Pass
from tfmp.layers.lora import factor_specs, new_rows_name
from tfmp.layers.weights import WeightSpec, glorot_uniform, ones, zeros


def add_weight(layer: keras.layers.Layer, name: str, spec: WeightSpec) -> Any:
    """Values come from `initial_weights`. No autocast: kernels cast only what they multiply."""
    weight = layer.add_weight(shape=spec.shape, initializer="zeros", name=name, autocast=False)
    weight.spec, weight.is_frozen = spec, False
    return weight


class NamedLayer(keras.layers.Layer):
    def __init__(self, name: str, policy: str) -> None:
        super().__init__(name=name, dtype=policy)
        self.built = True

    def new_weight(self, role: str, spec: WeightSpec) -> Any:
        return add_weight(self, f"{self.name}.{role}", spec)


class Dense(NamedLayer):
    def __init__(self, name: str, policy: str, inputs: int, outputs: int | Sequence[int], has_bias: bool) -> None:
        """Several `outputs` are layers that lie side by side in one matrix. LoRA adapts each on its own."""
        super().__init__(name, policy)
        self.parts = (outputs,) if isinstance(outputs, int) else tuple(outputs)
        matrix = WeightSpec((inputs, sum(self.parts)), glorot_uniform, is_decayed=True, is_dense_matrix=True)
        self.kernel = self.new_weight("kernel", matrix)
        self.bias = self.new_weight("bias", WeightSpec((sum(self.parts),))) if has_bias else None
        self.lora: LoraConfig | None = None

    def add_adapter(self, lora: LoraConfig) -> None:
        specs = factor_specs(self.kernel.name, self.kernel.shape[0], self.parts, lora.rank)
        self.lora, self.factors = lora, [add_weight(self, name, spec) for name, spec in specs.items()]

    def values(self) -> DenseWeights:
        bias = None if self.bias is None else self.bias.value
        return DenseWeights(self.name, self.kernel.value, bias, self._adapter(), self.kernel.is_frozen)

    def _adapter(self) -> Adapter | None:
        """The parts' adapters as one, with zeros where one would reach another's outputs."""
        if self.lora is None:
            return None
        downs, ups = ([factor.value for factor in self.factors[first::2]] for first in (0, 1))
        bounds = itertools.pairwise(itertools.accumulate(self.parts, initial=0))
        ups = [
            ops.pad(up, [(0, 0), (start, sum(self.parts) - stop)])
            for up, (start, stop) in zip(ups, bounds, strict=True)
        ]
        return Adapter(ops.concatenate(downs, axis=1), ops.concatenate(ups) * self.lora.scale, self.lora.dropout)

    def call(self, x: Tensor, run: Pass = INFERENCE, biased: bool = True) -> Tensor:
        return run.kernels.dense(x, self.values(), biased)


class Norm(NamedLayer):
    def __init__(self, name: str, policy: str, config: ModelConfig, size: int | None = None) -> None:
        super().__init__(name, policy)
        shape, self._is_offset = (size or config.hidden_size,), config.has_offset_norms
        self.gamma = self.new_weight("gamma", WeightSpec(shape, zeros if self._is_offset else ones))
        self.beta = self.new_weight("beta", WeightSpec(shape)) if config.norm_type == "layer" else None
        self.epsilon = config.norm_epsilon

    def values(self) -> NormWeights:
        gamma = self.gamma.value + 1 if self._is_offset else self.gamma.value
        return NormWeights(gamma, None if self.beta is None else self.beta.value, self.epsilon, self.name)


class Embedding(NamedLayer):
    def __init__(self, name: str, policy: str, spec: WeightSpec, config: ModelConfig) -> None:
        super().__init__(name, policy)
        self.table = self.new_weight("table", spec)
        self.scale = math.sqrt(config.hidden_size) if config.scale_embeddings else 1.0
        self.new_rows: Any = None

    def add_adapter(self, rows: range) -> None:
        spec = WeightSpec((len(rows), self.table.shape[1]))
        self.new_rows, self._first_row = add_weight(self, new_rows_name(self.table.name, rows.start), spec), rows.start

    def values(self) -> Tensor:
        if self.new_rows is None:
            return self.table.value
        after = self.table.shape[0] - self._first_row - self.new_rows.shape[0]
        return self.table.value + ops.pad(self.new_rows.value, [(self._first_row, after), (0, 0)])

    def call(self, ids: Tensor) -> Tensor:
        """In float32: a 16-bit gather's gradient is a slow scatter that sums in 16 bits."""
        return ops.take(self.values(), ids, axis=0) * self.scale
