"""The seam: a task owns its weights, its batches and its loss, and the trainer owns all the rest."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

import numpy as np

from tfmp.checkpoints.manifest import Progress
from tfmp.checkpoints.store import Arrays
from tfmp.config import Config, TrainConfig
from tfmp.config.schema import begins_with
from tfmp.data.stream import BatchShape, Cursor
from tfmp.engines.base import CompilerOptions, Engine, Group, Shape, Stacks, State, Tensor, Trainer
from tfmp.engines.facts import ValueRanges
from tfmp.errors import InputError
from tfmp.kernels.fp8 import Neighbours
from tfmp.kernels.interface import Kernels
from tfmp.training.kernel_choice import KernelChoice

# A tally by which the summed loss and gradients are divided, where only the device can count what they average over.
NORMALIZER = "tally normalizer"


@dataclass(frozen=True)
class Batch:
    """One update. The arrays are this worker's, and the counts are over all workers."""

    stacks: Stacks
    scalars: np.ndarray  # float32, for the task's `loss` and `update`
    cursor: Cursor  # just after it
    counts: dict[str, int]  # the log gives each a second; the last is the headline
    loss_weight: int  # how many things its loss is the mean of
    flops: float = 0.0  # of the model's own matmuls
    padding: float | None = None
    size: float = 1.0  # as a share of a whole update


class Evaluation(TypedDict):
    score: float  # higher is better
    fields: dict[str, Any]  # of the `eval` event
    lines: list[str]  # for the log
    by_set: dict[str, dict[str, float]]  # kept at step 0, and given back to later evaluations


class Evaluator(Protocol):
    def precompiling(self, may_use_gpu: threading.Event) -> AbstractContextManager[Any]:
        """Entered just before the first step, and left when training ends. It may compile in the background."""

    def evaluate(self, before: Mapping[str, Mapping[str, float]], abandoned: threading.Event) -> Evaluation:
        """On the chief's first replica, in a thread of its own. Ends before its next batch once it is abandoned."""


class EpochHooks(Protocol):
    """A user's code that runs between epochs, with the device idle. It may change the trainer's state."""

    def before_step(self, trainer: Trainer, progress: Progress) -> None: ...

    def after_step(self, trainer: Trainer, progress: Progress, evaluation: Evaluation | None) -> None:
        """Does nothing unless an epoch has ended that it has not yet seen. It may set `progress.stopped_by`."""

    def state(self) -> dict[str, Arrays]:
        """Groups to add to a checkpoint."""


@dataclass(eq=False)
class Task(ABC):
    config: Config
    shape: BatchShape
    kernel_choice: KernelChoice
    policy: Any  # Keras's
    gradient_shapes: dict[str, Shape]  # of the weights that are trained, in about the order that the loss reads them
    tally_shapes: dict[str, Shape] = field(default_factory=dict)
    copied: Sequence[str] = ()  # the weights that only matmuls read, so that a 16-bit copy will do
    fp8_layers: list[str] = field(default_factory=list)
    fp8_neighbours: Mapping[str, Neighbours] = field(default_factory=dict)
    batch_bytes: int = 0  # of an update on one device, where that is large
    evaluates_each_epoch: bool = False
    hooks: EpochHooks | None = None
    base: Arrays = field(default_factory=dict)  # the group `FROZEN` in float32, until the run has stored it

    @abstractmethod
    def initial_state(self, stored: dict[str, Arrays] | None) -> State:
        """The group `weights`, any that are `FROZEN`, and the optimizer's groups."""

    @abstractmethod
    def batches(self, cursor: Cursor, steps: range) -> Iterator[Batch]: ...

    @abstractmethod
    def example_batch(self) -> Batch:
        """In the shapes of a whole update."""

    @abstractmethod
    def loss(
        self, state: State, micro_batch: Any, scalars: Tensor, scale: Tensor, kernels: Kernels
    ) -> tuple[Tensor, Group]:
        """Its part of the update's loss, times `scale`, and its tallies."""

    @abstractmethod
    def update(self, state: State, gradients: Group, norm: Tensor, tallies: Group, scalars: Tensor) -> State:
        """The entries that change, from the whole update's unscaled gradients."""

    @abstractmethod
    def logged(self, trainer: Trainer, step: int) -> dict[str, Any]:
        """`learning_rate`, and any other fields of a `train` event."""

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """The log's lines on the model and the batch."""

    @abstractmethod
    def start_fields(self) -> dict[str, Any]:
        """`batch`, and any other fields of the `start` event."""

    @abstractmethod
    def steps_to_last_epoch(self, cursor: Cursor) -> float | None:
        """Until `train.max_epochs`, where that is known."""

    @abstractmethod
    def value_ranges(
        self, engine: Engine, weights: Group, micro_batch: Any, scalars: np.ndarray, loss_scale: float
    ) -> ValueRanges:
        """To explain a divergence."""

    @abstractmethod
    def remedies(self) -> "Remedies": ...

    def moments_and_steps(self, state: State, gradients: Group, norm: Tensor, scalars: Tensor) -> tuple[State, Group]:
        """With `take_steps`, `update` in two halves, for `train.shard_optimizer`. This one works a value at a time."""
        raise NotImplementedError

    def take_steps(self, state: State, steps: Group, scalars: Tensor) -> State:
        raise NotImplementedError

    def compiler_options(self, shapes: Sequence[Shape], kernels: Kernels) -> CompilerOptions:
        return {}

    def drift_tolerance(self, name: str) -> float:
        """As a share of that weight's norm. Each replica may be compiled to other kernels, whose rounding differs."""
        return 1e-3


@dataclass(frozen=True)
class Remedies:
    """What to change, in the task's own settings."""

    out_of_memory: str
    diverged: str
    slow_input: str
    batch_key: str  # for one GPU's batch
    update_key: str  # for the whole update
    learning_rate: str
    check_command: str


def frozen_weights(train: TrainConfig, names: Collection[str]) -> frozenset[str]:
    for prefix in train.freeze:
        if not any(begins_with(name, prefix) for name in names):
            parts = sorted({re.split("[./]", name)[0] for name in names})
            example = min(names)
            raise InputError(
                f"`train.freeze` has {prefix!r}, and no weight's name begins with that. Use one of {', '.join(parts)}, "
                f"or more of a name such as {example}."
            )
    frozen = frozenset(filter(train.freezes, names))
    if len(frozen) == len(names):
        raise InputError("`train.freeze` leaves no weight to train. Remove one of its prefixes.")
    return frozen
