"""From what a caller gives as a config to the one that a job runs with."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfmp.config import Config, load_config
from tfmp.config.combinations import dropout_conflicts
from tfmp.errors import InputError

OneConfig = str | os.PathLike[str] | Mapping[str, Any]
ConfigSource = OneConfig | Sequence[OneConfig]


def read_config(
    source: ConfigSource | None, overrides: Sequence[str] = (), flags: Mapping[str, Any] | None = None
) -> Config:
    """A path, a preset's name, a dict, or a list of those, of which the last wins."""
    parts: list[Any] = [] if source is None else list(source) if isinstance(source, list | tuple) else [source]
    for part in parts:
        if not isinstance(part, str | os.PathLike | Mapping):
            raise InputError(f"The config is a {type(part).__name__}. Give a path, a preset's name, a dict or a list.")
    config = load_config([Path(part) if isinstance(part, os.PathLike) else part for part in parts], overrides, flags)
    if config.train.init_from is None:
        return config
    from tfmp.tasks.seq2seq.base_model import with_inherited_settings

    config = with_inherited_settings(config)
    for _, problem in dropout_conflicts(config):
        raise InputError(f"With the settings of {config.train.init_from}: {problem}")
    return config
