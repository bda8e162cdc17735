"""The feed-forward block's activation, with its dropout."""

from typing import Any

from keras import ops

from tfmp.kernels.interface import Activation, Dropout, Tensor
from tfmp.kernels.reference.dropout import drop, scaled_where
from tfmp.kernels.tensors import to_float32

_FUNCTIONS = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, approximate=False),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "swish": lambda x: x * ops.sigmoid(x),
}


def activate(x: Tensor, activation: Activation, dropout: Dropout | None) -> Tensor:
    function = _FUNCTIONS[activation.function]
    if activation.is_gated:
        gate, linear = ops.split(to_float32(x), 2, axis=-1)
        return drop(ops.cast(function(gate) * linear, x.dtype), dropout)
    if activation.function != "relu":
        return drop(ops.cast(function(to_float32(x)), x.dtype), dropout)

    @ops.custom_gradient
    def rectified(x: Tensor) -> Any:
        output = drop(ops.relu(x), dropout)
        scale = dropout.scale if dropout else 1.0
        # The output's zeros are both masks, so neither the input nor the hash is needed again.
        return output, lambda upstream: scaled_where(output > 0, upstream, scale)

    return rectified(x)
