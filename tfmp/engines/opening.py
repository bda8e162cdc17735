"""Chooses the Keras backend and loads its framework, quietly."""

import functools
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tfmp.engines.base import Engine
from tfmp.engines.importing import import_quickly
from tfmp.engines.interconnect import set_up_interconnect
from tfmp.engines.runtime import ENGINE_NAMES, Runtime
from tfmp.environment import restoring_environment
from tfmp.errors import HardwareError, InputError
from tfmp.frameworks import gpu_install, import_framework
from tfmp.logs import log, stderr_diverted_to

_MODULES = {"tensorflow": ["tensorflow"], "jax": ["jax", "jaxlib"]}
# Where these are installed, Keras and TensorFlow spend seconds importing them, for features that tfmp does not use.
_OPTIONAL_IMPORTS = {
    "tensorflow": ["jax", "scipy", "matplotlib", "pandas", "sklearn"],
    "jax": ["matplotlib", "sklearn"],
}
_PACKAGE_PREFIXES = ("keras", "tensorflow", "jax", "triton", "nvidia_cublas", "nvidia_cudnn", "nvidia_nccl")


def choose_backend(wanted: str | None) -> str:
    """The flag or key comes first, then TFMP_BACKEND, then KERAS_BACKEND, then whichever is installed."""
    installed = [name for name, modules in _MODULES.items() if all(map(importlib.util.find_spec, modules))]
    for_keras = os.environ.get("KERAS_BACKEND")
    default = for_keras if for_keras in installed else next(iter(installed), "tensorflow")
    # The JAX container sets this, as its TensorFlow is a CPU build that only reads TFDS.
    chosen = wanted or os.environ.get("TFMP_BACKEND") or default
    if chosen not in ENGINE_NAMES:
        raise InputError(f"TFMP_BACKEND is {chosen!r}. Set it to tensorflow or jax, or unset it.")
    if chosen not in installed:
        raise InputError(
            f"{ENGINE_NAMES[chosen]} is not installed. Run {gpu_install(chosen)}, or choose another --backend."
        )
    if loaded_backend() is None:  # reading TFDS imports Keras, before any engine is opened
        if for_keras and for_keras != chosen:
            reason = "tfmp has no such backend here" if chosen == default else "that was asked for"
            log.info(f"KERAS_BACKEND is {for_keras}, and this runs on {ENGINE_NAMES[chosen]}, as {reason}.")
        os.environ["KERAS_BACKEND"] = chosen
    return chosen


def loaded_backend() -> str | None:
    """Keras takes one backend for the life of a process."""
    return sys.modules["keras"].backend.backend() if "keras" in sys.modules else None


def open_engine(runtime: Runtime, configure: bool = True) -> Engine:
    """Activates the backend: any module that imports Keras can be imported after this call, and none before it.

    Without `configure`, the framework's devices and settings stay as the calling program set them.
    """
    if loaded_backend() not in (None, runtime.backend):
        raise InputError(
            f"Keras is already loaded with its {loaded_backend()} backend. Use that one, or set "
            f"KERAS_BACKEND={runtime.backend} before importing Keras."
        )
    os.environ["KERAS_BACKEND"] = runtime.backend
    set_up_interconnect(runtime)
    is_quiet = configure and not os.environ.get("TFMP_FRAMEWORK_LOGS")
    with _native_output_hidden() if is_quiet else nullcontext():
        for name in (runtime.backend, "keras"):
            import_framework(name, runtime.backend)
        if runtime.backend == "jax":
            from tfmp.engines.jax.engine import JaxEngine

            return JaxEngine(runtime, configure)
        from tfmp.engines.tensorflow.engine import TensorFlowEngine

        return TensorFlowEngine(runtime, configure)


@contextmanager
def as_guest() -> Iterator[None]:
    """For opening an engine in someone else's program. If that starts a framework, it takes memory as it needs it."""
    sharing = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with restoring_environment("KERAS_BACKEND", *sharing):
        if loaded_backend() is None:
            os.environ.update(sharing | dict(os.environ))
        yield


def load_keras(backend: str) -> None:
    """Quietly, and touching no device, before a user's code imports it. `choose_backend` comes first."""
    if loaded_backend() is None:
        load_quietly(backend, backend, "keras")


def load_quietly(backend: str, *names: str) -> None:
    with nullcontext() if os.environ.get("TFMP_FRAMEWORK_LOGS") else _native_output_hidden():
        for name in names:
            import_framework(name, backend)


def load_framework(backend: str) -> None:
    """The slow part of `open_engine` that touches no device, done faster. Not for a process with a user's code in it.

    A framework that does not load is left for `open_engine` to explain.
    """
    if loaded_backend():
        return
    os.environ["KERAS_BACKEND"] = backend
    is_quiet = not os.environ.get("TFMP_FRAMEWORK_LOGS")
    with suppress(Exception), _native_output_hidden() if is_quiet else nullcontext():
        import_quickly(f"tfmp.engines.{backend}.engine", without=_OPTIONAL_IMPORTS[backend])


@contextmanager
def _native_output_hidden() -> Iterator[None]:
    """Frameworks write to stderr as they load, before their log level applies. A GPU failure quotes it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryFile("w+", errors="replace") as captured, stderr_diverted_to(captured):
        try:
            yield
        except HardwareError as error:
            captured.seek(0)
            clues = [line.strip() for line in captured if "cuda" in line.lower() or "dlopen" in line]
            raise HardwareError(" ".join([str(error), *clues[-2:]])[:900]) from error
    for name in ("tensorflow", "absl", "jax"):
        logging.getLogger(name).setLevel(logging.ERROR)


@functools.cache
def package_versions() -> list[str]:
    """Of all that a compiled step depends on, without loading any of it, or reading all packages' metadata."""
    installed = {found.stem.lower() for folder in sys.path for found in Path(folder).glob("*.dist-info")}
    return sorted(entry for entry in installed if entry.startswith(_PACKAGE_PREFIXES))
