"""How a fused kernel hands a dense layer its input, or its gradient, already in fp8.

A gradient must have its tensor's dtype, so the scaled fp8 values travel cast to 16 bits, and the layer casts them
back. XLA drops both casts. Such a tensor is off by its scale, so nothing but that layer may read it.
"""

from typing import NamedTuple

from tfmp.kernels.interface import GRADIENT, INPUT, Tensor
from tfmp.kernels.triton.fp8_scales import Fp8Outputs


class Handover(NamedTuple):
    """Layers are named by their slots in `ranges`. The methods take `ranges` again, since JAX traces it anew."""

    ranges: Tensor | None
    before: tuple[int, ...]  # the layers whose outputs the kernel reads
    after: tuple[int, ...] = ()  # the layer that reads the kernel's output

    def of_output(self, ranges: Tensor) -> Fp8Outputs | None:
        return Fp8Outputs(ranges, INPUT, self.after) if self.after else None

    def of_gradients(self, ranges: Tensor) -> Fp8Outputs | None:
        return Fp8Outputs(ranges, GRADIENT, self.before) if self.before else None


NO_HANDOVER = Handover(None, ())
