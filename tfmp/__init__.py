"""A mixed-precision trainer for translation models. The public API is `__all__`, loaded on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmp.api.own_step import check_step
    from tfmp.api.public import benchmark, check, compare_precisions, train
    from tfmp.api.train import TrainResult
    from tfmp.api.translator import Translator
    from tfmp.config.families import register_model
    from tfmp.diagnostics.benchmarks.callback import ThroughputLogger
    from tfmp.diagnostics.benchmarks.table import Benchmark
    from tfmp.diagnostics.checks.verdict import Check, CheckReport
    from tfmp.errors import TfmpError
    from tfmp.generate.translation import Translation

__version__ = "0.2.0"

_HOMES = {
    "Benchmark": "tfmp.diagnostics.benchmarks.table",
    "Check": "tfmp.diagnostics.checks.verdict",
    "CheckReport": "tfmp.diagnostics.checks.verdict",
    "TfmpError": "tfmp.errors",
    "ThroughputLogger": "tfmp.diagnostics.benchmarks.callback",
    "TrainResult": "tfmp.api.train",
    "Translation": "tfmp.generate.translation",
    "Translator": "tfmp.api.translator",
    "check_step": "tfmp.api.own_step",
    "register_model": "tfmp.config.families",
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
    "register_model",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfmp' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
