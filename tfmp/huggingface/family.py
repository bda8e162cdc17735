"""What describes a family of models: its settings, its tokenizer's files and its weights' names."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tfmp.config import ModelConfig
from tfmp.data.token_table import TokenTable
from tfmp.data.tokenizer import Tokenizers, Vocabulary, padded_vocabulary
from tfmp.errors import InputError

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weight:
    """One of tfmp's weights, and those of `transformers` that lie side by side in it, each of that shape."""

    ours: str
    hf: tuple[str, ...]
    shape: tuple[int, ...]
    copies: tuple[str, ...] = ()  # other names under which a checkpoint may hold a tied table

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if not self._has_a_row_a_token:
            return np.concatenate([part.T if self.ours.endswith(".kernel") else part for part in parts], axis=-1)
        rows = parts[0].reshape(-1) if self.ours == "output.bias" else parts[0]
        padded = np.zeros((padded_vocabulary(len(rows)), *rows.shape[1:]), np.float32)
        padded[: len(rows)] = rows
        return padded

    def split(self, whole: np.ndarray) -> list[np.ndarray]:
        if self._has_a_row_a_token:
            return [whole[: self.shape[-1 if self.ours == "output.bias" else 0]].reshape(self.shape)]
        return [part.T if self.ours.endswith(".kernel") else part for part in np.split(whole, len(self.hf), axis=-1)]

    @property
    def _has_a_row_a_token(self) -> bool:
        return not self.ours.startswith(("encoder.", "decoder."))


def dense(ours: str, hf: Sequence[str], inputs: int, outputs: int, model: ModelConfig) -> Iterator[Weight]:
    yield Weight(f"{ours}.kernel", tuple(f"{name}.weight" for name in hf), (outputs, inputs))
    if model.bias:
        yield Weight(f"{ours}.bias", tuple(f"{name}.bias" for name in hf), (outputs,))


def norm(ours: str, hf: str, model: ModelConfig) -> Iterator[Weight]:
    yield Weight(f"{ours}.norm.gamma", (f"{hf}.weight",), (model.hidden_size,))
    if model.norm_type == "layer":
        yield Weight(f"{ours}.norm.beta", (f"{hf}.bias",), (model.hidden_size,))


def attention(ours: str, hf: Sequence[str], model: ModelConfig) -> Iterator[Weight]:
    """`theirs` are the layers of the query, the key, the value and the output."""
    parts = {"qkv": hf[:3]} if ours.endswith("self_attention") else {"query": hf[:1], "key_value": hf[1:3]}
    for role, names in parts.items():
        yield from dense(f"{ours}.{role}", names, model.hidden_size, model.attention_size, model)
    yield from dense(f"{ours}.output", hf[3:], model.attention_size, model.hidden_size, model)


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
            yield Weight(f"{ours}.table", (hf[0],), (rows, model.hidden_size), tuple(hf[1:]))


def token_table(
    tokens: Mapping[int, str], size: int, start_id: int, end_id: int, unknown: str, tags: Sequence[str], folder: Path
) -> TokenTable:
    """With a token for each of the model's `size` ids, since even those that no text gives take some probability."""
    if beyond := [index for index in (*tokens, start_id, end_id) if not 0 <= index < size]:
        raise InputError(
            f"The tokenizer or config of {folder} uses the id {beyond[0]:,}, and the model has {size:,} tokens. "
            "Give the tokenizer that belongs to this model, or call `resize_token_embeddings` before saving it."
        )
    listed = tuple(tokens.get(index, f"<unused_{index}>") for index in range(size))
    table = TokenTable(tokens=listed, start=listed[start_id], end=listed[end_id], unknown=unknown, tags=tuple(tags))
    if problem := table.problem():
        raise InputError(f"The tokenizer of {folder} {problem}. Download its files again.")
    return table


@dataclass(frozen=True)
class TheirTokenizer:
    models: dict[str, bytes]  # SentencePiece's, by their names in a run directory
    source: TokenTable
    target: TokenTable


class Family(ABC):
    model_type: str  # as in config.json
    title: str
    architecture: str
    fixed: ClassVar[dict[str, Any]]  # the keys of `model` that this family has no setting for

    @abstractmethod
    def read_settings(self, folder: Path, weights: Arrays) -> dict[str, Any]:
        """The keys of `model`, beside the fixed ones."""

    @abstractmethod
    def read_tokenizer(self, folder: Path) -> TheirTokenizer: ...

    @abstractmethod
    def weights(self, model: ModelConfig, vocabulary: Vocabulary) -> Iterator[Weight]:
        """The table of names."""

    @abstractmethod
    def unused(self, model: ModelConfig, weights: Arrays) -> list[str]:
        """The stored weights that `transformers` ignores too, or that follow from the config."""

    @abstractmethod
    def obstacles(self, model: ModelConfig, tokenizers: Tokenizers) -> Iterator[str]:
        """What this family cannot express, beside the fixed keys."""

    @abstractmethod
    def hf_settings(self, model: ModelConfig, tokenizers: Tokenizers, max_length: int) -> dict[str, Any]:
        """The family's own keys of config.json, `tie_word_embeddings` among them."""

    @abstractmethod
    def write_tokenizer(self, tokenizers: Tokenizers, folder: Path) -> dict[str, Any]:
        """Returns the family's own keys of tokenizer_config.json."""
