"""Runs measuring processes at the same time, as far as the GPU's memory and the host's cores allow."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, Self, TypeVar

from tfmp.engines import Runtime
from tfmp.errors import CrashError, OutOfMemoryError
from tfmp.hardware.nvml import GpuQuery
from tfmp.logs import waiting_for
from tfmp.processes.child import run_in_child
from tfmp.processes.gpu_lock import MemoryShare

Result = TypeVar("Result")

WHOLE_GPU = 2**60  # the need of work whose memory cannot be predicted
_CONTEXT = 3 * 2**28  # what CUDA and its libraries take in each process, outside the framework's allocator
_LEFT_BY_FRAMEWORKS = 2 * 2**30  # of the free memory, by an allocator that takes all it can
_ALLOWANCE = 1.1  # for a prediction's error
_CORES_A_PROCESS = 2
# With these, a framework takes its whole limit at once.
_TAKES_ALL = {"TF_FORCE_GPU_ALLOW_GROWTH": ("false",), "XLA_PYTHON_CLIENT_PREALLOCATE": ("true", "1")}
_JAX_CAPS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class SideBySide:
    """On a CPU, or where NVML does not say how much memory is free, processes run one after another."""

    def __init__(self, runtime: Runtime, gpu_query: GpuQuery) -> None:
        self.gpu_query = gpu_query
        gpus = gpu_query.gpus[: runtime.replicas] if runtime.device == "gpu" else []
        self.free_memory = min((gpu.memory - (gpu.memory_used or 0) for gpu in gpus if gpu.memory), default=None)
        self.found_free = runtime.device == "cpu" or [gpu.processes for gpu in gpus] == [0] * runtime.replicas
        self._capacity = self.free_memory or 0
        self._most_processes = max(1, len(os.sched_getaffinity(0)) // _CORES_A_PROCESS)
        self._folder = tempfile.TemporaryDirectory(prefix="tfmp-turns-", ignore_cleanup_errors=True)
        self._changed = threading.Condition()
        self._budgets: list[int | None] = []  # of the running processes; None for the whole GPU
        self._waiting: list[int | None] = []  # and of those that have yet to start
        self._processes: list[subprocess.Popen[str]] = []
        self._is_closed = False
        self._environment = dict(os.environ)  # before an engine in this process adds its own settings
        self._is_capped = runtime.backend == "jax" and any(map(os.environ.get, _JAX_CAPS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the processes that still run."""
        with self._changed:
            self._is_closed = True
            for process in self._processes:
                process.kill()
                process.wait()
            self._changed.notify_all()
        self._folder.cleanup()

    @property
    def largest_pool(self) -> int | None:
        """About what a framework's allocator gets when it has the GPU to itself."""
        return self.free_memory and max(2**28, self.free_memory - _LEFT_BY_FRAMEWORKS)

    def run(self, activity: str, need: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments, seat)` in a process of its own, once there is room for the `need` predicted."""
        with waiting_for(activity):
            if budget := self._budget(need):
                try:
                    return self._run_within(budget, function, arguments)
                except OutOfMemoryError:
                    pass  # of its budget, so the prediction was low; it may yet fit the GPU
            return self._run_within(None, function, arguments)

    def is_busy(self) -> bool:
        return bool(self._budgets)

    def memory_limit(self, of_allocator: int | None) -> int | None:
        """What a step can use with the GPU to itself. An allocator that had the GPU knows best."""
        return of_allocator or self.largest_pool

    def is_roomy_for(self, need: int) -> bool:
        """Whether it is sure to leave half of the memory that this process can have."""
        return self._budget(need) is not None and not self._is_capped

    def fit_together(self, *needs: int) -> bool:
        budgets = [self._budget(need) for need in needs]
        return len(needs) <= self._most_processes and all(budgets) and sum(filter(None, budgets)) <= self._capacity

    def share_for_caller(self, resting_need: int, full_need: int) -> MemoryShare | None:
        """Lets the calling process open the GPU beside the others, if it is roomy.

        The caller must then take memory as it needs it, which can waste as much again. A new share replaces its last.
        """
        if not self._budget(full_need) or any(
            os.environ.get(name, "").lower() in on for name, on in _TAKES_ALL.items()
        ):
            return None
        budget = self._budget(resting_need) or 0
        with self._changed:
            left = (self.free_memory or 0) - budget
            if None in self._budgets + self._waiting or sum(filter(None, self._budgets)) > left:
                return None
            self._capacity = left
        return MemoryShare(Path(self._folder.name), self.largest_pool)

    def _budget(self, need: int) -> int | None:
        """None for the whole GPU, which a process gets if it needs half."""
        budget = int(need * _ALLOWANCE) + 2 * _CONTEXT
        return budget if 2 * budget <= (self.free_memory or 0) else None

    def _has_room(self, budget: int | None) -> bool:
        if budget is None or None in self._budgets or len(self._budgets) >= self._most_processes:
            return not self._budgets
        return not self._budgets or sum(filter(None, self._budgets)) + budget <= self._capacity

    def _run_within(self, budget: int | None, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        with self._changed:
            self._waiting.append(budget)
            self._changed.wait_for(lambda: self._is_closed or self._has_room(budget))
            self._waiting.remove(budget)
            if self._is_closed:
                raise CancelledError
            self._budgets.append(budget)
            has_caller_share = self._capacity < (self.free_memory or 0)
            limit = budget - _CONTEXT if budget else self._capacity - _LEFT_BY_FRAMEWORKS if has_caller_share else None
        try:
            memory_share = MemoryShare(Path(self._folder.name), limit, self.found_free)
            return run_in_child(function, *arguments, memory_share, environment=self._environment, on_start=self._adopt)
        except CrashError as error:
            if self._is_closed:
                raise CancelledError from error
            raise
        finally:
            with self._changed:
                self._budgets.remove(budget)
                self._changed.notify_all()

    def _adopt(self, process: "subprocess.Popen[str]") -> None:
        with self._changed:
            self._processes.append(process)
            if self._is_closed:
                process.kill()
