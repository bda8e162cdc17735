"""LoRA (Hu et al., 2021) as NumPy sees it: an adapter's weights, their names, and merging them into the base's."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tfmp.layers.weights import Shape, WeightSpec

_NAME = re.compile(r"(?P<base>.+)\.lora\.(?:(?P<part>\d+)\.(?:down|up)|from_(?P<row>\d+))")


def _uniform_by_inputs(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """As PEFT starts it."""
    return (generator.random(shape, np.float32) - np.float32(0.5)) * np.float32(2 * shape[0] ** -0.5)


def factor_names(matrix: str, part: int) -> tuple[str, str]:
    """Of the adapter for one of the layers that lie side by side in that matrix, as the query's does in `qkv`."""
    return f"{matrix}.lora.{part}.down", f"{matrix}.lora.{part}.up"


def factor_specs(matrix: str, inputs: int, parts: Sequence[int], rank: int) -> dict[str, WeightSpec]:
    specs = {}
    for part, outputs in enumerate(parts):
        down, up = factor_names(matrix, part)
        specs[down] = WeightSpec((inputs, rank), _uniform_by_inputs, is_decayed=True)
        specs[up] = WeightSpec((rank, outputs), is_decayed=True)
    return specs


def new_rows_name(table: str, first_row: int) -> str:
    """Of what is added to a frozen table's last rows, whose tokens the base model never saw."""
    return f"{table}.lora.from_{first_row}"


def is_adapter(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def merged(weights: Mapping[str, np.ndarray], scale: float) -> dict[str, np.ndarray]:
    """The weights of a plain model that computes the same."""
    plain = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    for found in filter(None, map(_NAME.fullmatch, weights)):
        base = found["base"]
        if found["row"]:
            plain[base] = plain[base].copy()
            plain[base][int(found["row"]) :][: len(weights[found[0]])] += weights[found[0]]
        elif found[0] == factor_names(base, 0)[0]:
            plain[base] = plain[base] + np.float32(scale) * np.hstack([a @ b for a, b in factors_of(weights, base)])
    return plain


def factors_of(weights: Mapping[str, np.ndarray], matrix: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each of its parts, and none if it has no adapter."""
    factors: list[tuple[np.ndarray, np.ndarray]] = []
    while (names := factor_names(matrix, len(factors)))[0] in weights:
        factors.append((weights[names[0]], weights[names[1]]))
    return factors
