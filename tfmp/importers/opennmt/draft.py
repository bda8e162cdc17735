"""A tfmp config in the making, whose errors name the OpenNMT-tf key behind them."""

from typing import Any

from pydantic import ValidationError

from tfmp.config import Config
from tfmp.config.combinations import find_conflicts
from tfmp.config.explain import dotted, explain_errors
from tfmp.errors import InputError
from tfmp.importers.opennmt.config import TheirConfig


class Draft:
    def __init__(self, opennmt: TheirConfig) -> None:
        self._theirs = opennmt
        self._tree: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def set(self, key: str, value: Any, source: str | None = None) -> None:
        """None leaves our default."""
        if value is None:
            return
        *sections, name = key.split(".")
        holder = self._tree
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value
        if source:
            self._sources[key] = source

    def copy(self, key: str, source: str, default: float | None = None) -> None:
        """`default` is OpenNMT-tf's, which is often not ours."""
        value = self._theirs.number(source)
        self.set(key, default if value is None else value, source)

    def finish(self) -> Config:
        try:
            config = Config.model_validate(self._tree)
            problems = list(find_conflicts(config))
        except ValidationError as error:
            problems = explain_errors(error)
        if problems:
            raise InputError("\n".join(f"{self._blame(dotted(key[:2]))}{text}" for key, text in problems))
        return config

    def _blame(self, key: str) -> str:
        source = next((opennmt for ours, opennmt in self._sources.items() if f"{ours}.".startswith(f"{key}.")), None)
        return f"{self._theirs.origin(source)}: `{source}` does not suit tfmp: " if source else ""
