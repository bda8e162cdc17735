"""16-bit copies of the weight matrices. The update writes them on its way, which saves a pass to cast them."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import Group, Tensor

_DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def initial_copies(weights: Arrays, dtype: str) -> Arrays:
    names = [name for name, weight in weights.items() if weight.ndim > 1]
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(lambda name: weights[name].astype(_DTYPES[dtype]), names), strict=True))


def next_copies(copies: Group, weights: Group, frozen: Collection[str]) -> Group:
    return {name: copy if name in frozen else ops.cast(weights[name], copy.dtype) for name, copy in copies.items()}


def with_values_of(copies: Group, weights: Group) -> Group:
    """Float32 tensors with the copies' values and the weights' gradients. XLA drops the cast there and back."""

    @ops.custom_gradient
    def replaced(weight: Tensor, copy: Tensor) -> Any:
        return ops.cast(copy, "float32"), lambda upstream: (upstream, None)

    return weights | {name: replaced(weights[name], copy) for name, copy in copies.items()}
