"""Reads and writes the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from tfmp.data.readers.opening import unreadable
from tfmp.data.tokenizer import load_piece_model
from tfmp.errors import InputError

T = TypeVar("T")


class HuggingFaceFile(BaseModel):
    """The keys that matter here. A file may have others."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, protected_namespaces=())


class AddedToken(HuggingFaceFile):
    content: str


class TokenizerConfig(HuggingFaceFile):
    unk_token: str | AddedToken = "<unk>"
    eos_token: str | AddedToken = "</s>"
    pad_token: str | AddedToken = "<pad>"
    added_tokens_decoder: dict[int, AddedToken] = {}
    extra_ids: int = 100  # T5's
    separate_vocabs: bool = False  # this and the rest are Marian's
    source_lang: str | None = None
    target_lang: str | None = None

    @classmethod
    def of(cls, folder: Path) -> "TokenizerConfig":
        return read_json(folder / "tokenizer_config.json", cls, cls())

    def signs(self) -> list[str]:
        """The unknown, the end and the padding token."""
        return [
            sign if isinstance(sign, str) else sign.content for sign in (self.unk_token, self.eos_token, self.pad_token)
        ]

    def added_tokens(self, folder: Path) -> dict[int, str]:
        older = read_json(folder / "added_tokens.json", dict[str, int], {})
        newer = {index: token.content for index, token in self.added_tokens_decoder.items()}
        return {index: token for token, index in older.items()} | newer


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(
            f"{path.parent} has no {path.name}. Give all that `save_pretrained` wrote, for the model and its tokenizer."
        ) from error
    except OSError as error:
        raise unreadable(path, error) from error


def read_piece_model(path: Path) -> bytes:
    load_piece_model(content := read_file(path), str(path))
    return content


def read_json(path: Path, kind: type[T], if_missing: T | None = None) -> T:
    if if_missing is not None and not path.exists():
        return if_missing
    try:
        content = json.loads(read_file(path))
        json.dumps(content, ensure_ascii=False).encode()  # which refuses half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from error
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        detail = error.errors()[0]
        key = f"`{'.'.join(map(str, detail['loc']))}`" if detail["loc"] else "the content"
        problem = "is missing" if detail["type"] == "missing" else f"is {detail['input']!r:.60}. {detail['msg']}"
        raise InputError(f"{path}: {key} {problem}. Correct it, or download the file again.") from error


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding="utf-8")


def added_token(content: str, is_special: bool) -> dict[str, Any]:
    return {"content": content, "special": is_special} | dict.fromkeys(
        ("lstrip", "rstrip", "normalized", "single_word"), False
    )
