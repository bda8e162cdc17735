"""Text to ids and back, for each side of a language pair."""

import copy
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

import sentencepiece

from tfmp.config import DataConfig
from tfmp.data.language_codes import Languages, language_token
from tfmp.data.pipeline import PIPELINE_FILE, Pipeline, load_pipeline, with_ids
from tfmp.data.prompt import Prompt, default_prompt, lead_of, named_sides
from tfmp.data.readers.opening import unreadable
from tfmp.data.token_table import TABLE_FILE, TokenTable, is_unused, load_tables
from tfmp.data.word_list import load_words, without_counts
from tfmp.errors import InputError
from tfmp.files import digest_of, write_atomically
from tfmp.frameworks import import_framework

SHARED_MODEL = "sentencepiece.model"
# Config key to the file's name in a run directory or an export.
FILE_NAMES = {
    "sentencepiece_model": SHARED_MODEL,
    "source_sentencepiece_model": "source.sentencepiece.model",
    "target_sentencepiece_model": "target.sentencepiece.model",
    "source_vocabulary": "source.vocab",
    "target_vocabulary": "target.vocab",
    "token_table": TABLE_FILE,
    "tokenizer_json": PIPELINE_FILE,
}
SPACE_MARK = "\u2581"  # SentencePiece's sign for a space
_WORTH_THREADS = 256
_VOCABULARY_MULTIPLE = 64
_BYTES = [f"<0x{value:02X}>" for value in range(256)]
_CHANGED_BY_NFKC = "10\u2076 \ufb01\uff0c\u00a0"


@dataclass(frozen=True)
class Vocabulary:
    """All that a model needs to know of its tokenizers."""

    source_size: int
    target_size: int
    start_id: int


