"""Has a Keras model's `Dense` and `EinsumDense` layers multiply in fp8."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from tfmp.engines.base import Tensor
from tfmp.engines.layers import Call, wrapping_calls
from tfmp.kernels.interface import DenseWeights, Kernels
from tfmp.precisions import PRECISIONS

_MULTIPLE = PRECISIONS["fp8"].alignment or 1
DENSE_LAYERS = (keras.layers.Dense, keras.layers.EinsumDense)


def summed_axes(layer: Any) -> int:
    """How many of the input's last axes meet the kernel's first. 0 for a layer that fp8 cannot take."""
    if type(layer) not in DENSE_LAYERS or not layer.built or layer.dtype_policy.name != PRECISIONS["fp8"].policy:
        return 0
    if layer.lora_enabled or layer.quantization_mode:
        return 0
    operands, output = getattr(layer, "equation", "...a,ab->...b").replace(" ", "").split("->")
    left, right = operands.split(",")
    count, shape = len(set(left) & set(right)), layer.kernel.shape
    is_matmul = count and left.endswith(right[:count]) and output == left[:-count] + right[count:]
    is_aligned = not (math.prod(shape[:count]) % _MULTIPLE or math.prod(shape[count:]) % _MULTIPLE)
    return count if is_matmul and is_aligned else 0


def multiplying_in_fp8(
    layers: Mapping[str, Any], kernels: Kernels, value_of: Callable[[Any], Tensor]
) -> AbstractContextManager[None]:
    """`value_of` gives a variable's float32 value, where the layer itself would get it in 16 bits."""
    names = list(layers)

    def wrap(number: int, layer: Any, _: Call) -> Call:
        def call(inputs: Tensor, training: bool | None = None) -> Tensor:
            count, shape = summed_axes(layer), tuple(layer.kernel.shape)
            x = ops.reshape(ops.cast(inputs, layer.compute_dtype), (-1, math.prod(shape[:count])))
            rows, outputs = x.shape[0], math.prod(shape[count:])
            # A bias with a value for each output goes to the kernel, which has its gradient on the way.
            is_fused = layer.bias is not None and math.prod(layer.bias.shape[count - len(shape) :]) == outputs
            is_fused = is_fused and math.prod(layer.bias.shape) == outputs
            bias = ops.reshape(value_of(layer.bias), (outputs,)) if is_fused else None
            weights = DenseWeights(names[number], ops.reshape(value_of(layer.kernel), (-1, outputs)), bias)
            y = kernels.dense(ops.pad(x, [(0, -rows % _MULTIPLE), (0, 0)]), weights)[:rows]
            y = ops.reshape(y, (*inputs.shape[:-count], *shape[count:]))
            return layer.activation(y if is_fused or layer.bias is None else ops.add(y, layer.bias))

        return call

    return wrapping_calls(layers, wrap)
