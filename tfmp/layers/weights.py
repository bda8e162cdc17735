"""What each weight says about itself, and its first values. It imports no framework."""

import math
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tfmp.config import ModelConfig
from tfmp.data.tokenizer import padded_vocabulary

Shape = tuple[int, ...]
# In NumPy, since Keras's seeded initialisers differ between backends.
Initializer = Callable[[np.random.Generator, Shape], np.ndarray]
Side = Literal["source", "target"]


def zeros(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.zeros(shape, np.float32)


def ones(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.ones(shape, np.float32)


def glorot_uniform(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    limit = math.sqrt(6 / (shape[-2] + shape[-1]))
    return (generator.random(shape, np.float32) - np.float32(0.5)) * np.float32(2 * limit)


def unit_rows(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """Normal, with rows of about length 1."""
    return generator.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


@dataclass(frozen=True)
class WeightSpec:
    shape: Shape
    initializer: Initializer = zeros
    is_decayed: bool = False  # by `optimizer.weight_decay`
    is_dense_matrix: bool = False  # a dense layer's [inputs, outputs], which Muon updates and fp8 multiplies
    vocabulary: Side | None = None  # it has a row for each token of that side, and grows with it

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def vocabulary_specs(config: ModelConfig, source_size: int, target_size: int) -> dict[str, WeightSpec]:
    """The weights that have a row for each token. Every model has the same ones, outside its blocks."""
    rows = {"source": padded_vocabulary(source_size), "target": padded_vocabulary(target_size)}

    def table(side: Side) -> WeightSpec:
        return WeightSpec((rows[side], config.hidden_size), unit_rows, is_decayed=True, vocabulary=side)

    specs = {"target_embedding.table": table("target")}
    if config.has_source_table:
        specs["source_embedding.table"] = table("source")
    if config.has_output_table:
        specs["output.table"] = table("target")
    if config.output_bias:
        specs["output.bias"] = WeightSpec((rows["target"],), vocabulary="target")
    return specs


def generator_for(name: str, seed: int) -> np.random.Generator:
    """A weight's values depend on no other weight, so adding a layer changes none of them."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def initial_weights(specs: Mapping[str, WeightSpec], seed: int) -> dict[str, np.ndarray]:
    def value(name: str) -> np.ndarray:
        return np.asarray(specs[name].initializer(generator_for(name, seed), specs[name].shape), np.float32)

    with ThreadPoolExecutor() as pool:
        return dict(zip(specs, pool.map(value, specs), strict=True))
