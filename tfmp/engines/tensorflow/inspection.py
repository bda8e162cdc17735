"""Finds the matmuls and convolutions of a `tf.function` from its graph, and where they ran from its run metadata."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfmp.engines import facts
from tfmp.engines.facts import Inspection, Matmul, Placement, Unknown
from tfmp.engines.tensorflow.graph import Site, walk
from tfmp.engines.tensorflow.internals import dot_axes, run_with_metadata
from tfmp.kernels.bridges import PTX_CALL

# These also match what the optimiser makes of them, such as _FusedMatMul and _MklNativeConv2D.
_MULTIPLYING_OP = re.compile(
    r"MatMul|Einsum|XlaDot|Conv(?!ert)|CudnnRNN(Backprop)?(V\d)?$|BlockLSTM|BlockCell|XlaCallModule|XlaCustomCall"
)
_MATMUL_OP = re.compile(r"(Batch)?MatMul(V\d)?|Einsum|XlaDot(V2)?")
_CONVOLUTION_OP = re.compile(r"(?:Conv(?:[23]D)?|(Depthwise)Conv2dNative)(?:Backprop(Input|Filter)(?:V2)?)?")
_GATES = {b"lstm": 4, b"gru": 3}
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class _NotStaticError(Exception):
    pass


def inspect_function(function: Any, arguments: Sequence[Any]) -> Inspection:
    """Runs the function once. Only its first call yields run metadata."""
    metadata = run_with_metadata(function, arguments)
    graph = function.get_concrete_function(*arguments).graph.as_graph_def(add_shapes=True)
    library = {definition.signature.name: definition for definition in graph.library.function}
    placements = set()
    for traced in metadata.function_graphs:
        for partition in traced.partition_graphs:
            known = library | {definition.signature.name: definition for definition in partition.library.function}
            for node in partition.node:
                # An XLA function is one node, and all that is in it runs on that node's device.
                device = node.device.rpartition("device:")[2]
                for site in walk([node], known):
                    if dtype := _multiplied_dtype(site):
                        placements.add(Placement(site.node.op, dtype, device, site.layer))
    return _inspection(list(walk(graph.node, library)), placements)


def inspect_xla_program(function: Any, arguments: Sequence[Any], result: Any) -> Inspection:
    """All of it ran where its result lies. Calling it from another function, for metadata, would compile it again."""
    graph = function.get_concrete_function(*arguments).graph.as_graph_def(add_shapes=True)
    sites = list(walk(graph.node, {definition.signature.name: definition for definition in graph.library.function}))
    device = result.backing_device.rpartition("device:")[2]
    placed = {
        Placement(site.node.op, dtype, device, site.layer) for site in sites if (dtype := _multiplied_dtype(site))
    }
    return _inspection(sites, placed)


def _inspection(sites: list[Site], placements: set[Placement]) -> Inspection:
    found = [each for site in sites for each in _counted(site)]
    return Inspection(
        [each for each in found if isinstance(each, Matmul)],
        sorted(placements, key=str),
        sum(site.node.op in _PYTHON_OPS for site in sites),
        list(dict.fromkeys(each for each in found if isinstance(each, Unknown))),
    )


def _multiplied_dtype(site: Site) -> str | None:
    node = site.node
    if not _MULTIPLYING_OP.search(node.op) or (node.op == "Einsum" and b"," not in node.attr["equation"].s):
        return None
    if node.op.startswith("XlaDot"):
        casts = [cast for cast in map(site.producer, (0, 1)) if cast is not None and cast.op == "Cast"]
        sources = [tf.as_dtype(cast.attr["SrcT"].type).name for cast in casts]
        if len(sources) == 2 and all(source.startswith("float8") for source in sources):
            return str(sources[0])  # XLA takes such casts into the matmul
    dtypes = [tf.as_dtype(found.type) for key in ("T", "Ta", "LhsT") if (found := site.attribute(key)) and found.type]
    return dtypes[0].name if dtypes and dtypes[0].is_floating else None


def _counted(site: Site) -> list[Matmul | Unknown]:
    op = site.node.op
    if op.startswith(("XlaCallModule", "XlaCustomCall")) or op in _PYTHON_OPS:
        target = site.attribute("call_target_name")
        return [] if target and target.s.decode() == PTX_CALL else [Unknown(op, facts.OPAQUE, site.layer)]
    if (dtype := _multiplied_dtype(site)) is None:
        return []
    try:
        if _MATMUL_OP.fullmatch(op):
            matmul = Matmul(op, dtype, *_matmul_sizes(site))
        elif kind := _CONVOLUTION_OP.fullmatch(op):
            matmul = _convolution(site, dtype, is_depthwise=bool(kind[1]), gradient_of=kind[2])
        elif op.startswith("CudnnRNN"):
            matmul = _recurrence(site, dtype)
        else:
            return [Unknown(op, facts.OPAQUE, site.layer)]
    except _NotStaticError:
        return [Unknown(op, facts.NO_STATIC_SHAPE, site.layer)]
    counted = replace(matmul, count=matmul.count * (site.count or 1), layer=site.layer)
    return [counted] if site.count else [counted, Unknown(op, facts.NO_LOOP_LENGTH, site.layer)]


def _shapes(site: Site, *positions: int | None) -> list[list[int]]:
    """Of those inputs, and for None, of the output."""
    shapes = [site.output_shape() if position is None else site.input_shape(position) for position in positions]
    if None in shapes:
        raise _NotStaticError
    return [shape for shape in shapes if shape is not None]


def _matmul_sizes(site: Site) -> tuple[int, int, int, int]:
    node, (left, right) = site.node, _shapes(site, 0, 1)
    if node.op == "Einsum":
        return _einsum_sizes(node.attr["equation"].s.decode(), left, right)
    if node.op.startswith("XlaDot"):
        batch, k = (math.prod(left[axis] for axis in axes) for axes in dot_axes(node))
        return batch, math.prod(left) // (batch * k), math.prod(right) // (batch * k), k
    flip_left, flip_right = (
        any(key in node.attr and node.attr[key].b for key in keys)
        for keys in (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))
    )
    m, k = left[:-3:-1] if flip_left else left[-2:]
    return max(math.prod(left[:-2]), math.prod(right[:-2])), m, right[-2 if flip_right else -1], k


def _convolution(site: Site, dtype: str, is_depthwise: bool, gradient_of: str | None) -> Matmul:
    """Each gradient takes as many products as the convolution itself. A transposed one is a gradient of the input."""
    positions = {None: (0, 1, None), "Input": (None, 1, 2), "Filter": (0, None, 2)}[gradient_of]
    image, kernel, output = _shapes(site, *positions)
    layout = site.attribute("data_format")
    is_channels_first = bool(layout) and layout.s.startswith((b"NC", b"CHANNELS_FIRST"))
    axis = 1 - len(kernel) if is_channels_first else -1
    inputs = 1 if is_depthwise else kernel[-2]
    groups = image[axis] // inputs
    places, window = math.prod(output) // output[axis], math.prod(kernel[:-2])
    return facts.convolution(site.node.op, dtype, groups, places, window, (inputs, output[axis] // groups))


def _recurrence(site: Site, dtype: str) -> Matmul:
    """One layer in one direction, which is all that Keras asks of cuDNN."""
    (*steps, inputs), (*_, units) = _shapes(site, 0, 1)
    gates = _GATES.get(mode.s, 1) if (mode := site.attribute("rnn_mode")) else _GATES[b"lstm"]
    passes = 2 if "Backprop" in site.node.op else 1
    return Matmul(
        site.node.op, dtype, 1, math.prod(steps), gates * units, inputs + units, passes, channels=(inputs, units)
    )


def _einsum_sizes(equation: str, left: list[int], right: list[int]) -> tuple[int, int, int, int]:
    inputs, output = equation.replace("...", "*").split("->")
    sides = []
    for labels, shape in zip(inputs.split(","), (left, right), strict=True):
        if (star := labels.find("*")) >= 0:
            end = len(shape) - (len(labels) - star - 1)
            shape = [*shape[:star], math.prod(shape[star:end]), *shape[end:]]
        sides.append(dict(zip(labels, shape, strict=True)))
    a, b = sides
    return (
        math.prod(max(a[label], b[label]) for label in a if label in b and label in output),
        math.prod(a[label] for label in a if label not in b),
        math.prod(b[label] for label in b if label not in a),
        math.prod(a[label] for label in a if label in b and label not in output),
    )
