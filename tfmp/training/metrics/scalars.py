"""The numbers of an event, under the names that TensorBoard and the trackers show."""

from collections.abc import Mapping
from typing import Any


def scalars_of(kind: str, fields: Mapping[str, Any]) -> dict[str, float]:
    """Empty for the events that are not plotted."""
    if kind not in ("train", "eval"):
        return {}
    groups = {kind: {**(fields.get("metrics") or {}), **fields}}
    for gpu in fields.get("gpus") or ():
        groups[f"gpu{gpu['index']}"] = {name: value for name, value in gpu.items() if name != "index"}
    groups |= {f"eval_{name}": results for name, results in fields.get("sets", {}).items()}
    return {
        f"{group}/{name}": float(value)
        for group, values in groups.items()
        for name, value in values.items()
        if isinstance(value, int | float)
    }
