"""From what a caller gives as a config to the one that a job runs with."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, get_args

from tfmp.config import Config
from tfmp.config.combinations import length_conflicts, model_conflicts
from tfmp.config.families import plugin_scope
from tfmp.config.loading import merge_config, validate_config
from tfmp.config.schema import Backend
from tfmp.errors import InputError

OneConfig = str | os.PathLike[str] | Mapping[str, Any]
ConfigSource = OneConfig | Sequence[OneConfig]


def using_plugins(backend: str | None, files: Sequence[Path] = ()) -> AbstractContextManager[None]:
    """A plugin that is imported within this finds Keras loaded with that backend, or with the default one."""

    def load_keras() -> None:
        from tfmp.engines.opening import choose_backend, load_keras

        load_keras(choose_backend(backend))

    return plugin_scope(load_keras, files)


def read_config(
    source: ConfigSource | None,
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    is_translation: bool = True,
) -> Config:
    """A path, a preset's name, a dict, or a list of those, of which the last wins."""
    parts: list[Any] = [] if source is None else list(source) if isinstance(source, list | tuple) else [source]
    for part in parts:
        if not isinstance(part, str | os.PathLike | Mapping):
            raise InputError(f"The config is a {type(part).__name__}. Give a path, a preset's name, a dict or a list.")
    merged = merge_config([Path(part) if isinstance(part, os.PathLike) else part for part in parts], overrides, flags)
    backend = merged.value.get("backend")
    with using_plugins(backend if backend in get_args(Backend) else None):  # any other is about to be refused
        config = validate_config(merged)
        if config.train.init_from is None or not is_translation:
            return config
        from tfmp.tasks.seq2seq.base_model import with_inherited_settings

        config = with_inherited_settings(config)
    for _, problem in (*length_conflicts(config.data), *model_conflicts(config)):
        raise InputError(f"With the settings of {config.train.init_from}: {problem}")
    return config
