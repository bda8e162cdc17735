"""Runs the fused kernels on a CPU, in Triton's interpreter, from inside either engine's program."""

import threading

import keras
import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_TYPES = {
    "float32": tl.float32,
    "float16": tl.float16,
    "int32": tl.int32,
    "uint32": tl.uint32,
    "uint8": tl.uint8,
    "float8_e4m3fn": tl.float8e4nv,
    "float8_e5m2": tl.float8e5,
}
_ONE_AT_A_TIME = threading.Lock()  # the interpreter keeps its grid position in a global


def _cast_fp8(source, kind, rounding):
    """As the hardware does it. The interpreter's own cast neither saturates nor carries when it rounds up."""
    given, dtype = (np.dtype(name) for each in (source.dtype, kind) for name in _TYPES if _TYPES[name] == each.scalar)
    if given.itemsize == 1:
        return TensorHandle(source.data.view(given).astype(dtype), kind.scalar)
    largest = float(ml_dtypes.finfo(dtype).max)
    return TensorHandle(np.clip(source.data, -largest, largest).astype(dtype).view(np.uint8), kind.scalar)


interpreter_builder.create_fp_to_fp = _cast_fp8


def _pointer(array):
    kind = tl.pointer_type(_TYPES[array.dtype.name])
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def launch(description):
    kernel, programs, inputs, outputs, constants = description

    def run(*arrays):
        arrays = [np.array(array, order="C") for array in arrays]
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            results = [np.full(shape, np.nan, dtype) for shape, dtype in outputs]  # so that a missed write shows
            kernel[(programs,)](*map(_pointer, [*arrays, *results]), **constants)
        return results

    if keras.backend.backend() == "jax":
        import jax

        return jax.pure_callback(
            run, [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in outputs], *inputs
        )
    import tensorflow as tf

    results = tf.numpy_function(run, list(inputs), [dtype for _, dtype in outputs])
    return [tf.ensure_shape(result, shape) for result, (shape, _) in zip(results, outputs, strict=True)]
