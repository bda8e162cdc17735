"""What 16 bits need: fp16's loss scaling (Backoff and LogMax, after OpenSeq2Seq), and copies of the weight matrices."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.engines.base import Group, Tensor

_DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
SMALLEST, LARGEST, INITIAL = 1.0, 2.0**24, 2.0**14
_LOG2_FP16_MAX = math.log2(65504)


class StaticScale:
    initial_state: ClassVar[dict[str, float]] = {}

    def __init__(self, value: float) -> None:
        self._value = value

    def scale(self, scalars: Group) -> Tensor:
        return ops.convert_to_tensor(self._value, "float32")

    def adjust(self, scalars: Group, is_finite: Tensor, gradients: Group) -> Group:
        """The next values of this scaler's state. `gradients` are unscaled."""
        return {}


class Backoff(StaticScale):
    """Halves on overflow, and doubles after a stretch without one."""

    GROWTH_STEPS = 2000
    initial_state: ClassVar = {"backoff.scale": INITIAL, "backoff.clean_steps": 0.0}

    def scale(self, scalars: Group) -> Tensor:
        return scalars["backoff.scale"]

    def adjust(self, scalars: Group, is_finite: Tensor, gradients: Group) -> Group:
        clean_steps = ops.where(is_finite, scalars["backoff.clean_steps"] + 1, 0.0)
        grows = clean_steps >= self.GROWTH_STEPS
        factor = ops.where(is_finite, ops.where(grows, 2.0, 1.0), 0.5)
        return {
            "backoff.scale": ops.clip(self.scale(scalars) * factor, SMALLEST, LARGEST),
            "backoff.clean_steps": ops.where(grows, 0.0, clean_steps),
        }


class LogMax(StaticScale):
    """Takes log2 of the largest gradient as normal, and allows one overflow in a thousand steps."""

    DEVIATIONS, FAST_DECAY, SLOW_DECAY = 3.09, 0.99, 0.999
    SMALLEST_DEVIATION = 0.5  # the estimate starts at zero, which would leave no headroom
    initial_state: ClassVar = {
        "logmax.scale": INITIAL,
        "logmax.count": 0.0,
        "logmax.mean": 0.0,
        "logmax.variance": 0.0,
    }

    def scale(self, scalars: Group) -> Tensor:
        return scalars["logmax.scale"]

    def adjust(self, scalars: Group, is_finite: Tensor, gradients: Group) -> Group:
        scale, mean, variance = self.scale(scalars), scalars["logmax.mean"], scalars["logmax.variance"]
        largest = ops.max(ops.stack([ops.max(ops.abs(gradient)) for gradient in gradients.values()]))
        # An overflow hides the true value, and shows that it lay past fp16's range.
        observed = ops.where(is_finite, ops.log2(largest + 2.0**-40), _LOG2_FP16_MAX + 1 - ops.log2(scale))
        count = scalars["logmax.count"] + 1
        surprise = ops.where(count > 1, observed - mean, 0.0)
        mean = mean + (observed - mean) * _unbiased_rate(self.FAST_DECAY, count)
        variance = variance + (surprise * surprise - variance) * _unbiased_rate(self.SLOW_DECAY, count)
        deviation = ops.maximum(ops.sqrt(ops.relu(variance)), self.SMALLEST_DEVIATION)
        wanted = ops.round(ops.power(2.0, ops.floor(_LOG2_FP16_MAX - mean - self.DEVIATIONS * deviation)))
        return {
            "logmax.scale": ops.clip(ops.where(is_finite, wanted, ops.minimum(wanted, scale / 2)), SMALLEST, LARGEST),
            "logmax.count": count,
            "logmax.mean": mean,
            "logmax.variance": variance,
        }


def _unbiased_rate(decay: float, count: Tensor) -> Tensor:
    return (1 - decay) / (1 - ops.power(decay, count))


def choose_scaler(precision: str, setting: str | float) -> StaticScale:
    if precision != "fp16":
        return StaticScale(1.0)
    if isinstance(setting, str):
        return {"backoff": Backoff, "logmax": LogMax}[setting](INITIAL)
    return StaticScale(setting)


def working_copies(weights: Arrays, dtype: str) -> Arrays:
    """The update writes the next ones on its way, which saves a pass to cast them."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(weights, pool.map(lambda weight: weight.astype(_DTYPES[dtype]), weights.values()), strict=True))


def with_values_of(copies: Group, weights: Group) -> Group:
    """Float32 tensors with the copies' values and the weights' gradients. XLA drops the cast there and back."""

    @ops.custom_gradient
    def replaced(weight: Tensor, copy: Tensor) -> Any:
        return ops.cast(copy, "float32"), lambda upstream: (upstream, None)

    return weights | {name: replaced(weights[name], copy) for name, copy in copies.items()}
