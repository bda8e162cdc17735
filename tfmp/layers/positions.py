"""Tells a Transformer where tokens stand: by a table on its input, or by a learnt bias on its attention scores."""

import math
from typing import Any

import numpy as np
from keras import ops

from tfmp.kernels.interface import Tensor
from tfmp.kernels.sinusoids import UNUSED_POSITIONS, position_table, waves
from tfmp.kernels.tensors import to_float32
from tfmp.layers.core import NamedLayer
from tfmp.layers.weights import WeightSpec, unit_rows


def sinusoids(positions: Tensor, length: Any, size: int, kind: str) -> Tensor:
    """From a table where the greatest length is known, and else computed."""
    if isinstance(length, int):
        table = position_table(length, size, kind)
        return ops.take(ops.convert_to_tensor(table), positions, axis=0)
    frequencies, is_cosine, first = waves(size, kind)
    angles = to_float32(positions + first)[..., None] * frequencies.astype(np.float32)
    return ops.where(is_cosine, ops.cos(angles), ops.sin(angles))


class LearnedPositions(NamedLayer):
    def __init__(self, name: str, policy: str, length: int, size: int) -> None:
        super().__init__(name, policy)
        self.table = self.new_weight("table", WeightSpec((UNUSED_POSITIONS + length, size), unit_rows, is_decayed=True))

    def call(self, positions: Tensor) -> Tensor:
        """NaN past the table's end, where a GPU's gather would give zeros or another row."""
        rows, last = positions + UNUSED_POSITIONS, self.table.shape[0] - 1
        found = ops.take(self.table.value, ops.minimum(rows, last), axis=0)
        return ops.where(rows[..., None] <= last, found, math.nan)


def distance_buckets(buckets: int, longest: int, looks_ahead: bool) -> np.ndarray:
    """The bucket of a key that lies from `longest` slots before a query to as many after it (Raffel et al., 2020).

    Half of the buckets hold one short distance each, and the others ever longer stretches of distances.
    """
    offsets = np.arange(-longest, longest + 1)
    each_way = buckets // 2 if looks_ahead else buckets
    distances = np.abs(offsets) if looks_ahead else np.maximum(-offsets, 0)
    exact = each_way // 2
    # In float32 and in this order, as T5 was trained, since rounding decides on which side of a border some fall.
    growth = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(math.log(longest / exact))
    far = np.minimum(exact + (growth * np.float32(each_way - exact)).astype(np.int32), each_way - 1)
    return (np.where(distances < exact, distances, far) + each_way * (looks_ahead & (offsets > 0))).astype(np.int32)


class PositionBias(NamedLayer):
    """One for each stack. A sentence's tokens are neighbours in a packed row, so all rows have the same distances."""

    def __init__(self, name: str, policy: str, heads: int, buckets: int, longest: int, looks_ahead: bool) -> None:
        super().__init__(name, policy)
        self.table = self.new_weight("table", WeightSpec((buckets, heads), unit_rows, is_decayed=True))
        self._longest, self._looks_ahead = longest, looks_ahead

    def at(self, offsets: Tensor) -> Tensor:
        """The bias [..., heads] on a key that lies that many slots after its query."""
        count = self.table.shape[0]
        buckets = ops.convert_to_tensor(distance_buckets(count, self._longest, self._looks_ahead))
        chosen = ops.take(buckets, ops.clip(offsets, -self._longest, self._longest) + self._longest, axis=0)
        # Not a gather, whose gradient a GPU would sum in another order each time.
        is_chosen = ops.equal(chosen[..., None], ops.arange(count, dtype="int32"))
        return ops.sum(ops.where(is_chosen[..., None], self.table.value, 0.0), axis=-2)

    def for_rows(self, width: Any) -> Tensor:
        """As `AttentionOptions.position_bias`."""
        return ops.transpose(self.at(ops.arange(2 * width, dtype="int32") - (width - 1)))
