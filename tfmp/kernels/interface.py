"""What a set of kernels is given and must do. It imports no framework."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmp.kernels.fp8 import AmaxHistory

Tensor = Any

# The dropout hash's odd constants with well-mixed bits: 2^32 over the golden ratio, and Chris Wellons's lowbias32 pair.
SPREAD, MIX_1, MIX_2 = 0x9E3779B9, 0x7FEB352D, 0x846CA68B
WIDEST_HASHED_ROW = 128  # in wider ones, a hash for each query and key would cost more than all else in attention
LARGEST_MERGED_RANK = 64  # of a layer's adapters together; with more, their partial sums weigh as much as a pass
_SMALL_VOCABULARY, _CHUNK_BYTES = 2**16, 5 * 2**28  # each chunk costs a pass over the table's gradient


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
class AttentionMask:
    """A query sees the keys of its own segment, and if causal, none that come after it. A segment is in one piece."""

    query_segments: Tensor
    key_segments: Tensor
    causal: bool = False
    window: int | None = None  # with `causal`, it sees only this many keys, its own among them


@dataclass(frozen=True)
class AttentionOptions:
    """Query head h reads the keys and values of head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    scale: float  # on the scores
    # Float32 [heads, 2 * width], for a key that lies from width - 1 before its query to as many after it, and one more.
    position_bias: Tensor | None = None

    def sizes(self, total: int) -> tuple[int, int, int]:
        """The widths of the queries, the keys and the values, from that of all three."""
        head = total // (self.heads + 2 * self.kv_heads)
        return self.heads * head, self.kv_heads * head, self.kv_heads * head


@dataclass(frozen=True)
class QKV:
    """Attention's input. A layer that works on it first gives `QKV([query, key, value])`.

    The other fields are work that the projection has done early, or has left for attention to do on its way.
    """

    parts: Sequence[Tensor]  # [qkv], [query, key_value] or [query, key, value], each [rows, positions, size]
    is_prepared: bool = False  # for the reference: positions come first, and the query is scaled
    biases: Tensor | None = None  # which are added already, and get their gradient from attention
    handover: Any = None  # the `fp8.casts.Handover` by which the parts' gradients go back in fp8
    turning: "tuple[Tensor, Rotary] | None" = None  # the positions by which the queries and keys are yet to be turned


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
class Rotary:
    """Rotary positions (Su et al., 2021). Value i of a head turns with value i + half, as in `transformers`."""

    frequencies: np.ndarray  # float32 [half a head], in radians a position
    norms: tuple[NormWeights, ...] = ()  # the RMS norms that each head of queries, and of keys, gets first


@dataclass(frozen=True)
class Adapter:
    """LoRA: `dropout(x) @ down @ up` is added to a layer's output."""

    down: Tensor
    up: Tensor
    dropout_rate: float = 0.0


@dataclass(frozen=True)
class DenseWeights:
    name: str
    kernel: Tensor
    bias: Tensor | None
    adapter: Adapter | None = None
    is_frozen: bool = False  # the kernel then has no more than 16 bits, in mixed precision


@dataclass(frozen=True)
class OutputWeights:
    table: Tensor  # [padded vocabulary, hidden]
    bias: Tensor | None
    vocab_size: int  # ids from here up are padding, and get no probability
    is_frozen: bool = False  # neither the table nor the bias needs a gradient


@dataclass(frozen=True)
class LossTerms:
    """With R-Drop, the second half of the rows repeats the first, and a token adds its divergence from its twin."""

    smoothing: float
    rdrop_weight: float = 0.0


def tokens_a_chunk(vocab_size: int, item_bytes: int) -> int | None:
    """How many tokens' logits are held at once. None for a vocabulary whose logits weigh little beside the layers'."""
    if vocab_size <= _SMALL_VOCABULARY:
        return None
    return 1 << max(4, (_CHUNK_BYTES // (vocab_size * item_bytes)).bit_length() - 1)


# Inputs, each with its layer: one that gives the query, the key and the value, or the query's and then the others'.
Projections = Sequence[tuple[Tensor, DenseWeights]]


class Kernels(ABC):
    """The operations are cut where a fused kernel can replace them. Tensors come and go as [rows, positions, size]."""

    leans_on_xla_fusion: bool  # whether there are passes around the matmuls for XLA to fold into them
    adds_in_matmuls = False  # whether a residual is best added by the matmul that gives its branch
    amax_history: AmaxHistory | None = None  # set in fp8
    row_keys: Tensor | None = None  # for the adapters' dropout, which None turns off
    multiprocessors: int | None = None  # of a Hopper GPU, where a ReLU is to be the epilogue of the matmul before it

    def with_row_keys(self, row_keys: Tensor | None) -> "Kernels":
        keyed = copy.copy(self)
        keyed.row_keys = row_keys
        return keyed

    @abstractmethod
    def dense(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor: ...

    @abstractmethod
    def feed_forward(
        self, x: Tensor, inner: DenseWeights, outer: DenseWeights, activation: Activation, dropout: Dropout | None
    ) -> Tensor:
        """Without the outer bias, which `add_norm` adds."""

    @abstractmethod
    def projection(self, x: Tensor, layer: DenseWeights, biased: bool = True) -> Tensor:
        """As `dense`, for a layer just before or after attention, which may prefer another order in memory."""

    @abstractmethod
    def project_qkv(self, inputs: Projections, options: AttentionOptions) -> QKV:
        """Quicker than `projection`, where the result goes to `attention` untouched. Nothing else may read it."""

    @abstractmethod
    def rotate(self, projected: Tensor, positions: Tensor, rotary: Rotary, options: AttentionOptions) -> QKV:
        """From the queries, the keys and the values side by side. The values stay as they are."""

    def project_rotated(
        self, x: Tensor, layer: DenseWeights, positions: Tensor, rotary: Rotary, options: AttentionOptions
    ) -> QKV:
        """As with `project_qkv`, only `attention` may read the result of fused kernels."""
        return self.rotate(self.projection(x, layer), positions, rotary, options)

    @abstractmethod
    def attention(self, qkv: QKV, options: AttentionOptions, mask: AttentionMask, dropout: Dropout | None) -> Tensor:
        """Each query's weighted sum of the values, [rows, positions, heads * head size]."""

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
        self, hidden: Tensor, output: OutputWeights, labels: Tensor, token_weights: Tensor, terms: LossTerms
    ) -> Tensor:
        """The weighted sum of the tokens' label-smoothed cross-entropies, and of R-Drop's divergences."""

    def in_fp8(self, history: AmaxHistory) -> "Kernels":
        """The same kernels, with fp8 matmuls in the dense layers that `history` names."""
        raise NotImplementedError("fp8 has fused kernels only")
