"""YAML files and overrides to a frozen, validated config."""

from tfmp.config.loading import dump_config, load_config
from tfmp.config.model import ModelConfig
from tfmp.config.schema import (
    Config,
    Corpus,
    DataConfig,
    DecodingConfig,
    EarlyStopping,
    OptimizerConfig,
    TrainConfig,
)

__all__ = [
    "Config",
    "Corpus",
    "DataConfig",
    "DecodingConfig",
    "EarlyStopping",
    "ModelConfig",
    "OptimizerConfig",
    "TrainConfig",
    "dump_config",
    "load_config",
]
