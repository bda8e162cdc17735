"""A mixed-precision trainer for transformers and any Keras model. The public API is `__all__`, loaded on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmp.api.own_step import check_step
    from tfmp.api.public import Benchmark, Check, CheckReport, benchmark, check, compare_precisions, train
    from tfmp.api.throughput_logger import ThroughputLogger
    from tfmp.api.train import TrainResult
    from tfmp.api.translator import Translator
    from tfmp.config.families import register_model
    from tfmp.errors import TfmpError
    from tfmp.generate.translation import Translation

__version__ = "0.3.0"

_HOMES = {
    "TfmpError": "tfmp.errors",
    "ThroughputLogger": "tfmp.api.throughput_logger",
    "TrainResult": "tfmp.api.train",
    "Translation": "tfmp.generate.translation",
    "Translator": "tfmp.api.translator",
    "check_step": "tfmp.api.own_step",
    "register_model": "tfmp.config.families",
    **dict.fromkeys(("Benchmark", "Check", "CheckReport"), "tfmp.api.public"),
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
