"""Dense layers with fp8 matmuls: e4m3 for inputs and weights, e5m2 for gradients, and a scale for each tensor.

Scaling is delayed: a tensor's scale comes from its amax, the largest magnitude that it had in earlier steps.
`history.py` keeps those up to date, `casts.py` has the Triton kernels, and `kernels.py` has the layers.
This file imports no framework.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

INPUT, WEIGHT, GRADIENT = range(3)  # the tensors of a dense layer that have an amax
OUTPUT_LAYER = "output"
# Engines sum gradients over replicas and micro-batches. A sum of high powers stands in for the maximum.
NORM_POWER = 4


class Neighbours(NamedTuple):
    """The dense layers that a norm may hand fp8 to. Nothing else may use the tensor that passes between them."""

    before: str | None  # whose output is the branch
    after: str | None  # whose input is the normalised sum


@dataclass(frozen=True)
class AmaxHistory:
    """A slowly decaying maximum of each tensor's amax: three entries for each layer that multiplies in fp8.

    The gradient of `values` is what the step measured, which `history.next_history` takes.
    """

    values: Any  # float32 [3 * layers]
    layers: list[str]  # the dense layers, and last `OUTPUT_LAYER` if that is in fp8 too
    neighbours: Mapping[str, Neighbours] = field(default_factory=dict)  # by each norm's name

    def entry(self, layer: str) -> int:
        """The first of the layer's three."""
        return 3 * self.layers.index(layer)
