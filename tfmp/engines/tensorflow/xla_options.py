"""Compiler options for one program. TensorFlow has no argument for them, so they pass through XLA_FLAGS."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tfmp.engines.base import CompilerOptions
from tfmp.engines.tensorflow.internals import reread_xla_flags
from tfmp.environment import restoring_environment

# XLA's own values of the options that programs set. Its function to restore them crashes the next reading of flags.
_DEFAULTS: CompilerOptions = {
    "xla_gpu_enable_triton_gemm": True,
    "xla_gpu_autotune_level": 4,
    "xla_gpu_dot_merger_threshold_mb": 64,
    "xla_gpu_all_reduce_combine_threshold_bytes": 30 * 2**20 + 7,
    "xla_gpu_enable_latency_hiding_scheduler": False,
    "xla_gpu_enable_analytical_sol_latency_estimator": True,
    "xla_gpu_experimental_collective_start_as_early_as_possible": False,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 1,
    "xla_gpu_unsupported_use_all_reduce_one_shot_kernel": True,
}
_FLAGS_IN_USE = threading.RLock()


@contextmanager
def compiling_with(options: CompilerOptions) -> Iterator[None]:
    """The user's own XLA_FLAGS win over any option. The flags are the whole process's, so threads take turns."""
    with _FLAGS_IN_USE:
        try:
            _put_in_force(options)
            yield
        finally:
            _put_in_force({name: _DEFAULTS[name] for name in options})


def _put_in_force(options: CompilerOptions) -> None:
    if not options:
        return
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    with restoring_environment("XLA_FLAGS"):
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
        reread_xla_flags()
