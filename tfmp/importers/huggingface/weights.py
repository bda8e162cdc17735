"""Gives a checkpoint's weights tfmp's names and shapes. Each one is accounted for."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from tfmp.checkpoints.store import Blocks
from tfmp.config import ModelConfig
from tfmp.data.tokenizer import Vocabulary
from tfmp.errors import InputError
from tfmp.logs import log
from tfmp.models.huggingface import Converter, Stored, StoredTensor

_LISTED = 4


def converted_weights(
    hf: Stored, converter: Converter[Any], model: ModelConfig, vocabulary: Vocabulary, folder: Path
) -> dict[str, Blocks]:
    """Names and shapes are checked now, and values as they are read."""

    def refusal(problem: str) -> InputError:
        return InputError(
            f"The checkpoint in {folder} {problem}. "
            f"Give a {converter.architecture} whose weights and config.json belong together."
        )

    def read_finite(name: str, tensor: StoredTensor, rows: slice) -> np.ndarray:
        if not np.isfinite(values := tensor.read(rows)).all():
            raise refusal(f"has values in {name} that are not finite")
        return values

    left, ours, missing = dict(hf), {}, []
    for weight in converter.weights(model, vocabulary):
        copies = {name: left.pop(name) for name in weight.copies if name in left}
        stored_as = weight.hf[0] if weight.hf[0] in left else next(iter(copies), None)
        if copies:  # a tied table may be stored under any of its names
            left.setdefault(weight.hf[0], next(iter(copies.values())))
        missing += [name for name in weight.hf if name not in left]
        parts = {name: left.pop(name) for name in weight.hf if name in left}
        for name, part in parts.items():
            if part.shape != (shape := weight.shapes[name]):
                raise refusal(f"has {name} in the shape {part.shape}, and its config.json calls for {shape}")
            parts[name] = StoredTensor(part.shape, functools.partial(read_finite, name, part))
        for name, copy in copies.items():
            if name != stored_as and not copy.equals(parts[weight.hf[0]]):
                raise refusal(f"has other values in {name} than in {stored_as}, to which its config.json ties it")
        if not missing:
            ours[weight.ours] = Blocks(weight.our_shape, weight.joined(list(parts.values())))
    if missing:
        raise refusal(f"lacks {_listed(missing)}")
    unused = converter.unused(model, left)
    if extra := sorted(left.keys() - set(unused)):
        raise refusal(f"has {_listed(extra)} left over, for which tfmp's {converter.title} has no place")
    if unused:
        log.info(f"Leaving out {_listed(unused)}, which the model does not need")
    return ours


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")
