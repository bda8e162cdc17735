"""OpenNMT-tf's merged YAML files, with an account of what became of each key."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tfmp.config.explain import dotted
from tfmp.config.yaml_tree import KeyPath, Tree, read_yaml
from tfmp.errors import InputError
from tfmp.logs import log

T = TypeVar("T")

_SECTIONS = ("data", "params", "train", "eval", "infer", "score")
_REPLACED_WHOLE = ("params.optimizer_params", "params.decay_params")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Note:
    """Something that does not work here as it did there."""

    key: str
    origin: str
    reason: str

    def __str__(self) -> str:
        return f"{self.key} ({self.origin}): {self.reason}"


class TheirConfig:
    """Keys are dotted names. Reading one marks it as dealt with, so that none is lost unreported."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.left_behind: list[Note] = []
        self.changed: list[Note] = []
        self._values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self._folders: dict[str, Path] = {}
        self._read: set[str] = set()
        self._name = ", ".join(map(str, files))
        for file in files:
            tree = read_yaml(file)
            for section in _SECTIONS:
                if not isinstance(tree.value.get(section) or {}, dict):
                    raise InputError(f"{tree.origins.get((section,), file)}: make `{section}` `key: value` lines.")
            self.merge(tree, file)

    def merge(self, tree: Tree, file: Path, under: str | None = None) -> None:
        prefix = (under,) if under else ()

        def visit(value: Any, path: KeyPath, origin: str) -> None:
            key, origin = dotted((*prefix, *path)), tree.origins.get(path, origin)
            is_section = isinstance(value, dict) or (value is None and key in _SECTIONS)
            if not is_section or key in _REPLACED_WHOLE:
                for inner in self.keys_under(key):
                    del self._values[inner]
            self._origins[key], self._folders[key] = origin, file.parent
            if is_section:
                self._values.pop(key, None)
                for name, item in (value or {}).items():
                    visit(item, (*path, name), origin)
            else:
                self._values[key] = value

        visit(tree.value, (), str(file))

    def add_defaults(self, defaults: Mapping[str, Any]) -> None:
        """A key that a file sets to null stays unset, and a section of parameters is taken whole or not at all."""
        for key, value in defaults.items():
            if key not in self._origins:
                inner = {f"{key}.{name}": v for name, v in value.items()} if isinstance(value, dict) else {key: value}
                self._values |= inner
                self._origins |= dict.fromkeys(inner, "--auto_config")

    def keys_under(self, key: str) -> list[str]:
        return [name for name in self._values if name.startswith(f"{key}.")]

    def unread(self) -> list[str]:
        return [key for key, value in self._values.items() if key not in self._read and value is not None]

    def origin(self, key: str) -> str:
        return self._origins.get(key, self._name)

    def value(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(key)

    def text(self, key: str) -> str | None:
        return self._converted(key, _one_word, "one word")

    def number(self, key: str) -> float | None:
        return self._converted(key, _not_negative, "a number, 0 or more")

    def switch(self, key: str) -> bool | None:
        return self._converted(key, lambda value: _SWITCHES[str(value).lower()], "true or false")

    def entries(self, key: str) -> list[Any]:
        value = self.value(key)
        return [] if value is None else value if isinstance(value, list) else [value]

    def paths(self, key: str, model_dir: Path | None = None) -> list[Path]:
        """OpenNMT-tf looks in `model_dir`, then in the working directory, which was often the file's folder."""
        paths = []
        for entry in self.entries(key):
            if not isinstance(entry, str) or "://" in entry or "\0" in entry:
                raise self.refusal(key, f"has {entry!r:.80}. Make it the path of a local file")
            places = [base / entry for base in (model_dir, Path()) if base]
            path = next((place for place in places if place.exists()), Path(entry))
            if not path.exists() and (beside := self._folders[key] / entry).exists():
                log.info(f"{entry} is not in the working directory, so `{key}` is {beside}")
                path = beside
            paths.append(path.resolve())
        return paths

    def path(self, key: str, model_dir: Path | None = None) -> Path | None:
        paths = self.paths(key, model_dir)
        if len(paths) > 1:
            raise self.refusal(key, "has several files, as in a model with several inputs. tfmp takes one")
        return paths[0] if paths else None

    def leave(self, key: str, reason: str) -> None:
        self._read.add(key)
        self.left_behind.append(Note(key, self.origin(key), reason))

    def change(self, key: str, reason: str) -> None:
        self.changed.append(Note(key, self.origin(key), reason))

    def refusal(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.origin(key)}: `{key}` {problem}.")

    def _converted(self, key: str, convert: Callable[[Any], T], expected: str) -> T | None:
        value = self.value(key)
        try:
            return None if value is None else convert(value)
        except (KeyError, TypeError, ValueError):
            raise self.refusal(key, f"is {value!r:.80}. Make it {expected}") from None


def _one_word(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _not_negative(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError
    return float(value)
