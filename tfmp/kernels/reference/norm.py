"""Layer and RMS normalisation with float32 statistics."""

from typing import Any

from keras import ops

from tfmp.kernels.interface import NormWeights, Tensor
from tfmp.kernels.tensors import sum_over_rows, to_float32


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.beta is None:
        return rms_norm(x, norm.gamma, norm.epsilon)
    return layer_norm(x, norm.gamma, norm.beta, norm.epsilon)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    dtype = x.dtype

    @ops.custom_gradient
    def normalised(x: Tensor, gamma: Tensor) -> Any:
        wide = to_float32(x)
        inverse_size = ops.rsqrt(_row_mean(wide * wide) + epsilon)
        unit = wide * inverse_size

        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
            d_unit = to_float32(upstream) * gamma
            d_x = (d_unit - unit * _row_mean(d_unit * unit)) * inverse_size
            return ops.cast(d_x, dtype), sum_over_rows(to_float32(upstream) * unit)

        return ops.cast(unit * gamma, dtype), gradient

    return normalised(x, ops.convert_to_tensor(gamma))


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    dtype = x.dtype

    @ops.custom_gradient
    def normalised(x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        wide = to_float32(x)
        mean = _row_mean(wide)
        # Both moments come from one pass over x.
        inverse_deviation = ops.rsqrt(ops.relu(_row_mean(wide * wide) - mean * mean) + epsilon)
        unit = (wide - mean) * inverse_deviation

        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d_unit = to_float32(upstream) * gamma
            d_x = (d_unit - _row_mean(d_unit) - unit * _row_mean(d_unit * unit)) * inverse_deviation
            return ops.cast(d_x, dtype), sum_over_rows(to_float32(upstream) * unit), sum_over_rows(upstream)

        return ops.cast(unit * gamma + beta, dtype), gradient

    return normalised(x, ops.convert_to_tensor(gamma), ops.convert_to_tensor(beta))


def _row_mean(x: Tensor) -> Tensor:
    return ops.mean(x, axis=-1, keepdims=True)
