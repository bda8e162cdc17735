"""The layers that models are built from, plugins' too. Each is loaded on first use, since most import Keras."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmp.kernels.tensors import drop
    from tfmp.layers.attention import CrossAttention, SelfAttention
    from tfmp.layers.context import DecodeSizes, DecodeState, Pass, Rows, Step
    from tfmp.layers.core import Dense, Embedding, Norm
    from tfmp.layers.feed_forward import FeedForward
    from tfmp.layers.positions import PositionBias
    from tfmp.layers.stack import Block
    from tfmp.layers.weights import WeightSpec, glorot_uniform, ones, unit_rows, zeros

__all__ = [
    "Block",
    "CrossAttention",
    "DecodeSizes",
    "DecodeState",
    "Dense",
    "Embedding",
    "FeedForward",
    "Norm",
    "Pass",
    "PositionBias",
    "Rows",
    "SelfAttention",
    "Step",
    "WeightSpec",
    "drop",
    "glorot_uniform",
    "ones",
    "unit_rows",
    "zeros",
]
_HOMES = [
    f"layers.{name}" for name in ("weights", "context", "core", "positions", "stack", "attention", "feed_forward")
]
_HOMES.append("kernels.tensors")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if name in vars(module := importlib.import_module(f"tfmp.{home}")):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
