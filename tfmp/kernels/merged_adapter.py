"""A dense layer that multiplies by the sum of its matrix and its LoRA adapter.

That saves the passes which would add the adapter's part to the result and to the input's gradient. The sum is rounded
as any trained matrix is in mixed precision. It is made again on the way back, as keeping it would double the base.
"""

import math
from typing import Any

from keras import ops

from tfmp.kernels.bridges import bridge
from tfmp.kernels.interface import LARGEST_MERGED_RANK, Adapter, Tensor
from tfmp.kernels.tensors import flatten_rows, to_float32
from tfmp.kernels.triton.adapter import merge, products
from tfmp.kernels.triton.launch import Launcher


def is_worth_merging(x: Tensor, adapter: Adapter) -> bool:
    """Merging takes two passes over the matrix, and saves one over its input and one over its output."""
    (inputs, rank), outputs, tokens = adapter.down.shape, adapter.up.shape[1], math.prod(x.shape[:-1])
    can_merge = not adapter.dropout_rate and rank <= LARGEST_MERGED_RANK
    return can_merge and tokens * (inputs + outputs) > 2 * inputs * outputs


def project_merged(launch: Launcher, x: Tensor, kernel: Tensor, adapter: Adapter) -> Tensor:
    dtype = x.dtype.name

    def forward(x: Tensor, *weights: Tensor) -> Any:
        kernel, down, up = (ops.cast(weight, dtype) for weight in weights)
        return (ops.matmul(x, *launch(merge(kernel, down, up, x))),), (x, kernel, down, up)

    def backward(saved: Any, upstream: Tensor) -> Any:
        x, kernel, down, up = saved
        d_x = bridge.dot(upstream, launch(merge(kernel, down, up, upstream))[0], 1, dtype)
        if x.shape[1] <= upstream.shape[1]:
            d_down, d_up = factor_gradients(x, ops.transpose(down), upstream, up)
        else:
            d_up, d_down = factor_gradients(upstream, up, x, ops.transpose(down))
        return d_x, None, ops.transpose(d_down), d_up

    def factor_gradients(narrower: Tensor, its_factor: Tensor, wider: Tensor, other_factor: Tensor) -> Any:
        """With the rank first. One side has to be read twice."""
        partial = launch(products(wider, bridge.dot(narrower, its_factor, 1, dtype), other_factor))
        by_token, d_other = (ops.sum(to_float32(each), axis=0) for each in partial)
        return bridge.dot(ops.cast(by_token, dtype), narrower, 0, "float32"), d_other

    (product,) = bridge.with_gradient(forward, backward)(flatten_rows(x), kernel, adapter.down, adapter.up)
    return ops.reshape(product, (*x.shape[:-1], kernel.shape[1]))
