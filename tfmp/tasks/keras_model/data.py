"""A user's batches, epoch after epoch from a place that a checkpoint keeps, and their arrangement into updates."""

import copy
import functools
import inspect
import itertools
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import tree

from tfmp.config import Config
from tfmp.data.dataset import seeded
from tfmp.data.stream import Cursor
from tfmp.engines.base import Engine, Stacks
from tfmp.engines.keras_internals import py_dataset_adapter
from tfmp.engines.summing import shapes_of
from tfmp.errors import InputError
from tfmp.logs import log, waiting_for
from tfmp.tasks.keras_model.user_code import UserCode

DEFAULT_BATCH_SIZE = 32  # as in `fit`
_KINDS = "a tf.data.Dataset of batches, a keras.utils.PyDataset, or a tuple of NumPy arrays"
# To a dtype that every backend can send to a GPU. Keras, too, takes float64 as float32.
_SENT_AS = {"float64": "float32", "uint32": "int64", "uint64": "int64"} | dict.fromkeys(
    ("int8", "int16", "uint16"), "int32"
)
_DIGESTED_VALUES = 4096
_ORDER = 4  # among the streams of random numbers that a seed gives


class Split:
    """What the data function gives for "train" or "eval"."""

    def __init__(
        self, engine: Engine, code: UserCode, function: Callable[[str], Any], name: str, config: Config, model: Any
    ) -> None:
        self._engine, self._code, self._function, self._name, self._config = engine, code, function, name, config
        self._shuffles, self._model = name == "train" and config.train.shuffle is not False, model
        self.batch_size = config.train.batch_size or DEFAULT_BATCH_SIZE
        self.given = given = self._call(config.seed)
        self.is_endless, self.is_arrays, self._next_epoch = False, isinstance(given, tuple), 0
        self.length: int | None  # in batches
        if _is_tf_data(given):
            self._open, cardinality = self._tf_data_epoch, int(given.cardinality())
            self.kind, self.length = "a tf.data.Dataset", cardinality if cardinality >= 0 else None
            self.is_endless = cardinality == sys.modules["tensorflow"].data.INFINITE_CARDINALITY
        elif isinstance(given, keras.utils.PyDataset):
            self._open, self._adapter = self._py_dataset_epoch, py_dataset_adapter(given, self._shuffles)
            self.kind, self.length, self.is_endless = "a PyDataset", given.num_batches, given.num_batches is None
        elif self.is_arrays:
            self._open, self.given = self._arrays_epoch, self._checked(given, converts=False)
            self.kind = f"{examples_in(self.given):,} examples in arrays{', shuffled' * self._shuffles}"
            self.length = -(-examples_in(self.given) // self.batch_size)
        else:
            raise InputError(f"{self} returned a {type(given).__name__}. Return {_KINDS}.")
        if getattr(model, "preprocessor", None) is not None and not _is_tf_data(given):
            raise InputError(f"The model has a preprocessor, which needs a tf.data.Dataset. Return one from {self}.")

    def __str__(self) -> str:
        return f"{self._code} for {self._name!r}"

    def _call(self, seed: int) -> Any:
        keras.utils.set_random_seed(seed % 2**31)
        with self._code.quoting(f"failed for {self._name!r}"), self._engine.on_host(), _interleaving_in_turn():
            return self._function(self._name)

    def epoch(self, number: int) -> Generator[Any, None, None]:
        """Epochs must be asked for in rising order."""
        with self._code.quoting(f"gives {self._name!r} data that cannot be read"):
            yield from map(self._checked, self._open(number))

    def _arrays_epoch(self, number: int) -> Iterator[Any]:
        count = examples_in(self.given)
        order = seeded(self._config.seed, _ORDER, number).permutation(count) if self._shuffles else None
        for start in range(0, count, self.batch_size):
            span = slice(start, start + self.batch_size)
            yield tree.map_structure(functools.partial(_rows, span if order is None else order[span]), self.given)

    def _tf_data_epoch(self, number: int) -> Iterator[Any]:
        from tfmp.engines.tensorflow.internals import has_stage, repeats_its_random_numbers

        if number and repeats_its_random_numbers(self.given):
            self.given = self._call(int(seeded(self._config.seed, _ORDER, number).randint(2**31)))
        options = sys.modules["tensorflow"].data.Options()
        options.deterministic = True
        dataset = self.given.with_options(options)
        # A shuffle draws its next order when it is first read, and a cache keeps the order of the first epoch.
        for epoch in range(self._next_epoch, number) if has_stage(dataset, "Shuffle") else ():
            deque(itertools.islice(dataset, None if epoch == 0 and has_stage(dataset, "Cache") else 1), maxlen=0)
        self._next_epoch = number + 1
        if getattr(self._model, "preprocessor", None) is not None:  # as keras-hub's `fit` does
            dataset = dataset.map(self._model.preprocess_samples, num_parallel_calls=-1)
        return dataset.prefetch(-1).as_numpy_iterator()

    def _py_dataset_epoch(self, number: int) -> Iterator[Any]:
        for epoch in range(self._next_epoch, number + 1):
            self._seed_globally(epoch, 0)
            self._adapter.on_epoch_begin()
            try:
                for batch in self._adapter.get_numpy_iterator() if epoch == number else ():
                    yield tree.map_structure(copy.copy, batch)  # it may fill the same arrays again
            finally:
                self._seed_globally(epoch, 1)
                self._adapter.on_epoch_end()
                self._next_epoch = epoch + 1

    def _seed_globally(self, *keys: int) -> None:
        """So that an epoch's random numbers do not depend on whether the earlier ones were read."""
        seed = int(seeded(self._config.seed, _ORDER, *keys).randint(2**31))
        random.seed(seed)
        np.random.seed(seed)

    def _checked(self, batch: Any, converts: bool = True) -> tuple[Any, ...]:
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
        if not 1 <= len(parts) <= 3:
            raise InputError(f"{self} gives {len(parts)} parts. Give (x,), (x, y) or (x, y, sample_weight).")
        named = {name: part for name, part in zip(("x", "y", "sample_weight"), parts, strict=False) if part is not None}
        arrays = tree.map_structure(np.asarray, named)
        for path, array in tree.flatten_with_path(arrays):
            place = ".".join(map(str, path))
            if array.dtype.kind not in "biufV":
                raise InputError(
                    f"{self} gives {place} as text or objects, which a GPU cannot take. Map it to numbers."
                )
            if not array.ndim:
                raise InputError(f"{self} gives {place} as single values. Return {_KINDS}; a dataset needs `.batch`.")
        if len(sizes := {len(array) for array in tree.flatten(arrays)}) != 1 or 0 in sizes:
            raise InputError(f"{self} gives arrays of {sorted(sizes)} examples. Give all as many, and at least one.")
        arrays = tree.map_structure(self._sendable, arrays) if converts else arrays
        return tuple(arrays.get(name, ()) for name in ("x", "y", "sample_weight"))

    def _sendable(self, array: np.ndarray) -> np.ndarray:
        wide = array.astype(_SENT_AS.get(array.dtype.name, array.dtype), copy=False)
        if wide.dtype != np.int64 or self._engine.runtime.backend != "jax":
            return wide
        if not np.array_equal(narrow := wide.astype(np.int32), array):
            raise InputError(f"{self} gives integers past JAX's 32 bits. Make them smaller, or use TensorFlow.")
        return narrow


def unpacked(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """x, y and the sample weights. A part that is absent travels as an empty tuple, which has no leaf to send."""
    return tuple(None if isinstance(part, tuple) and not part else part for part in batch)


def examples_in(batch: Any) -> int:
    return int(tree.flatten(batch)[0].shape[0])


def digest_of_batch(batch: Any) -> int:
    samples = (array.flat[:: array.size // _DIGESTED_VALUES + 1] for array in tree.flatten(batch))
    return zlib.crc32(b"".join(sample.tobytes() for sample in samples))


def _rows(chosen: slice | np.ndarray, array: np.ndarray) -> np.ndarray:
    return array[chosen]


def _is_tf_data(data: Any) -> bool:
    return "tensorflow" in sys.modules and isinstance(data, sys.modules["tensorflow"].data.Dataset)


def _interleaving_in_turn() -> AbstractContextManager[Any]:
    """With `shuffle_files`, TFDS lets the fastest file go first, whatever the options say. No run could repeat that."""
    if "tensorflow" not in sys.modules:
        return nullcontext()
    dataset = sys.modules["tensorflow"].data.Dataset
    interleave = dataset.interleave

    def in_turn(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(interleave).bind(*arguments, **options).arguments
        return interleave(**given | {"deterministic": True})

    return mock.patch.object(dataset, "interleave", in_turn)


class Loader:
    """It finds its place by reading the current epoch up to there, so it works with any dataset."""

    def __init__(self, split: Split, cursor: Cursor, max_epochs: int | None) -> None:
        self._split, self._max_epochs, self._examples = split, max_epochs, cursor.rows_taken
        self._stream = self._numbered(cursor.epoch)
        with waiting_for(f"the data to be read up to batch {cursor.row + 1:,} of epoch {cursor.epoch + 1:,}"):
            self._next: tuple[int, int, Any] | None = next(self._stream)
            self.example = self._next[2]
            while self._next and self._next[:2] < (cursor.epoch, cursor.row):
                self._next = next(self._stream, None)
        if self._next is None or self._next[:2] != (cursor.epoch, cursor.row):
            raise InputError(
                f"This run has had {cursor.row:,} batches of its epoch, and {split} now gives no more than that. "
                "Undo the change to the data or its batch size, or use a new --model_dir with `train.init_from`."
            )
        if cursor.digest not in (None, digest_of_batch(self._next[2])):
            log.warning(
                f"{split} gives another batch at this place than before, so the run goes on from there, but not "
                "exactly as it would have. The data has changed, or threads race for its random numbers."
            )

    def _numbered(self, first: int) -> Iterator[tuple[int, int, Any]]:
        for epoch in itertools.count(first):
            row = -1
            for row, batch in enumerate(self._split.epoch(epoch)):
                yield epoch, row, batch
            if row < 0:
                raise InputError(f"{self._split} gives no batch in epoch {epoch + 1}. It must be readable in each one.")
            if self._max_epochs and epoch + 1 >= self._max_epochs:
                return

    def updates(self, count: int) -> Iterator[tuple[list[Any], Cursor]]:
        """That many batches at a time, or the rest of an epoch, and the cursor after them."""
        while self._next:
            epoch, batches = self._next[0], list[Any]()
            while self._next and self._next[0] == epoch and len(batches) < count:
                batches.append(self._next[2])
                self._next = next(self._stream, None)
            self._examples += sum(map(examples_in, batches))
            if self._next is None:
                yield batches, Cursor(epoch + 1, rows_taken=self._examples)
            else:
                epoch, row, upcoming = self._next
                yield batches, Cursor(epoch, 0, row, self._examples, digest_of_batch(upcoming))


def stacked(batches: Sequence[Any], replicas: int, own: range) -> Stacks:
    """Each micro-batch is a batch, with its share of the update's examples and its number in the update.

    Every replica must run the same program, so a place that no batch is left for repeats one, with a share of 0.
    """
    shapes, total = list(map(shapes_of, batches)), sum(map(examples_in, batches))
    if len(set(shapes)) > 2 or len({tuple(shape[1:] for shape in each) for each in shapes}) > 1:
        first, other, *_ = dict.fromkeys(shapes)
        raise InputError(
            f"One update has batches of the shapes {list(first)} and {list(other)}. Pad all to one shape; or train "
            "on one GPU, without `train.effective_batch_size`."
        )
    stacks = []
    for shape in dict.fromkeys(shapes):
        parts = [
            {"data": batch, "share": np.array([examples_in(batch) / total, number], np.float32)}
            for number, batch in enumerate(batches)
            if shapes[number] == shape
        ]
        parts += [parts[0] | {"share": np.array([0, len(batches)], np.float32)}] * (-len(parts) % replicas)
        each = len(parts) // replicas
        stacks.append(
            tree.map_structure(functools.partial(_stack, len(own)), *parts[own.start * each : own.stop * each])
        )
    return stacks


def _stack(replicas: int, *arrays: np.ndarray) -> np.ndarray:
    joined = np.stack(arrays) if len(arrays) > 1 else arrays[0]  # one batch is not copied
    return joined.reshape(replicas, len(arrays) // replicas, *arrays[0].shape)
