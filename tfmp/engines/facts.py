"""What an engine reports. Judging it is left to `checks`."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

_LAYER_SCOPE = re.compile(r"tfmp_layer_(\d+)_")
_COLOUR_CHANNELS = 4  # cuDNN pads an image's few channels itself


def layer_scope(number: int) -> str:
    """A name scope that marks a layer's operations, and those of its gradient."""
    return f"tfmp_layer_{number}_"


def layer_in(scopes: str, outer: int | None) -> int | None:
    """The innermost layer that an operation's scopes name, or else the one around them."""
    found = _LAYER_SCOPE.findall(scopes)
    return int(found[-1]) if found else outer


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int] | None


@dataclass(frozen=True)
class FrameworkFacts:
    versions: dict[str, str]  # the framework first, then Keras, CUDA and cuDNN where known
    gpus: list[Gpu] = field(default_factory=list)
    built_for: list[str] = field(default_factory=list)  # such as sm_80 and compute_90; empty if unstated


@dataclass(frozen=True)
class Matmul:
    """`count` runs of `batch` products of [m, k] by [k, n]. A convolution or a recurrent layer is its products."""

    op: str
    dtype: str
    batch: int
    m: int
    n: int
    k: int
    count: int = 1
    layer: int | None = None  # in `Inspection.layers`
    channels: tuple[int, int] | None = None  # in and out, which then must be aligned in place of m, n and k

    @property
    def flops(self) -> int:
        return 2 * math.prod((self.count, self.batch, self.m, self.n, self.k))

    @property
    def is_depthwise(self) -> bool:
        """Such a convolution sums over no channels, so tensor cores have nothing to do in it."""
        return self.channels is not None and self.batch > 1 and self.channels[0] == 1

    def misaligned_sizes(self, unit: int) -> set[int]:
        sizes: tuple[int, ...] = self.channels or (self.m, self.n, self.k)
        if self.channels and self.channels[0] <= _COLOUR_CHANNELS:
            sizes = sizes[1:]
        return set() if self.is_depthwise else {size for size in sizes if size % unit}


def convolution(op: str, dtype: str, groups: int, positions: int, window: int, channels: tuple[int, int]) -> Matmul:
    """`positions` counts the outputs of one channel in the whole batch, and `channels` are those of one group."""
    return Matmul(op, dtype, groups, positions, channels[1], window * channels[0], channels=channels)


@dataclass(frozen=True)
class Placement:
    op: str
    dtype: str
    device: str  # as in GPU:0 or CPU:1
    layer: int | None = None


@dataclass(frozen=True)
class Unknown:
    """An operation that may multiply matrices, and that cannot be counted."""

    op: str
    reason: str
    layer: int | None = None


NO_STATIC_SHAPE, NO_LOOP_LENGTH, OPAQUE = "its shapes are not static", "its loop has no stated length", "it is opaque"


@dataclass(frozen=True)
class Layer:
    name: str
    compute_dtype: str


@dataclass(frozen=True)
class Inspection:
    """All of a function's floating-point work that tensor cores could run."""

    matmuls: list[Matmul]
    placements: list[Placement]
    host_callbacks: int = 0  # calls into Python, whose work cannot be seen
    unknown: list[Unknown] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # where the function is a Keras model's step

    def name_of(self, layer: int | None) -> str | None:
        return None if layer is None else self.layers[layer].name


@dataclass(frozen=True)
class LayerRange:
    """A layer's outputs and their gradients, in one pass. Infinity stands for any value that is not finite."""

    name: str
    compute_dtype: str
    largest_activation: float
    largest_gradient: float  # without loss scaling
    underflow_unscaled: float  # the share of its non-zero gradient values that fp16 would round to zero
    underflow_scaled: float
    weight_gradient: np.ndarray | None = field(default=None, compare=False, repr=False)  # the same sample each time


@dataclass(frozen=True)
class ValueRanges:
    loss: float
    loss_scale: float
    layers: list[LayerRange]  # those that the loss depends on, in the order in which their outputs are computed
    is_scale_fixed: bool = False
    problem: str | None = None  # why they could not be measured


@dataclass(frozen=True)
class KernelRun:
    name: str
    device: str
    start_ns: float
    duration_ns: float
