"""YAML text to plain values that remember their lines.

Scalars stay text, and the schema gives them their type: so `1e-4` is a number, and `no` is Norwegian
where a language is expected.
"""

import json
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scanner import Scanner, ScannerError

from tfmp.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded

# Valid YAML that is not what was meant: the scalar's quote, a pattern, and the message.
_LOOKALIKES = (
    (None, "^\u00a0|:\u00a0|\u00a0$", "has a no-break space, as text copied from a web page does. Type a plain one."),
    (None, "^[\u2018\u201c\u201e].*[\u2019\u201c\u201d]$", "is in curly quotes. Type straight ones."),
    ('"', r"(?s)[\0-\x08\x0a-\x1f].|\0", "has a backslash that double quotes make an escape. Use single quotes."),
)

KeyPath = tuple[str | int, ...]


@dataclass
class Tree:
    value: Any = None
    origins: dict[KeyPath, str] = field(default_factory=dict)


def read_yaml(path: Path) -> Tree:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config. Check that it is the right file.")
    try:
        text = raw.decode(json.detect_encoding(raw))  # YAML shows its encoding as JSON does
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    tree = parse_yaml(text, str(path))
    if not isinstance(tree.value, dict):
        raise InputError(f"{path}:1: a config is a set of `key: value` lines, and this file has none.")
    return tree


def parse_yaml(text: str, name: str, numbered: bool = True) -> Tree:
    converter = _Converter(name, numbered)
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _ShallowScanner
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if found := re.search(":\u00a0", text):
            line, problem = text.count("\n", 0, found.start()), "a no-break space follows the colon"
        raise InputError(
            f"{converter.origin(line)}: not valid YAML: {problem}. Indent with spaces, write `key: value`, "
            "and put text with special characters in single quotes."
        ) from error
    except RecursionError:
        raise converter.too_deep(0) from None
    except (ValueError, OverflowError, AssertionError) as error:  # bad escapes and %YAML directives
        raise InputError(f"{name}: not valid YAML: {error}. Correct the file.") from error
    return Tree(None if root is None else converter.convert(root, ()), converter.origins)


class _ShallowScanner(Scanner):
    """Stops early in a run of brackets, which takes seconds to scan."""

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > MAX_DEPTH:
            raise ScannerError(problem=f"nested over {MAX_DEPTH} levels deep", problem_mark=self.reader.get_mark())
        return super().fetch_more_tokens()


class _Converter:
    def __init__(self, name: str, numbered: bool) -> None:
        self.name = name
        self.numbered = numbered
        self.origins: dict[KeyPath, str] = {}
        self.values = 0

    def origin(self, line: int) -> str:
        return f"{self.name}:{line + 1}" if self.numbered else self.name

    def too_deep(self, line: int) -> InputError:
        return InputError(f"{self.origin(line)}: nested over {MAX_DEPTH} levels deep. Flatten it.")

    def convert(self, node: Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise self.too_deep(node.start_mark.line)
        if self.values > MAX_VALUES:
            raise InputError(f"{self.name} expands to over {MAX_VALUES:,} values. Use fewer YAML aliases.")
        if isinstance(node, ScalarNode):
            if (path[-1:], node.style) != (("prompt",), '"'):  # which has line breaks on purpose
                self._refuse_lookalikes(node)
            return None if str(node.tag).endswith(":null") else node.value
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, path, depth)
        for index, item in enumerate(node.value):
            self.origins[(*path, index)] = self.origin(item.start_mark.line)
        return [self.convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]

    def _refuse_lookalikes(self, node: ScalarNode) -> None:
        for style, pattern, problem in _LOOKALIKES:
            if node.style == style and re.search(pattern, node.value):
                raise InputError(f"{self.origin(node.start_mark.line)}: {node.value[:60]!r} {problem}")

    def _convert_mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            here = self.origin(key_node.start_mark.line)
            if not isinstance(key_node, ScalarNode):
                raise InputError(f"{here}: a key must be a plain name.")
            self._refuse_lookalikes(key_node)
            key = key_node.value
            if key == "<<":
                merged = self.convert(value_node, path, depth + 1)
                for parent in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(parent, dict):
                        raise InputError(f"{here}: `<<` merges mappings only. Point it at one.")
                    inherited = parent | inherited
                continue
            if key in own:
                first = self.origins[(*path, key)]
                raise InputError(f"{here}: duplicate key `{key}`, first set at {first}. Keep one of them.")
            self.origins[(*path, key)] = here
            own[key] = self.convert(value_node, (*path, key), depth + 1)
        return inherited | own
