"""The contract that both engines keep."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tfmp.engines.facts import FrameworkFacts, Inspection, KernelRun
from tfmp.engines.runtime import Runtime
from tfmp.errors import OutOfMemoryError

Tensor = Any
Group = dict[str, Tensor]
State = dict[str, Group]
# No checkpoint holds these groups as they are. The first follows from the weights, and the second is stored once for
# the run. In the third, each of this machine's replicas gets its own row of each array, as [1, ...].
UNSTORED = WORKING_COPIES, FROZEN, SHARDED = "working_copies", "frozen", "sharded"
LOSS = ""  # its name among the sums, which no gradient has
Shape = tuple[int, ...]
Layout = dict[str, tuple[Shape, str]]  # each sum's shape, and the dtype in which the replicas add it up
# An update's micro-batches. Each is a tree of arrays, and those of one shape make a stack, whose arrays are
# [this machine's replicas, micro-batches, ...]. There is one stack, but for the short end of an epoch.
Stacks = list[Any]
CompilerOptions = dict[str, bool | int]  # XLA's, on a GPU
# Outside the training step and the search, trying out kernels for each matmul takes far longer than it saves.
QUICK_TO_COMPILE: CompilerOptions = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Program(Protocol):
    """A training step as two pure functions."""

    def compiler_options(self, shapes: Sequence[Shape]) -> CompilerOptions:
        """For a step whose stacks have arrays that end in those shapes."""

    def differentiated(self, state: State) -> Group:
        """The tensors that `loss` takes first."""

    def summed(self) -> Layout:
        """The loss, the tallies and then the gradients, in about the order in which `loss` first reads their tensors.

        They are summed across replicas in the reverse.
        """

    def loss(self, weights: Group, state: State, micro_batch: Any, scalars: Tensor) -> tuple[Tensor, Group]:
        """One micro-batch's part of the loss, and its tallies: any other float32 tensors that are to be summed."""

    def update(self, state: State, sums: Group, scalars: Tensor) -> tuple[State, Tensor]:
        """The next state and a vector of metrics, from the sums over all micro-batches and replicas."""


class Exchanging(Program, Protocol):
    """The program of a state that has `SHARDED`. The replicas sum a second time, and `update` gets both sums."""

    def exchanged(self) -> Layout: ...

    def share(self, state: State, sums: Group, scalars: Tensor) -> Group:
        """This replica's terms of the second sums."""


class Trainer(ABC):
    """A program and its state on the devices."""

    @abstractmethod
    def pack(self, steps: Sequence[tuple[Stacks, np.ndarray]]) -> Callable[[], list[Any]]:
        """Does the host's part of staging steps of one shape, each with its scalars. The function sends them.

        Any thread may call either. Sending may wait for the queued steps, so give it many steps at once.
        """

    def stage(self, stacks: Stacks, scalars: np.ndarray) -> Any:
        return self.pack([(stacks, scalars)])()[0]

    @abstractmethod
    def prepare(self, staged: Any) -> None:
        """Does as much of compiling as the framework can without running the step."""

    @abstractmethod
    def step(self, staged: Any) -> Tensor:
        """Queues one update and returns its metrics, without waiting for them.

        Where GPUs sum inside the step, one more number follows the program's: the seconds that it waited for that.
        """

    @abstractmethod
    def is_busy(self) -> bool:
        """Whether queued steps are known to be still running. Never waits."""

    @abstractmethod
    def group(self, name: str, replica: int = 0) -> Group:
        """Part of the state, on the device. Valid until the next step."""

    @abstractmethod
    def assign(self, state: State) -> None:
        """Replaces those entries on every replica. Every worker calls it alike."""

    @abstractmethod
    def read_state(self) -> dict[str, dict[str, np.ndarray]]:
        """What a checkpoint holds."""

    @abstractmethod
    def read_shards(self) -> dict[str, np.ndarray]:
        """`SHARDED`, in the shapes in which it was given."""

    @abstractmethod
    def compilations(self) -> int: ...

    @abstractmethod
    def inspect(self, staged: Any) -> Inspection:
        """Call it before the first step. It may run one."""

    @abstractmethod
    def optimized_hlo(self, staged: Any) -> str:
        """Of each program that the step runs, one after the other. Empty where XLA is off."""


