"""What a set of kernels is given and must do. It imports no framework."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Tensor = Any

# The dropout hash's odd constants with well-mixed bits: 2^32 over the golden ratio, and Chris Wellons's lowbias32 pair.
SPREAD, MIX_1, MIX_2 = 0x9E3779B9, 0x7FEB352D, 0x846CA68B

INPUT, WEIGHT, GRADIENT = range(3)  # the tensors of a dense layer that have an fp8 range
OUTPUT_LAYER = "output"
# Engines sum gradients over replicas and micro-batches. A sum of high powers stands in for the ranges' maximum.
NORM_POWER = 4


@dataclass(frozen=True)
class Dropout:
    """Dropout from an integer hash of (row's key, site, element), with no generator state."""

    rate: float
    row_keys: Tensor  # int32 [rows]
    site: str
    row_axis: int = 0

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32)

    @property
    def site_key(self) -> int:
        return int.from_bytes(hashlib.sha256(self.site.encode()).digest()[:4], "little")


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys of its own segment, and if causal, none that come after it."""

    query_segments: Tensor
    key_segments: Tensor
    causal: bool = False


@dataclass(frozen=True)
class Scoring:
    """How the overlap of a query and a key becomes their score."""

    heads: int
    scale: float
    # Float32 [heads, 2 * slots], for a key that lies from slots - 1 before its query to as many after it, and one more.
    position_bias: Tensor | None = None


@dataclass(frozen=True)
class Activation:
    function: str
    is_gated: bool = False  # the input's first half is activated, and multiplied by its second


RELU = Activation("relu")


@dataclass(frozen=True)
class NormWeights:
    gamma: Tensor
    beta: Tensor | None  # without it, this is the RMS norm, which subtracts no mean
    epsilon: float
    name: str = ""


@dataclass(frozen=True)
class DenseWeights:
    name: str
    kernel: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class OutputWeights:
    table: Tensor  # [padded vocabulary, hidden]
    bias: Tensor | None
    vocab_size: int  # ids from here up are padding, and get no probability


class Neighbours(NamedTuple):
    """The dense layers that a norm may hand fp8 to. Nothing else may use the tensor that passes between them."""

    before: str | None  # whose output is the branch
    after: str | None  # whose input is the normalised sum


@dataclass(frozen=True)
class Ranges:
    """The expected magnitudes from which fp8 scales are taken: three numbers for each layer that multiplies in fp8."""

    values: Tensor  # [3 * layers]
    layers: list[str]  # the dense layers, and last `OUTPUT_LAYER` if that is in fp8 too
    neighbours: Mapping[str, Neighbours] = field(default_factory=dict)  # by each norm's name

    def slot(self, layer: str) -> int:
        return 3 * self.layers.index(layer)


# Inputs, each with its layer. Side by side, the layers' outputs are the query, the key and the value.
Projections = Sequence[tuple[Tensor, DenseWeights]]


class Kernels(ABC):
    """The operations are cut where a fused kernel can replace them. Tensors come and go as [rows, slots, size]."""

    leans_on_xla_fusion: bool  # whether there are passes around the matmuls for XLA to fold into them
    ranges: Ranges | None = None  # set in fp8

    @abstractmethod
    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor: ...

    @abstractmethod
    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        """Without the outer bias, which `add_norm` adds."""

    @abstractmethod
    def attention(
        self, inputs: Projections, last: DenseWeights, scoring: Scoring, visibility: Visibility, dropout: Dropout | None
    ) -> Tensor:
        """Projects, attends and projects again, without the last bias."""

    @abstractmethod
    def first_norm(self, x: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
        """As `add_norm`, where there is no branch yet."""

    @abstractmethod
    def add_norm(
        self, residual: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None, norm: NormWeights
    ) -> tuple[Tensor, Tensor]:
        """`residual + dropout(branch + bias)`, and that sum normalised."""

    @abstractmethod
    def loss(
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, smoothing: float
    ) -> Tensor:
        """The weighted sum of the tokens' label-smoothed cross-entropies."""

    def in_fp8(self, ranges: Ranges) -> "Kernels":
        """The same kernels, with fp8 matmuls in the dense layers."""
        raise NotImplementedError("fp8 has fused kernels only")
