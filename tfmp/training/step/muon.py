"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1, for the dense layers' matrices."""

import math
from collections import defaultdict

from keras import ops

from tfmp.engines.base import Group, Tensor

MOMENTUM = 0.95
_ROUNDS = 5
# Jordan's quintic, which raises small singular values fastest and leaves them between about 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7
_ADAM_STEP_SIZE = 0.2  # the root mean square of AdamW's steps, which these are scaled to match (Liu et al., 2025)


def next_momenta_and_steps(momenta: Group, gradients: Group, dtype: str) -> tuple[Group, Group]:
    """The steps are for a rate of 1. Their matmuls are in `dtype`, one batch for each shape of matrix."""
    momenta = {name: MOMENTUM * momentum + gradients[name] for name, momentum in momenta.items()}
    by_shape, steps = defaultdict(list), {}
    for name in sorted(momenta):
        by_shape[tuple(momenta[name].shape)].append(name)
    for shape, names in by_shape.items():
        ahead = [gradients[name] + MOMENTUM * momenta[name] for name in names]  # Nesterov's
        # Normalised before the cast, since raw gradients lie below fp16's range.
        batch = ops.stack([ops.cast(x / (ops.sqrt(ops.sum(x * x)) + _SMALLEST_NORM), dtype) for x in ahead])
        for name, direction in zip(names, ops.unstack(_orthogonalized(batch)), strict=True):
            steps[name] = ops.cast(direction, "float32") * (_ADAM_STEP_SIZE * math.sqrt(max(shape)))
    return momenta, steps


def _orthogonalized(x: Tensor) -> Tensor:
    """Newton-Schulz on [matrices, rows, columns] of norm at most 1, through the Gram matrix of the shorter side."""
    is_wide = x.shape[1] <= x.shape[2]
    diagonal = _LINEAR * ops.eye(min(x.shape[1:]), dtype="float32")
    for _ in range(_ROUNDS):
        transposed = ops.swapaxes(x, 1, 2)
        gram = ops.matmul(x, transposed) if is_wide else ops.matmul(transposed, x)
        powers = _CUBIC * ops.cast(gram, "float32") + _QUINTIC * ops.cast(ops.matmul(gram, gram), "float32")
        factor = ops.cast(diagonal + powers, x.dtype)
        x = ops.matmul(factor, x) if is_wide else ops.matmul(x, factor)
    return x