class Engine(ABC):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @abstractmethod
    def describe(self) -> FrameworkFacts: ...

    @abstractmethod
    def set_tf32(self, enabled: bool) -> None:
        """Applies to what is compiled from now on."""

    @abstractmethod
    def tf32_is_on(self) -> bool:
        """As the framework itself reports it."""

    @abstractmethod
    def trainer(self, program: Program, state: State) -> Trainer: ...

    @abstractmethod
    def put(self, arrays: Any, replica: int = 0) -> Any:
        """Copies a nest of arrays to one device."""

    @abstractmethod
    def fetch(self, tensors: Any) -> Any:
        """Waits for a nest of tensors, and returns it as NumPy arrays."""

    @abstractmethod
    def wait_for(self, tensors: Any) -> None:
        """Waits until a nest of tensors has been computed, without copying it."""

    @abstractmethod
    def compile(
        self,
        function: Callable[..., Any],
        replica: int | None = 0,
        options: CompilerOptions = QUICK_TO_COMPILE,
        identity: Any = None,
    ) -> Callable[..., Any]:
        """Compiled once for each shape of its arguments. With no replica, it is placed as it would be.

        A function that returns a sequence of tensors may have an `identity`: all that it depends on, apart from tfmp's
        code, as JSON. Another process may then be spared tracing it.
        """

    @property
    def compiles_each_shape(self) -> bool:
        return True

    def compile_for_any_size(
        self, function: Callable[..., Any], options: CompilerOptions = QUICK_TO_COMPILE, identity: Any = None
    ) -> Callable[..., Any]:
        """As `compile`. Unless `compiles_each_shape`, one program serves all sizes of the arguments after the first."""
        return self.compile(function, 0, options, identity)

    @abstractmethod
    def prepare(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Does as much of compiling as the framework can without running it."""

    def load_side_by_side(self, compiled: Callable[..., Any], calls: Sequence[Any]) -> None:  # noqa: B027
        """May compile it for several calls' shapes at once, and run those. A fault is left for a later call."""

    @abstractmethod
    def with_gradients(self, function: Callable[..., Tensor]) -> Callable[..., Any]:
        """From f(*inputs) to g(upstream, *inputs), which gives f's output and the inputs' gradients."""

    @abstractmethod
    def trace(self, function: Callable[..., Any], *arrays: Any) -> list[str]:
        """Calls it on stand-ins for the nests of arrays. Returns the framework's own variables that it reached for."""

    @abstractmethod
    def on_host(self) -> AbstractContextManager[Any]:
        """Tensors that are made in the block take none of a GPU's memory."""

    @abstractmethod
    def name_scope(self, name: str) -> AbstractContextManager[Any]:
        """Marks the operations that are traced in the block, and those of their gradient."""

    @abstractmethod
    def keras_step(self, model: Any, batch: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
        """What a built model's `train_on_batch` runs, as a compiled function and its arguments, to be inspected."""

    @abstractmethod
    def inspect(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> Inspection:
        """`compiled` must not have been called yet. It may be run once."""

    @abstractmethod
    def optimized_hlo(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> str: ...

    @abstractmethod
    def peak_memory(self) -> int | None:
        """The most bytes that the allocator had in use on any GPU; None on a CPU."""

    @abstractmethod
    def memory_limit(self) -> int | None:
        """The bytes that the allocator may take on a GPU, where it says."""

    @abstractmethod
    def tracing(self, folder: Path) -> AbstractContextManager[Any]:
        """Profiles the block into `folder`, for TensorBoard or `read_trace`."""

    @abstractmethod
    def read_trace(self, file: Path) -> list[KernelRun]:
        """The GPU kernels in an .xplane.pb file."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def own_settings(self) -> AbstractContextManager[Any]:
        """Applies this runtime's TF32 setting for the block, inside a program that has its own."""

    @contextmanager
    def explaining_memory_errors(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or self.is_out_of_memory(error):
                raise OutOfMemoryError(f"The {self.runtime.device.upper()} ran out of memory. {remedy}") from error
            raise
