"""Compiles programs in the background, by running them on zeros."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from tfmp.engines.base import Engine, Group
from tfmp.logs import log

Call = tuple[Callable[..., Any], Sequence[np.ndarray]]  # a compiled function, and its arguments after the weights


@contextmanager
def precompiling(
    engine: Engine, weights: Group, calls: Callable[[], Sequence[Call]], may_run: threading.Event
) -> Iterator[Future[None]]:
    """Only the weights' shapes are kept, so training can go on overwriting them. Leaving waits for one program."""
    specs = {name: (tuple(x.shape), keras.backend.standardize_dtype(x.dtype)) for name, x in weights.items()}
    del weights
    abandoned = threading.Event()

    def compile_all() -> None:
        zeros = functools.cache(lambda shape, dtype: engine.put(np.zeros(shape, dtype)))
        stand_ins = [{name: zeros(*spec) for name, spec in specs.items()}]
        placed = [
            (compiled, (stand_ins, *engine.put(tuple(map(np.zeros_like, arrays))))) for compiled, arrays in calls()
        ]
        # Tracing slows the training loop's Python, so all of it comes first, while the step itself compiles.
        for stage in (engine.prepare, lambda compiled, arguments: engine.fetch(compiled(*arguments))):
            for compiled, arguments in placed:
                if not abandoned.is_set():
                    stage(compiled, arguments)
            may_run.wait()

    def attempt() -> None:
        try:
            compile_all()
        except Exception as error:  # a fault that is real will come again, where it is explained
            log.info(f"Compiling in the background failed ({type(error).__name__}), so the first evaluation will do it")

    with ThreadPoolExecutor(1, "tfmp-precompiling") as pool:
        try:
            yield pool.submit(attempt)
        finally:
            abandoned.set()
            may_run.set()
