"""What converts a model of `transformers`, in both directions: its JSON files, its tokenizer and its weights' names."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, ValidationInfo, field_validator

from tfmp.config.families import BUILT_IN, find_family
from tfmp.config.model import ModelConfig
from tfmp.data.readers.opening import unreadable
from tfmp.data.token_table import TokenTable
from tfmp.data.tokenizer import Tokenizers, Vocabulary, load_piece_model, padded_vocabulary, piece_messages
from tfmp.errors import InputError

_BLOCK_VALUES = 2**22
Model = TypeVar("Model", bound=ModelConfig)
T = TypeVar("T")
ActivationName = Literal["relu", "gelu", "silu", "swish", "gelu_pytorch_tanh", "gelu_new"]
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "swish": "swish"}
ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh")


@dataclass(frozen=True)
class StoredTensor:
    """A weight in a model's files. It is read when it is needed, and a large one a few rows at a time."""

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]  # those rows, in float32

    def whole(self) -> np.ndarray:
        return self.read(slice(0, self.shape[0]))

    def blocks(self) -> Iterator[np.ndarray]:
        step = max(1, _BLOCK_VALUES // max(1, math.prod(self.shape[1:])))
        return (self.read(slice(start, min(start + step, self.shape[0]))) for start in range(0, self.shape[0], step))

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(map(np.array_equal, self.blocks(), other.blocks()))


Stored = Mapping[str, StoredTensor]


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
    tokenizer_class: str | None = None
    extra_ids: int = 100  # T5's
    add_prefix_space: bool | None = False  # BART's
    legacy_behaviour: bool = False  # NLLB's
    language_codes: str | None = None  # M2M-100's
    src_lang: str | None = None  # these two are those of any model that is told its languages
    tgt_lang: str | None = None
    tfmp_prompt: str | None = None  # which an export keeps
    separate_vocabs: bool = False  # this and the rest are Marian's
    source_lang: str | None = None
    target_lang: str | None = None

    @field_validator("unk_token", "eos_token", "pad_token", mode="before")
    @classmethod
    def _allow_null(cls, sign: Any, info: ValidationInfo) -> Any:
        return cls.model_fields[str(info.field_name)].default if sign is None else sign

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
    if not piece_messages().ModelProto.FromString(content).HasField("normalizer_spec"):  # which follows the pieces
        raise InputError(f"{path} is cut short. Download it again.")
    return content


def read_json(path: Path, kind: type[T], if_missing: T | None = None) -> T:
    if if_missing is not None and not path.exists():
        return if_missing
    try:
        content = json.loads(read_file(path))
        json.dumps(content, ensure_ascii=False).encode()  # which refuses half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from error
    return validated(content, kind, path)


def validated(content: Any, kind: type[T], path: Path) -> T:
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


@dataclass(frozen=True)
class Weight:
    """One of tfmp's weights, and those of `transformers` that lie side by side in it, each of that shape."""

    ours: str
    hf: tuple[str, ...]
    shape: tuple[int, ...]
    copies: tuple[str, ...] = ()  # other names under which a checkpoint may hold a tied table
    is_transposed: bool = False  # a linear layer's matrix is [outputs, inputs] there
    token_axis: int | None = None  # of `shape`, if it has an entry for each token; tfmp's has those first, and padded
    outputs: tuple[int, ...] = ()  # the first size of each, in place of `shape`'s, where they may differ

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = self.outputs or self.shape[:1] * len(self.hf)
        return {name: (size, *self.shape[1:]) for name, size in zip(self.hf, sizes, strict=True)}

    @property
    def our_shape(self) -> tuple[int, ...]:
        if self.token_axis is not None:
            return (padded_vocabulary(self.shape[self.token_axis]), *self.shape[self.token_axis + 1 :])
        parts = [shape[::-1] if self.is_transposed else shape for shape in self.shapes.values()]
        return (*parts[0][:-1], sum(part[-1] for part in parts))

    def joined(self, parts: Sequence[StoredTensor]) -> Iterator[np.ndarray]:
        """A few rows at a time."""
        if self.token_axis is None:
            yield np.concatenate([part.whole().T if self.is_transposed else part.whole() for part in parts], axis=-1)
            return
        rows, *rest = self.our_shape
        yield from (block.reshape(-1, *rest) for block in parts[0].blocks())
        yield np.zeros((rows - self.shape[self.token_axis], *rest), np.float32)

    def split(self, whole: np.ndarray) -> list[np.ndarray]:
        if self.token_axis is not None:
            return [whole[: self.shape[self.token_axis]].reshape(self.shape)]
        parts = np.split(whole, np.cumsum(self.outputs[:-1]) if len(self.outputs) > 1 else len(self.hf), axis=-1)
        return [part.T if self.is_transposed else part for part in parts]


def dense(ours: str, hf: Sequence[str], inputs: int, outputs: int | tuple[int, ...], bias: bool) -> Iterator[Weight]:
    sizes = (outputs,) * len(hf) if isinstance(outputs, int) else outputs
    matrices, biases = (tuple(f"{name}.{kind}" for name in hf) for kind in ("weight", "bias"))
    yield Weight(f"{ours}.kernel", matrices, (sizes[0], inputs), is_transposed=True, outputs=sizes)
    if bias:
        yield Weight(f"{ours}.bias", biases, sizes[:1], outputs=sizes)


def norm(ours: str, hf: str, model: ModelConfig) -> Iterator[Weight]:
    yield Weight(f"{ours}.norm.gamma", (f"{hf}.weight",), (model.hidden_size,))
    if model.norm_type == "layer":
        yield Weight(f"{ours}.norm.beta", (f"{hf}.bias",), (model.hidden_size,))


def attention(ours: str, hf: Sequence[str], model: ModelConfig) -> Iterator[Weight]:
    """`theirs` are the layers of the query, the key, the value and the output."""
    parts = {"qkv": hf[:3]} if ours.endswith("self_attention") else {"query": hf[:1], "key_value": hf[1:3]}
    for role, names in parts.items():
        yield from dense(f"{ours}.{role}", names, model.hidden_size, model.attention_size, model.bias)
    yield from dense(f"{ours}.output", hf[3:], model.attention_size, model.hidden_size, model.bias)


def tables(names: Mapping[str, Sequence[str]], model: ModelConfig, vocabulary: Vocabulary) -> Iterator[Weight]:
    """`names` has theirs for the source's table, the target's and the output's."""
    source, target, output = (list(names[role]) for role in ("source", "target", "output"))
    target = [*([] if model.has_source_table else source), *target, *([] if model.has_output_table else output)]
    for ours, hf, is_there, rows in (
        ("source_embedding", source, model.has_source_table, vocabulary.source_size),
        ("target_embedding", target, True, vocabulary.target_size),
        ("output", output, model.has_output_table, vocabulary.target_size),
    ):
        if is_there:
            yield Weight(f"{ours}.table", (hf[0],), (rows, model.hidden_size), tuple(hf[1:]), token_axis=0)


def token_table(
    tokens: Mapping[int, str],
    size: int,
    start_id: int,
    end_id: int,
    unknown: str,
    tags: Sequence[str],
    folder: Path,
    **others: Any,
) -> TokenTable:
    """With a token for each of the model's `size` ids, since even those that no text gives take some probability."""
    if beyond := [index for index in (*tokens, start_id, end_id) if not 0 <= index < size]:
        raise InputError(
            f"The tokenizer or config of {folder} uses the id {beyond[0]:,}, and the model has {size:,} tokens. "
            "Give the tokenizer that belongs to this model, or call `resize_token_embeddings` before saving it."
        )
    listed = tuple(tokens.get(index, f"<unused_{index}>") for index in range(size))
    table = TokenTable(
        tokens=listed, start=listed[start_id], end=listed[end_id], unknown=unknown, tags=tuple(tags), **others
    )
    if problem := table.problem():
        raise InputError(f"The tokenizer of {folder} {problem}. Download its files again.")
    return table


@dataclass(frozen=True)
class TheirTokenizer:
    models: dict[str, bytes]  # what splits the text, by their names in a run directory
    source: TokenTable
    target: TokenTable


class Converter(ABC, Generic[Model]):
    model_type: str  # as in config.json
    title: str
    architecture: str
    fixed: ClassVar[dict[str, Any]]  # the keys of `model` that that model has no setting for
    is_trained_on_sentences = True  # and not on whole documents

    def full_name(self, name: str) -> str:
        """Of a stored weight, as `weights` spells it."""
        return name

    def module_of(self, weight: str) -> str:
        """In the model that was imported, for PEFT."""
        return weight.removesuffix(".weight")

    @abstractmethod
    def read_settings(self, folder: Path, weights: Stored) -> dict[str, Any]:
        """The keys of `model`, beside the fixed ones."""

    @abstractmethod
    def read_tokenizer(self, folder: Path) -> TheirTokenizer: ...

    @abstractmethod
    def weights(self, model: Model, vocabulary: Vocabulary) -> Iterator[Weight]:
        """The table of names."""

    @abstractmethod
    def unused(self, model: Model, weights: Stored) -> list[str]:
        """The stored weights that `transformers` ignores too, or that follow from the config."""

    @abstractmethod
    def obstacles(self, model: Model, tokenizers: Tokenizers) -> Iterator[str]:
        """What that model cannot express, beside the fixed keys."""

    @abstractmethod
    def hf_settings(self, model: Model, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        """That model's own keys of config.json, `tie_word_embeddings` among them."""

    @abstractmethod
    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        """Returns that model's own keys of tokenizer_config.json."""


def all_converters() -> dict[str, Converter[Any]]:
    """By the `model_type` of config.json."""
    return {each.model_type: each for name in BUILT_IN for each in find_family(name).converters()}
