"""What can be timed and looked into: anything that builds a step and its batches."""

from dataclasses import dataclass
from typing import Any, Protocol

from tfmp.data.stream import BatchShape
from tfmp.engines import Runtime
from tfmp.engines.base import Engine, Tensor
from tfmp.engines.facts import Inspection


@dataclass(frozen=True)
class Work:
    """What a step does."""

    policy: str
    kernels: str
    shape: BatchShape
    items: float  # real tokens, or a Keras model's examples
    flops: float


class Step(Protocol):
    def take(self, count: int) -> list[Any]:
        """The next batches, ready to run."""

    def queue(self, batch: Any) -> Tensor:
        """Starts one update, and returns a vector that begins with its loss."""

    def inspect(self, batch: Any) -> Inspection:
        """Call it before the first update. It may run one."""

    def optimized_hlo(self, batch: Any) -> str: ...

    def queue_for_trace(self, batch: Any) -> Tensor:
        """One update, whose kernels have the names that `optimized_hlo` gives them."""

    def time_all_reduce(self) -> float | None:
        """The seconds of a sum of gradient-sized tensors across replicas, and nothing else. None with one replica."""

    def work_in(self, batches: list[Any]) -> Work:
        """On average over these."""


class Subject(Protocol):
    """Loads no framework until `start`, and can be handed to another process."""

    @property
    def runtime(self) -> Runtime: ...

    @property
    def memory_remedy(self) -> str: ...

    def start(self, engine: Engine) -> Step: ...
