"""A mixed-precision trainer for translation models. The public API is `__all__`, loaded on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmp.api.own_step import check_step
    from tfmp.api.public import benchmark, check, compare_precisions, train
    from tfmp.api.train import TrainResult
    from tfmp.api.translator import Translator
    from tfmp.benchmarks.callback import ThroughputLogger
    from tfmp.benchmarks.table import Benchmark
    from tfmp.checks.verdict import Check, CheckReport
    from tfmp.decoding.translation import Translation
    from tfmp.errors import TfmpError

__version__ = "0.2.0"

_HOMES = {
    "Benchmark": "tfmp.benchmarks.table",
    "Check": "tfmp.checks.verdict",
    "CheckReport": "tfmp.checks.verdict",
    "TfmpError": "tfmp.errors",
    "ThroughputLogger": "tfmp.benchmarks.callback",
    "TrainResult": "tfmp.api.train",
    "Translation": "tfmp.decoding.translation",
    "Translator": "tfmp.api.translator",
    "check_step": "tfmp.api.own_step",
    **dict.fromkeys(("benchmark", "check", "compare_precisions", "train"), "tfmp.api.public"),
}

__all__ = [
    "Benchmark",
    "Check",
    "CheckReport",
    "TfmpError",
    "ThroughputLogger",
    "TrainResult",
    "Translation",
    "Translator",
    "__version__",
    "benchmark",
    "check",
    "check_step",
    "compare_precisions",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfmp' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