def padded_vocabulary(size: int) -> int:
    """The rows of an embedding table, which suit tensor cores."""
    return -(-size // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE


class Tokenizer:
    """One side. Ids come from the word list or the table if there is one, and else from the SentencePiece model.

    Text that looks like one of the tokenizer's own signs is never taken for it.
    """

    def __init__(
        self, model: bytes | None, vocabulary: bytes | TokenTable | None, pipeline: bytes | None = None
    ) -> None:
        """A `pipeline` takes the place of the SentencePiece `model`, and needs a table."""
        self.model, self.pipeline = model, None
        self.table = vocabulary if isinstance(vocabulary, TokenTable) else None
        self.silent_ids: set[int] = set()
        self.ids: dict[str, int] | None = None  # of the tokens that text can give, unless they are SentencePiece's own
        self.byte_ids: list[int] = []  # by the byte's value; none without byte fallback
        self.banned_ids: list[int] = []
        self.chat = self.table.chat if self.table else None
        self.lead = ""  # put before each text, and taken off again
        self._splitter = splitter = load_piece_model(model, SHARED_MODEL) if model else None
        self._tags = None
        has_bytes = splitter is not None and splitter.is_byte(splitter.piece_to_id(_BYTES[0]))
        if vocabulary is None:
            assert splitter is not None
            self.tokens: list[str] = splitter.id_to_piece(list(range(splitter.vocab_size())))
            self.unknown_id, self.end_id = splitter.unk_id(), splitter.eos_id()
            self.start_id = splitter.bos_id() if splitter.bos_id() >= 0 else self.end_id
            self.byte_ids = splitter.piece_to_id(_BYTES) if has_bytes else []
        else:
            table = vocabulary if isinstance(vocabulary, TokenTable) else _table_of_words(vocabulary)
            self.tokens = list(table.tokens)
            self.ids = {token: index for index, token in enumerate(self.tokens)}
            self.start_id, self.end_id, self.unknown_id = (self.ids[t] for t in (table.start, table.end, table.unknown))
            self.banned_ids = [self.ids[token] for token in table.banned]
            if self.table and has_bytes and self.ids.keys() >= set(_BYTES):
                self.byte_ids = [self.ids[piece] for piece in _BYTES]
            if table.tags:
                self._tags = re.compile(f"({'|'.join(map(re.escape, sorted(table.tags, key=len, reverse=True)))})")
            self.silent_ids = {self.ids[token] for token in table.silent}
            signs = {table.start, table.end, *table.silent} - set(table.tags)
            self.ids = {token: index for token, index in self.ids.items() if token not in signs}
            if pipeline:
                self.pipeline = Pipeline(pipeline, {table.unknown, *signs}, table.unknown, continues=bool(self.chat))
        self.escapes_space_marks = bool(self.byte_ids) and self.byte_ids[0] in self.split(["a\0b"])[0]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def has_pieces(self) -> bool:
        """Or else it is a list of whole words."""
        return bool(self.model or self.pipeline)

    @property
    def normalizes(self) -> bool:
        return _CHANGED_BY_NFKC not in self.normalize([_CHANGED_BY_NFKC])[0].replace(SPACE_MARK, " ")

    def pipeline_with_ids(self) -> bytes:
        """For other programs, which take the ids from that file, and so need any tokens that were added there."""
        assert self.pipeline and self.table
        last = max(index for index, token in enumerate(self.tokens) if not is_unused(token))
        return with_ids(self.pipeline.content, self.tokens[: last + 1], self.table.silent, self.table.tags)

    def keeps_whole(self, token: str) -> bool:
        pieces = (self.tokens[index].lstrip(SPACE_MARK) for index in self.encode([token])[0])
        return token in (*pieces, *(self.table.languages or () if self.table else ()))

    def describe(self) -> str:
        if not self.has_pieces:
            return f"a list of {len(self):,} words"
        kind = f"from {PIPELINE_FILE}" if self.pipeline else f"{'with' if self.byte_ids else 'without'} byte fallback"
        return f"{len(self):,} pieces, {kind}; text is {'normalised' if self.normalizes else 'not normalised'}"

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Ids without start or end tokens; none for a blank line."""
        texts = [self.lead + line if line.strip() else "" for line in lines]
        encoded = self.split(texts)
        if self.escapes_space_marks:
            return [
                self._with_space_marks(text) if SPACE_MARK in text else ids
                for text, ids in zip(texts, encoded, strict=True)
            ]
        return encoded

    def cut(self, ids: list[int], most: int) -> list[int]:
        """Never between the bytes of one character."""
        while 1 < most < len(ids) and (
            self.decode(ids[most : most + 4]).startswith("\ufffd")
            if self.pipeline
            else ids[most] in self.byte_ids[0x80:0xC0]
        ):
            most -= 1
        return ids[:most]

    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that make no character become U+FFFD."""
        return self.decode_all([list(ids)])[0]

    def decode_all(self, sentences: list[list[int]]) -> list[str]:
        if self.silent_ids:
            sentences = [[index for index in ids if index not in self.silent_ids] for ids in sentences]
        if self.pipeline:
            return [self.join(ids).removeprefix(self.lead) for ids in sentences]
        if self._splitter is None:
            return [" ".join(self.tokens[index] for index in ids) for ids in sentences]
        if self.ids is None:
            written = [ids for ids in sentences if ids]
            # Given a list of sentences, SentencePiece starts at least one thread, which costs twenty sentences' time.
            is_many = len(written) >= _WORTH_THREADS
            texts = iter(self._splitter.decode(written) if is_many else map(self._splitter.decode, written))
            return [next(texts) if ids else "" for ids in sentences]
        joined = [
            self._splitter.decode_pieces([self.tokens[index] for index in ids]) if ids else "" for ids in sentences
        ]
        if self.table is None or self.byte_ids:
            return joined
        # A table may hold the other side's pieces, which this side's SentencePiece model leaves as they are.
        return [text.replace(SPACE_MARK, " ").strip(" ") for text in joined]

    def join(self, ids: list[int]) -> str:
        assert self.pipeline
        return self.pipeline.join([self.tokens[index] for index in ids])

    def ids_of(self, tokens: Collection[str]) -> tuple[int, ...]:
        wanted = set(tokens)
        return tuple(index for index, token in enumerate(self.tokens) if token in wanted)

    def normalize(self, texts: list[str]) -> list[str]:
        """As they are when they are split."""
        splitter = self.pipeline or self._splitter
        return texts if splitter is None else splitter.normalize(texts)

    def pieces(self, texts: list[str]) -> list[list[str]]:
        """Whether or not they have ids."""
        split = self._untagged_pieces(texts)
        for row, text in enumerate(texts):
            if self._tags and len(parts := self._tags.split(text)) > 1:
                between = self._untagged_pieces(parts[::2])
                split[row] = [
                    piece for pieces, tag in zip(between, [*parts[1::2], ""], strict=True) for piece in (*pieces, tag)
                ][:-1]
        return split

    def _untagged_pieces(self, texts: list[str]) -> list[list[str]]:
        if self.pipeline:
            return self.pipeline.split(texts)
        if self._splitter is None:
            return [[word for word in text.replace("\t", " ").split(" ") if word] for text in texts]
        return self._splitter.encode(texts, out_type=str, num_threads=_threads_for(texts))

    def split(self, texts: list[str]) -> list[list[int]]:
        """Even a blank text, and with no lead."""
        if self.ids is None:
            assert self._splitter is not None
            return self._splitter.encode(texts, num_threads=_threads_for(texts))
        return [[self.ids.get(piece, self.unknown_id) for piece in pieces] for pieces in self.pieces(texts)]

    def _with_space_marks(self, text: str) -> list[int]:
        """SentencePiece would read the mark as a space. NUL, which no piece has in it, holds its place."""
        originals = iter(re.findall(f"[\0{SPACE_MARK}]", text))
        ids = []
        for index in self.split([text.replace(SPACE_MARK, "\0")])[0]:
            is_nul = index == self.byte_ids[0]
            ids += [self.byte_ids[value] for value in next(originals).encode()] if is_nul else [index]
        return ids


def _threads_for(sentences: Sized) -> int:
    """SentencePiece starts its threads anew for each call, which can take as long as hundreds of sentences do."""
    return -1 if len(sentences) >= _WORTH_THREADS else 1


def _table_of_words(content: bytes) -> TokenTable:
    words = load_words(content, "the vocabulary")
    signs = [token for token in ("<s>", "</s>", "<unk>") if token not in words]
    return TokenTable(tokens=(*words, *signs), start="<s>", end="</s>", unknown="<unk>")


class Tokenizers:
    """Both sides, made from files that can be copied into a run directory."""

    def __init__(self, files: Mapping[str, bytes], source_end_token: bool) -> None:
        self.files = dict(files)
        self.source_end_token = source_end_token
        tables = load_tables(files[TABLE_FILE]) if TABLE_FILE in files else (None, None)
        sides = [
            (files.get(f"{side}.{SHARED_MODEL}") or files.get(SHARED_MODEL), table or files.get(f"{side}.vocab"))
            for side, table in zip(("source", "target"), tables, strict=True)
        ]
        self.source = Tokenizer(*sides[0], files.get(PIPELINE_FILE))
        self.target = self.source if sides[0] == sides[1] else Tokenizer(*sides[1], files.get(PIPELINE_FILE))
        self.languages = (tables[1] and tables[1].languages) or ()  # the tokens of a multilingual model's
        self.prompt: str | None = None  # a language model's, once it is `prompted`
        self.told: Prompt | None = None  # and that with its languages, after `between`
        self._opening_tokens = [table.opening if table else None for table in tables]
        self.opening_length = int(bool(self.languages or self._opening_tokens[1]))
        self.vocabulary = Vocabulary(len(self.source), len(self.target), self.target.start_id)
        contents = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        self.digest = digest_of([contents, source_end_token])

    @classmethod
    def from_directory(cls, folder: Path, source_end_token: bool) -> "Tokenizers":
        paths = {name: folder / name for name in FILE_NAMES.values() if (folder / name).exists()}
        for side in ("source", "target"):
            if not {SHARED_MODEL, f"{side}.{SHARED_MODEL}", f"{side}.vocab", PIPELINE_FILE} & set(paths):
                names = f"{SHARED_MODEL}{f' or {PIPELINE_FILE}' * (TABLE_FILE in paths)}"
                raise InputError(f"{folder} has no {names}. Restore the file that it was trained with.")
        if PIPELINE_FILE in paths and TABLE_FILE not in paths:
            raise InputError(f"{folder} has no {TABLE_FILE}. Restore the file that it was trained with.")
        return cls(read_tokenizer_files(paths, as_stored=True), source_end_token)

    def describe(self) -> str:
        if self.target is self.source:
            return self.source.describe()
        return f"source: {self.source.describe()}. Target: {self.target.describe()}"

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            write_atomically(folder / name, content)
        for name in set(FILE_NAMES.values()) - set(self.files):
            (folder / name).unlink(missing_ok=True)

    def prompted(self, prompt: str | None) -> "Tokenizers":
        """These, with `data.prompt`."""
        if (chat := self.target.chat) is None:
            if prompt:
                raise InputError("A prompt is for a language model from `tfmp import_hf`. Use a source prefix instead.")
            return self
        chosen = copy.copy(self)
        chosen.prompt, chosen.target = prompt or default_prompt(chat), copy.copy(self.target)
        chosen.source, chosen.target.lead = chosen.target, lead_of(chat, chosen.prompt)
        return chosen

    @property
    def told_sides(self) -> Sequence[str]:
        """Those whose language the model is told."""
        return ("source", "target") if self.languages else named_sides(self.prompt or "")

    def between(self, languages: Languages, remedy: str = "Pass --{side}_language") -> "Tokenizers":
        """These, for a model that is told those languages: by their tokens, or in its prompt."""
        for side, name in zip(("source", "target"), languages, strict=True):
            if side in self.told_sides and not name:
                raise InputError(f"This model must be told the {side}'s language. {remedy.replace('{side}', side)}.")
        chosen = copy.copy(self)
        if self.prompt and self.target.chat:
            specials = {self.target.tokens[index]: index for index in self.target.silent_ids}
            chosen.told = Prompt.of(self.target.chat, self.prompt, languages, specials, self.source.split)
        if self.languages:
            chosen._opening_tokens = [language_token(str(name), self.languages) for name in languages]
            vars(chosen).pop("openings", None)
        return chosen

    @cached_property
    def openings(self) -> list[list[int]]:
        """The ids that every source and every target begin with."""
        assert all(self._opening_tokens) or not self.languages, "call `between` first"
        sides = zip((self.source, self.target), self._opening_tokens, strict=True)
        return [[side.tokens.index(token)] if token else [] for side, token in sides]

    def finish_source(self, ids: list[int]) -> list[int]:
        return self.finish_sources([ids])[0]

    def finish_sources(self, sources: list[list[int]]) -> list[list[int]]:
        """What the model reads. It is never empty, since attention needs something to look at."""
        if self.source.chat:
            assert self.told, "call `prompted` and `between` first"
            return self.told.ids(self.source.decode_all(sources), self.source.split)
        opening, end = self.openings[0], [self.source.end_id]
        return [[*opening, *ids, *end * (self.source_end_token or not ids)] for ids in sources]

    def source_text(self, ids: list[int]) -> str:
        """The reverse of encoding and finishing it."""
        if self.told:
            return self.told.source_in(ids, self.source.join)
        return self.source.decode(ids[self.opening_length : -1 if self.source_end_token else None])

    def finish_targets(self, targets: list[list[int]]) -> list[list[int]]:
        return list(map(self.finish_target, targets))

    def finish_target(self, ids: list[int]) -> list[int]:
        return [*self.openings[1], *ids, self.target.end_id]


def given_tokenizer_paths(data: DataConfig) -> dict[str, Path]:
    return {name: path for key, name in FILE_NAMES.items() if (path := getattr(data, key))}


def read_tokenizer_files(paths: Mapping[str, Path], as_stored: bool = False) -> dict[str, bytes]:
    """Reads and checks each file, so that an error can name it."""
    files = {}
    for name, path in paths.items():
        try:
            files[name] = path.read_bytes()
        except OSError as error:
            raise unreadable(path, error) from error
        if name.endswith(".vocab"):
            files[name] = files[name] if as_stored else without_counts(files[name], str(path))
            load_words(files[name], str(path))
        elif name == TABLE_FILE:
            load_tables(files[name], str(path))
        elif name == PIPELINE_FILE:
            load_pipeline(files[name], str(path))
        elif load_piece_model(files[name], str(path)).eos_id() < 0 and not {"target.vocab", TABLE_FILE} & set(paths):
            raise InputError(f"{path} has no end-of-sentence piece. Train it again with eos_id set.")
    return files


def piece_messages() -> ModuleType:
    """For changing a SentencePiece model. Not at the top, as the protobuf of an old TensorFlow cannot load it."""
    return import_framework("sentencepiece.sentencepiece_model_pb2", "tensorflow")


def load_piece_model(content: bytes, name: str) -> sentencepiece.SentencePieceProcessor:
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(content)
    except (RuntimeError, OSError, ValueError) as error:
        raise InputError(f"{name} is not a SentencePiece model. Give the trainer's .model file.") from error
    return processor
