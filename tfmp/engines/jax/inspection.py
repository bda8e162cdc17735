"""Finds the matmuls and convolutions of a JAX function, and where they run, from its jaxpr."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from tfmp.engines import facts
from tfmp.engines.facts import Inspection, Matmul, Placement, Unknown
from tfmp.kernels.bridges import PTX_CALL

_OPAQUE = re.compile(
    r"ffi_call|pallas_call|custom_partitioning|triton|cudnn|rnn_|ragged_dot|scaled_|_dot_general|call_tf|(pure|io)_callback"
)
_FUSED_ATTENTION = re.compile(r"dot_product_attention_(fwd|bwd)")


@dataclass(frozen=True)
class _Place:
    count: int | None = 1  # how often it runs; None in a loop whose length is not stated
    layer: int | None = None
    is_on_host: bool = False


def inspect_function(jitted: Any, arguments: Sequence[Any]) -> Inspection:
    traced = jitted.trace(*arguments)
    devices = _devices(traced.lower().compile())
    matmuls, placements, unknown, callbacks = [], set(), [], 0
    for equation, place in _equations(traced.jaxpr.jaxpr, _Place()):
        name = equation.primitive.name
        callbacks += name in ("pure_callback", "io_callback")
        if _OPAQUE.search(name) and equation.params.get("target_name") != PTX_CALL:
            unknown.append(Unknown(name, facts.OPAQUE, place.layer))
        elif matmul := _as_matmul(equation):
            matmuls.append(replace(matmul, count=matmul.count * (place.count or 1), layer=place.layer))
            if place.count is None:
                unknown.append(Unknown(matmul.op, facts.NO_LOOP_LENGTH, place.layer))
            for device in ["CPU:0"] if place.is_on_host else devices:
                placements.add(Placement(matmul.op, matmul.dtype, device, place.layer))
    return Inspection(matmuls, sorted(placements, key=str), callbacks, list(dict.fromkeys(unknown)))


def _devices(compiled: Any) -> list[str]:
    """From the executable, since an input that is committed to the CPU takes the whole function there."""
    devices = {device for sharding in jax.tree.leaves(compiled.output_shardings) for device in sharding.device_set}
    return [f"{d.platform.upper()}:{jax.local_devices(backend=d.platform).index(d)}" for d in devices]


def _equations(jaxpr: Any, outer: _Place) -> Iterator[tuple[Any, _Place]]:
    for equation in jaxpr.eqns:
        compute_type = equation.params.get("compute_type") or getattr(equation.ctx, "compute_type", None)
        layer = facts.layer_in(str(equation.source_info.name_stack), outer.layer)
        place = _Place(outer.count, layer, outer.is_on_host or compute_type == "device_host")
        yield equation, place
        repeats = _repeats(equation)
        for parameter in equation.params.values():
            for item in parameter if isinstance(parameter, tuple | list) else [parameter]:
                inner = getattr(item, "jaxpr", item)
                if hasattr(inner, "eqns") and not _OPAQUE.search(equation.primitive.name):
                    yield from _equations(
                        inner, replace(place, count=place.count and repeats and place.count * repeats)
                    )


def _repeats(equation: Any) -> int | None:
    match equation.primitive.name:
        case "scan":
            return int(equation.params["length"])
        case "shard_map":
            return int(equation.params["mesh"].size)
        case "while":
            return None
    return 1


def _as_matmul(equation: Any) -> Matmul | None:
    name = equation.primitive.name
    attention = _FUSED_ATTENTION.match(name)
    if name not in ("dot_general", "conv_general_dilated") and not attention:
        return None
    left, right = (operand.aval for operand in equation.invars[:2])
    dtype = max(left.dtype, right.dtype, key=lambda candidate: candidate.itemsize)
    if not jnp.issubdtype(dtype, jnp.floating):
        return None
    if attention:  # the scores and the weighted sum, and two gradients for each
        examples, queries, heads, size = left.shape
        products = 2 if attention[1] == "fwd" else 4
        return Matmul("attention", dtype.name, examples * heads, queries, right.shape[1], size, products)
    if name == "conv_general_dilated":
        return _convolution(equation, dtype.name)
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    batch, k = (math.prod(left.shape[axis] for axis in axes) for axes in (batched, contracted))
    m, n = (operand.size // max(1, batch * k) for operand in (left, right))
    return Matmul("batch matmul" if batched else "matmul", dtype.name, batch, m, n, k)


def _convolution(equation: Any, dtype: str) -> Matmul:
    """JAX writes both gradients as convolutions too, with the axes in other roles."""
    (image, kernel), output = (operand.aval for operand in equation.invars), equation.outvars[0].aval
    parameters = equation.params
    image_axes, kernel_axes, output_axes = parameters["dimension_numbers"]
    groups = parameters["feature_group_count"] * parameters["batch_group_count"]
    inputs, outputs = kernel.shape[kernel_axes[1]], output.shape[output_axes[1]]
    places, window = output.size // outputs, kernel.size // (inputs * outputs)
    is_kernel_gradient = image_axes[0] > image_axes[1]  # it sums over the examples
    # The zeros that a gradient puts between and around its input are not multiplied.
    if is_kernel_gradient:
        places //= math.prod(parameters["lhs_dilation"])
    else:
        places = min(places, image.size // image.shape[image_axes[1]])
    channels = (inputs, outputs // groups)
    matmul = facts.convolution("convolution", dtype, groups, places, window, channels)
    is_gradient = "transpose(" in str(equation.source_info.name_stack)
    if is_kernel_gradient:
        return replace(matmul, channels=(image.shape[image_axes[0]] // groups, outputs // groups))
    return replace(matmul, channels=channels[::-1]) if is_gradient else matmul
