"""What a block knows besides its input: for whole rows, and for one step of decoding."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfmp.kernels.interface import Dropout, Kernels, Tensor
from tfmp.kernels.reference import ReferenceKernels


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


class DecodeState(NamedTuple):
    """What a decoder keeps between positions. Blocks keep their entries under their own names."""

    source: dict[str, Tensor]  # a row for each sentence, set when it starts
    cache: dict[str, Tensor]  # an entry for each sentence, position and beam, which is written once and never moved
    hypotheses: dict[str, Tensor]  # [sentences, beams, ...], zero at the start, and reordered by the search


class DecodeSizes(NamedTuple):
    """But for `beams`, these are tensors where TensorFlow traces for any size."""

    sentences: Any
    beams: int
    width: Any  # of the sources
    capacity: Any  # for the translations


@dataclass(frozen=True)
class Step:
    """Each sentence's next position. Inputs are [sentences, beams, hidden], and blocks replace entries of `state`."""

    sizes: DecodeSizes
    state: DecodeState
    positions: Tensor  # [sentences]
    source_bias: Tensor  # on the scores over the source; it hides the padding
    cache_rows: Tensor  # where this position's entries go
    cache_bias: Tensor  # on the scores over the cache, or over `past_rows`; it hides all but a beam's own past
    past_rows: Tensor | None = None  # [sentences, heads, beams, capacity], where attention gathers each beam's own past
