"""The model families, one in each folder. Importing this lets `keras.saving.load_model` open an exported model.

It loads no framework, since checking a config imports it.
"""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from tfmp.config.model import FeedForwardConfig, ModelConfig
from tfmp.models.causal_lm.config import CausalLM
from tfmp.models.lstm.config import LSTM
from tfmp.models.transformer.config import Transformer

__all__ = ["LSTM", "CausalLM", "FeedForwardConfig", "ModelConfig", "Transformer"]


def __getattr__(name: str) -> Any:
    if name != "TranslationModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tfmp.models.model import TranslationModel

    return TranslationModel


class _ExportedModel:
    """Holds the class's place in Keras's registry. The class itself may be what is importing Keras."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        return __getattr__("TranslationModel").from_config(config)


def _register_with_keras() -> None:
    import keras

    keras.saving.get_custom_objects().setdefault("tfmp>TranslationModel", _ExportedModel)


class _OnKerasImport:
    """An import hook, for a program that imports Keras after this package."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "keras" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if hasattr(module, "saving"):  # a Keras that lacks it is refused later, with a remedy
                    _register_with_keras()

            spec.loader.exec_module = execute_and_register
        return spec


if "keras" in sys.modules:
    _register_with_keras()
else:
    sys.meta_path.insert(0, _OnKerasImport)
