"""The jobs as Python functions.

Each runs in a process of its own. So it works in a notebook and in any thread, changes none of its caller's settings,
and gives the GPU's memory back when it ends. Its log goes to the `tfmp` logger.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tfmp.api.benchmark import BenchmarkOptions, benchmark_config, benchmark_model
from tfmp.api.check import check_config, check_model
from tfmp.api.configs import ConfigSource, read_config
from tfmp.api.train import TrainOptions, TrainResult, own_code, train_alone
from tfmp.config import Config
from tfmp.diagnostics.benchmarks.table import Benchmark
from tfmp.diagnostics.checks.verdict import Check, CheckReport
from tfmp.errors import explaining_system_errors
from tfmp.processes.child import run_job
from tfmp.tasks.keras_model.user_code import UserCode

__all__ = ["Benchmark", "Check", "CheckReport", "benchmark", "check", "compare_precisions", "train"]

Build = Callable[[], tuple[Any, tuple[Any, ...]]] | str


def train(
    config: ConfigSource,
    mixed_precision: bool = False,
    with_eval: bool = False,
    *,
    baseline: bool = True,
    check: bool = True,
    model: Callable[[], Any] | str | None = None,
    data: Callable[[str], Any] | str | None = None,
    callbacks: Sequence[Any] = (),
) -> TrainResult:
    """Trains, or resumes, as `tfmp train` does. An interrupt saves the run before it is raised.

    With `model` and `data`, it trains your own Keras model. Copies of the `callbacks` run in the job's process, and
    the attributes that they set there are then set on yours.
    """
    own = own_code(model, data, callbacks)
    options = TrainOptions(mixed_precision, with_eval, baseline, check, own=own)
    result = run_job(train_alone, _read(config, is_translation=own is None), options)
    for callback, attributes in zip(callbacks, result.callback_attributes, strict=False):
        vars(callback).update(attributes)
    return result


def check(
    config: ConfigSource | None = None, mixed_precision: bool = False, *, model: Build | None = None
) -> CheckReport:
    """Checks the GPU, and the training step of a config or of your own `model`, as `tfmp check` does."""
    if model is not None:
        return run_job(check_model, UserCode.of(model), _read(config), mixed_precision)
    return run_job(check_config, _read(config), mixed_precision, config is not None)


def benchmark(
    config: ConfigSource,
    precisions: Sequence[str] | None = None,
    *,
    scaling: bool = False,
    steps: int | None = None,
    repeats: int = 3,
) -> Benchmark:
    """Times a config's training step in each precision, as `tfmp benchmark` does."""
    return run_job(benchmark_config, _read(config), BenchmarkOptions.checked(precisions, steps, repeats, scaling))


def compare_precisions(
    build: Build,
    precisions: Sequence[str] | None = None,
    device: str = "auto",
    *,
    backend: str | None = None,
    steps: int | None = None,
    repeats: int = 3,
) -> Benchmark:
    """Times your own Keras model in each precision, and says whether 16 bits are safe for it.

    `build` takes no argument, and returns a compiled `keras.Model` and a tuple of the arguments of its
    `train_on_batch`. It is called once for each precision, in another process, with the dtype policy and TF32 set.
    """
    options = BenchmarkOptions.checked(precisions, steps, repeats)
    return run_job(benchmark_model, UserCode.of(build), _read({"device": device, "backend": backend}), options)


def _read(config: ConfigSource | None, is_translation: bool = True) -> Config:
    with explaining_system_errors():
        return read_config(config, is_translation=is_translation)
