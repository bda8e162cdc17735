"""Merges config files and overrides, and validates the result."""

import io
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from tfmp.config.combinations import find_conflicts
from tfmp.config.explain import dotted, explain_errors, field_at, is_built_in_model_key
from tfmp.config.families import UnknownModelError, family_of
from tfmp.config.keys import Problem
from tfmp.config.model import DEFAULT_FAMILY, ModelConfig
from tfmp.config.presets import find_config
from tfmp.config.schema import Config
from tfmp.config.yaml_tree import KeyPath, Tree, parse_yaml, read_yaml
from tfmp.errors import InputError

_REPLACED_WHOLE = {("data", "eval"), ("data", "train")}
_A_CORPUS = "{source: a.en, target: a.de}"
# Keys that OpenNMT-tf has, and that no slip in a tfmp config would give.
_OPENNMT_KEYS = (
    *(("data", f"{split}_{side}_file") for split in ("train", "eval") for side in ("features", "labels")),
    *(("data", f"{side}_tokenization") for side in ("source", "target")),
    ("auto_config",),
    ("params",),
    ("infer",),
)


def load_config(
    sources: Sequence[str | Path | Mapping[str, Any]],
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
) -> Config:
    """Files and dicts first, then `key=value` overrides, then flags, which are top-level keys."""
    return validate_config(merge_config(sources, overrides, flags))


def merge_config(
    sources: Sequence[str | Path | Mapping[str, Any]], overrides: Sequence[str], flags: Mapping[str, Any] | None
) -> Tree:
    merged = Tree({})
    names = [source for source in sources if not isinstance(source, Mapping)]
    for source in sources:
        if isinstance(source, Mapping):
            tree, base = _tree_of(source), Path.cwd()
        else:
            path, base = find_config(source)
            tree = read_yaml(path)
        _refuse_opennmt(tree, names)
        merged.value = _merge(merged.value, _resolve_paths(tree.value, (), base), ())
        merged.origins |= tree.origins
    for override in overrides:
        _apply_override(merged, override)
    for key, value in (flags or {}).items():
        merged.value[key] = _resolve_paths(value, (key,), Path.cwd())
        merged.origins[(key,)] = f"--{key}"
    merged.origins[()] = str(names[-1]) if names else "config"  # blamed for a key that nothing states
    return merged


def validate_config(merged: Tree) -> Config:
    """This is where plugins are imported."""
    model = merged.value.get("model")
    try:
        config = Config.model_validate(_without_nulls(merged.value, (), family_of(model)))
        problems = [_blaming_override(merged, problem) for problem in find_conflicts(config)]
    except ValidationError as error:
        name = model.get("type") if isinstance(model, dict) else None
        problems = explain_errors(error, name if isinstance(name, str) else DEFAULT_FAMILY)
    except UnknownModelError as error:
        problems = [(("model", "type"), str(error))]
    if problems:
        raise InputError("\n".join(f"{_origin(merged, key)}: {text}" for key, text in problems))
    return config


def dump_config(config: Config, without: Collection[str] = ()) -> str:
    """YAML that loads back to `config`, with every default written out, but for those dotted keys."""

    def kept(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        entries = {key: kept(x, f"{prefix}{key}.") if isinstance(x, dict) else x for key, x in section.items()}
        return {key: value for key, value in entries.items() if prefix + key not in without and value != {}}

    yaml = YAML(pure=True)
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(kept(config.model_dump(mode="json", exclude_none=True), ""), text)
    return text.getvalue()


def _tree_of(given: Mapping[str, Any]) -> Tree:
    """A copy as YAML would give it, since merging changes it."""
    origins: dict[KeyPath, str] = {}

    def plain(value: Any, path: KeyPath) -> Any:
        origins[path] = "the config dict"
        if isinstance(value, Mapping):
            return {key: plain(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, (*path, index)) for index, item in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return Tree(plain(given, ()), origins)


def _refuse_opennmt(tree: Tree, names: Sequence[str | Path]) -> None:
    for key in _OPENNMT_KEYS:
        if key in tree.origins:
            raise InputError(
                f"{tree.origins[key]}: `{dotted(key)}` is a key of OpenNMT-tf's. Convert its files first, with "
                f"`tfmp import_opennmt --config {shlex.join(map(str, names))} --model_type NAME --output_dir DIR`."
            )


def _origin(tree: Tree, key: KeyPath) -> str | None:
    while key and key not in tree.origins:
        key = key[:-1]
    return tree.origins.get(key)


def _blaming_override(tree: Tree, problem: Problem) -> Problem:
    """Where a file's corpus or section is sound and a --set inside it is not, the flag is what to change."""
    path, text = problem
    inside = [key for key, origin in tree.origins.items() if key[: len(path)] == path and origin.startswith("--set")]
    if not inside or path in inside:
        return problem
    if path[:2] in _REPLACED_WHOLE:
        text += f" This flag adds to the config's corpus. To replace that, pass --set '{dotted(path)}={_A_CORPUS}'."
    return inside[-1], text


def _merge(old: Any, new: Any, path: KeyPath) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)) or path in _REPLACED_WHOLE:
        return new
    return old | {key: _merge(old.get(key), value, (*path, key)) for key, value in new.items()}


def _without_nulls(value: Any, path: KeyPath, family: type[ModelConfig]) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, (*path, index), family) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    # A misspelt key stays, null or not, so that it is refused.
    return {
        key: _without_nulls(item, (*path, key), family)
        for key, item in value.items()
        if item is not None or not (field_at((*path, key), family) or is_built_in_model_key((*path, key)))
    }


def _resolve_paths(value: Any, path: KeyPath, base: Path) -> Any:
    if isinstance(value, dict):
        return {key: _resolve_paths(item, (*path, key), base) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(item, (*path, index), base) for index, item in enumerate(value)]
    field = field_at(path)
    if isinstance(value, str) and field and field.annotation == Path | None:
        return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~nobody)
    return value


def _apply_override(tree: Tree, override: str) -> None:
    origin = f"--set {override}"
    name, equals, text = override.partition("=")
    if not equals or not name.strip():
        raise InputError(f"{origin}: write it as key=value, such as --set train.max_steps=100.")
    path: KeyPath = tuple(int(part) if part.isdecimal() else part for part in name.strip().split("."))
    holder = tree.value
    for depth, part in enumerate(path):
        if isinstance(part, int) != isinstance(holder, list):
            remedy = "Name an entry, as in data.train.0.source" if isinstance(holder, list) else "Use a key"
            raise InputError(f"{origin}: `{dotted(path[:depth])}` has no `{part}`. {remedy}.")
        if isinstance(part, int) and part >= len(holder):
            raise InputError(f"{origin}: that list has {len(holder)} entries, counted from 0.")
        if depth == len(path) - 1:
            break
        if not isinstance(holder[part] if isinstance(part, int) else holder.get(part), dict | list):
            holder[part] = {}
            tree.origins[path[: depth + 1]] = origin
        holder = holder[part]
    holder[path[-1]] = _resolve_paths(parse_yaml(text, origin, numbered=False).value, path, Path.cwd())
    tree.origins = {key: place for key, place in tree.origins.items() if key[: len(path)] != path}
    tree.origins[path] = origin
