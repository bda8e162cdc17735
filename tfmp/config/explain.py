"""Turns the schema's validation errors into messages with a remedy."""

import difflib
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tfmp.config.families import BUILT_IN, find_family
from tfmp.config.keys import Problem, Section
from tfmp.config.model import DEFAULT_FAMILY, ModelConfig
from tfmp.config.schema import ONE_CORPUS, SEVERAL_CORPORA, Config
from tfmp.config.yaml_tree import KeyPath

_PLAINER = {
    "model_type": "a section of `key: value` lines",
    "tuple_type": "a list",
    "path_type": "one path",
    "string_type": "one word",
    "int_parsing": "a whole number, without commas or units",
    "int_from_float": "a whole number",
    "float_parsing": "a number, such as 0.1 or 1e-4",
    "bool_parsing": "true or false",
}


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def section_of(annotation: Any) -> type[Section] | None:
    """The section that a field holds, alone, optionally or as a list."""
    if typing.get_origin(annotation) is None:
        return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None
    return next(filter(None, map(section_of, typing.get_args(annotation))), None)


def field_at(path: KeyPath, family: type[ModelConfig] = ModelConfig) -> FieldInfo | None:
    section: type[Section] | None = Config
    field = None
    for part in path:
        if isinstance(part, str):
            field = section.model_fields.get(part) if section else None
            section = _section_in(field, family)
    return field


def is_built_in_model_key(path: KeyPath) -> bool:
    return path[:-1] == ("model",) and any(path[-1] in find_family(name).model_fields for name in BUILT_IN)


def _section_in(field: FieldInfo | None, family: type[ModelConfig]) -> type[Section] | None:
    section = section_of(field.annotation) if field else None
    return family if section is ModelConfig else section


def explain_errors(error: ValidationError, model_type: str = DEFAULT_FAMILY) -> list[Problem]:
    family = find_family(model_type)
    problems: list[Problem] = []
    expectations: dict[KeyPath, list[str]] = {}
    given: dict[KeyPath, Any] = {}
    for detail in error.errors():
        path: KeyPath = tuple(part for part in detail["loc"] if part not in (ONE_CORPUS, SEVERAL_CORPORA))
        if detail["type"] == "extra_forbidden":
            if is_built_in_model_key(path):
                problems.append((path, f"`{dotted(path)}` has no effect on {model_type}. Remove it, or set it null."))
            else:
                problems.append((path, f"unknown key `{dotted(path)}`. {_suggest(path, family)}"))
            continue
        if detail["type"] in ("missing", "value_error") and path[:1] == ("model",):  # of a plugin's keys
            problems.append((path, f"`{dotted(path)}`: {detail['msg'].removeprefix('Value error, ')}"))
            continue
        if field_at(path, family) is None and path:  # the last part names one arm of a union
            path = path[:-1]
        expected = _PLAINER.get(detail["type"]) or detail["msg"].removeprefix("Input should be ")
        expectations.setdefault(path, []).append(expected)
        given[path] = detail["input"]
    for path, options in expectations.items():
        problems.append((path, f"`{dotted(path)}` is {given[path]!r:.80}. Make it {', or '.join(options)}."))
    return problems


def _suggest(path: KeyPath, family: type[ModelConfig]) -> str:
    name = str(path[-1])
    section = _section_in(field_at(path[:-1], family), family) or Config
    if name == "mixed_precision":
        return "That is a flag, --mixed_precision; in a file, write `precision: bf16` or `precision: fp16`."
    elsewhere = [dotted(key) for key in _all_keys(Config, (), family) if name in (key[-1], dotted(key))]
    if elsewhere:
        return f"Did you mean `{elsewhere[0]}`? Each part of that name is a level of indentation."
    if close := difflib.get_close_matches(name.lower(), section.model_fields, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"The keys here are: {', '.join(section.model_fields)}."


def _all_keys(section: type[Section], prefix: KeyPath, family: type[ModelConfig]) -> Iterator[KeyPath]:
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        if inner := _section_in(field, family):
            yield from _all_keys(inner, (*prefix, name), family)
