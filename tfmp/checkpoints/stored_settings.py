"""A stored config as dotted keys, for showing. It needs no schema, so any task's or plugin's config will do."""

import json
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError


def stored_settings(config_text: str) -> dict[str, Any] | None:
    """None if the text is not a config."""
    try:
        tree = YAML(typ="safe", pure=True).load(config_text)
    except (YAMLError, ValueError, RecursionError):
        return None
    return _flat(tree, "") if isinstance(tree, dict) else None


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _flat(section: dict[Any, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
