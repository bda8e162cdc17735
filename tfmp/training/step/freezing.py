"""Which weights `train.freeze` keeps as they are."""

from collections.abc import Collection

from tfmp.config import TrainConfig
from tfmp.config.schema import begins_with
from tfmp.errors import InputError


def frozen_weights(train: TrainConfig, names: Collection[str]) -> frozenset[str]:
    for prefix in train.freeze:
        if not any(begins_with(name, prefix) for name in names):
            parts = sorted({name.split(".")[0] for name in names})
            example = next(name for name in sorted(names) if name.startswith("decoder.0."))
            raise InputError(
                f"`train.freeze` has {prefix!r}, and no weight's name begins with that. Use one of {', '.join(parts)}, "
                f"or more of a name such as {example}."
            )
    frozen = frozenset(filter(train.freezes, names))
    if len(frozen) == len(names):
        raise InputError("`train.freeze` leaves no weight to train. Remove one of its prefixes.")
    return frozen
