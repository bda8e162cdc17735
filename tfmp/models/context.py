"""What a block knows besides its input: for whole rows, and for one step of decoding."""

from dataclasses import dataclass, field

from tfmp.kernels.interface import Dropout, Kernels, Tensor
from tfmp.kernels.reference.kernels import ReferenceKernels


@dataclass(frozen=True)
class Pass:
    kernels: Kernels = field(default_factory=ReferenceKernels)
    row_keys: Tensor | None = None  # None turns dropout off
    recompute: bool = False  # keep each block's input only, and run the block again for its gradient

    def dropout(self, rate: float, site: str) -> Dropout | None:
        return Dropout(rate, self.row_keys, site) if rate and self.row_keys is not None else None


INFERENCE = Pass()


@dataclass(frozen=True)
class Rows:
    """One side of packed rows, and for the decoder, the encoded source."""

    run: Pass
    segments: Tensor
    positions: Tensor
    memory: Tensor | None = None
    memory_segments: Tensor | None = None
    position_bias: Tensor | None = None  # the stack's, for its self-attention


@dataclass(frozen=True)
class Step:
    """One position of a search. Inputs are [sentences, beams, hidden].

    Blocks keep their entries under their own names. `fixed` has a row for each sentence. `state` has one
    for each hypothesis; blocks replace its entries, and the search reorders them.
    """

    position: Tensor
    memory_segments: Tensor
    fixed: dict[str, Tensor]
    state: dict[str, Tensor]
    position_bias: Tensor | None = None
