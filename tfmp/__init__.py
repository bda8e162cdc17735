"""A mixed-precision trainer for translation models. The public API is `__all__`, loaded on first use."""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Check": "tfmp.checks.verdict",
    "CheckReport": "tfmp.checks.verdict",
    "TfmpError": "tfmp.errors",
    "ThroughputLogger": "tfmp.benchmarks.callback",
    "Translation": "tfmp.decoding.translation",
    "Translator": "tfmp.api.translator",
    "check_step": "tfmp.api.own_step",
}

__all__ = [
    "Check",
    "CheckReport",
    "TfmpError",
    "ThroughputLogger",
    "Translation",
    "Translator",
    "__version__",
    "check_step",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfmp' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
