"""Every use of TensorFlow's private API by this engine, so that a new release breaks one file."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.ops import EagerTensor

_NAMING = threading.Lock()


def run_with_metadata(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    context.enable_run_metadata()
    try:
        context.export_run_metadata()  # drops the graphs of other functions, gathered since the last inspection
        function(*arguments)
        return context.export_run_metadata()
    finally:
        context.disable_run_metadata()


def tensor_sharing(array: np.ndarray) -> Any:
    """On the current device. `convert_to_tensor` would copy the array, which for images takes as long as a step."""
    context.ensure_initialized()
    return EagerTensor(array, context.context().device_name, None)


def dot_axes(node: Any) -> tuple[Sequence[int], Sequence[int]]:
    """The batch axes and the summed axes of an XlaDot's left operand."""
    axes = xla_data_pb2.DotDimensionNumbers.FromString(node.attr["dimension_numbers"].s)
    return axes.lhs_batch_dimensions, axes.lhs_contracting_dimensions


def output_position(op: str, output_name: str) -> int:
    definition = op_def_registry.get(op)
    return [output.name for output in definition.output_arg].index(output_name) if definition else 0


def uses_xla(function: Any) -> bool:
    return bool(function._jit_compile)


@contextmanager
def naming_functions(name: str) -> Iterator[None]:
    """TensorFlow's cache knows a program by its name too, which ends in a count of all that the process has made."""
    with _NAMING:
        thread, usual = threading.get_ident(), concrete_function._inference_name

        def named(stem: str) -> str:
            return name if threading.get_ident() == thread else usual(stem)

        with mock.patch.object(concrete_function, "_inference_name", named):
            yield


def set_heartbeat_timeout(seconds: int) -> None:
    """`MultiWorkerMirroredStrategy` would give up on a worker after 10 s, and has no argument for that."""
    context.context().configure_coordination_service(
        "standalone", "/job:worker/replica:0/task:0", heartbeat_timeout_in_ms=1000 * seconds
    )


def trace_planes(file: Path) -> Sequence[Any]:
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    return xplane_pb2.XSpace.FromString(file.read_bytes()).planes


def reread_xla_flags() -> None:
    """Has XLA read XLA_FLAGS again, keeping the values of flags that it leaves out."""
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / "libtensorflow_framework.so.2"))
    library["_ZN3xla28ParseDebugOptionFlagsFromEnvEb"](ctypes.c_bool(True))


def stages_of(dataset: Any) -> list[Any]:
    stages = [dataset]
    for stage in stages:
        stages += stage._inputs()
    return stages


def has_stage(dataset: Any, kind: str) -> bool:
    return any(kind in type(stage).__name__ for stage in stages_of(dataset))


def repeats_its_random_numbers(dataset: Any) -> bool:
    """Under a global seed, the random ops of a `map` start over in each epoch. A shuffle gives them other examples."""
    graphs = (each.function.graph.as_graph_def() for stage in stages_of(dataset) for each in stage._functions())
    ops = (n.op for g in graphs for nodes in (g.node, *(f.node_def for f in g.library.function)) for n in nodes)
    drawing = ("Random", "TruncatedNormal", "Multinomial", "SampleDistorted")
    return not has_stage(dataset, "Shuffle") and any(op.startswith(drawing) for op in ops)
