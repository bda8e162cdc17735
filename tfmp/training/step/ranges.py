"""Follows the values in tfmp's own model, layer by layer: for the check, and to explain a divergence."""

import math

import numpy as np

from tfmp.checkpoints.store import Arrays
from tfmp.config import Config
from tfmp.engines.base import Engine, Tensor
from tfmp.engines.facts import ValueRanges
from tfmp.engines.value_ranges import measure_ranges
from tfmp.kernels.reference import ReferenceKernels
from tfmp.models import TranslationModel


def ranges_on_rows(
    engine: Engine,
    model: TranslationModel,
    weights: Arrays,
    rows: np.ndarray,
    token_weight: float,
    config: Config,
    loss_scale: float | None = None,
) -> ValueRanges:
    """With the reference kernels. Dropout stays on, since its masks are the same in every precision."""

    def loss_of(batch: list[Tensor]) -> Tensor:
        smoothing, rdrop_weight = config.train.label_smoothing, config.train.rdrop_weight
        return model.loss_of(batch[0], batch[1], smoothing, ReferenceKernels(), False, rdrop_weight)

    values = [weights[weight.name] for weight in model.trainable_weights]
    return measure_ranges(engine, model, values, loss_of, [rows, np.float32(token_weight)], loss_scale)


def first_non_finite(ranges: ValueRanges) -> str | None:
    """In the order of computing: forward through the layers, the loss, and back again."""
    places = [(f"the output of {layer.name}", layer.largest_activation) for layer in ranges.layers]
    places.append(("the loss", ranges.loss))
    for layer in reversed(ranges.layers):
        places.append((f"the gradient that reaches {layer.name}", layer.largest_gradient))
        if layer.weight_gradient is not None:
            places.append((f"the gradient of the weights of {layer.name}", float(np.abs(layer.weight_gradient).max())))
    return next((place for place, value in places if not math.isfinite(value)), None)
