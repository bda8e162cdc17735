"""Keeps a function as StableHLO, so that the next process neither traces it nor turns its graph into XLA's form.

Those two take far longer than loading the compiled program, which TensorFlow finds only once they are done.
"""

import base64
import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import tfmp
from tfmp.data.memo import remembered_in
from tfmp.engines.base import Tensor
from tfmp.engines.tensorflow.internals import naming_functions
from tfmp.engines.tensorflow.program_cache import LOWERED
from tfmp.files import digest_of, file_sha256

_CALLING_CONVENTION = 9


def through_cache(
    function: Callable[..., Sequence[Tensor]], identity: Any, folder: Path, device: str
) -> Callable[..., Sequence[Tensor]]:
    """Compiled by XLA, for a graph to call. `identity` is all that it depends on, but for tfmp and the arguments."""

    def lower(arguments: Any) -> list[Any]:
        def flat(*leaves: Tensor) -> Sequence[Tensor]:
            return function(*tf.nest.pack_sequence_as(arguments, leaves))

        traced = tf.function(flat, jit_compile=True, autograph=False)
        specs = _specs(arguments)
        with tf.init_scope(), tf.device(device), warnings.catch_warnings():
            results = [(x.shape.as_list(), x.dtype.name) for x in traced.get_concrete_function(*specs).outputs]
            # Without the name, TensorFlow finds it by drawing a random number, which TF_DETERMINISTIC_OPS forbids.
            warnings.filterwarnings("ignore", "device_name is being deprecated")
            module = traced.experimental_get_compiler_ir(*specs)("stablehlo_serialized", tf.identity(0.0).device)
        return [results, base64.b64encode(module).decode()]

    def call(*arguments: Any) -> Sequence[Tensor]:
        described = tf.nest.map_structure(lambda x: f"{x.dtype.name}{x.shape.as_list()}", arguments)
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        key = digest_of([identity, described, tf32, _own_code()])
        results, text = remembered_in(folder / f"{key}{LOWERED}", lambda: lower(arguments))
        (shapes, dtypes), module = zip(*results, strict=True), base64.b64decode(text)

        def run(*leaves: Tensor) -> Sequence[Tensor]:
            outputs = {"Tout": list(map(tf.as_dtype, dtypes)), "Sout": list(shapes)}
            platforms = ["CUDA" if "GPU" in device else "CPU"]
            return xla.call_module(leaves, version=_CALLING_CONVENTION, module=module, platforms=platforms, **outputs)

        with naming_functions(f"tfmp_{hashlib.sha256(module).hexdigest()}"):
            compiled = tf.function(run, jit_compile=True, autograph=False).get_concrete_function(*_specs(arguments))
        return compiled(*tf.nest.flatten(arguments))

    return call


def _specs(arguments: Any) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(arguments)]


@functools.cache
def _own_code() -> list[str]:
    """A clone's code changes while its version stays."""
    return [file_sha256(file) for file in sorted(Path(tfmp.__file__).parent.rglob("*.py"))]
