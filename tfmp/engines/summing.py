"""Sums a step's gradients over its micro-batches, and then over the replicas while the backward pass goes on."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops, tree

from tfmp.engines.base import CompilerOptions, Group, Layout, Shape, Stacks, Tensor
from tfmp.kernels.bridges import bridge
from tfmp.kernels.target import ptx_call_config

_BUCKET_BYTES = 2**25  # small enough that most are on their way before the backward pass ends
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# Each bucket is summed on its own, as soon as it is full. Left alone, XLA goes by guessed link speeds, starts a sum as
# late as it thinks it can, and stalls the backward pass to have only one on its way.
OVERLAPPING: CompilerOptions = {
    "xla_gpu_all_reduce_combine_threshold_bytes": 0,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 2**12,
}
_TICK_SECONDS = 2**10 / 1e9
_CLOCK_PTX = (
    ".version 6.4",
    ".target sm_60",
    ".address_size 64",
    ".visible .entry read_clock(.param .u64 after, .param .u64 ticks) {",
    ".reg .u64 %now, %to;",
    ".reg .u32 %low;",
    "mov.u64 %now, %globaltimer;",
    "shr.u64 %now, %now, 10;",
    "cvt.u32.u64 %low, %now;",
    "ld.param.u64 %to, [ticks];",
    "st.u32 [%to], %low;",
    "ret;",
    "}",
)


def shapes_of(arrays: Any) -> tuple[Shape, ...]:
    return tuple(tuple(leaf.shape) for leaf in tree.flatten(arrays))


def added(total: Group, part: Group) -> Group:
    return {name: total[name] + part[name] for name in total}


def over_micro_batches(
    stacks: Stacks,
    layout: Layout,
    part_of: Callable[[Any], Group],
    loop: Callable[[Group, Any, int], Group],
    overlaps: bool,
) -> Group:
    """One replica's sums. `loop(total, stack, count)` adds the parts of a stack's first micro-batches, on the device.

    With `overlaps`, the last micro-batch is outside the loop, so that the all-reduce can start in its backward pass.
    """
    total: Group = {}
    for stack in stacks:
        count = shapes_of(stack)[0][0]
        looped = 0 if count == 1 else count - (overlaps and stack is stacks[-1])
        if looped:
            zeros = total or {name: ops.zeros(shape, "float32") for name, (shape, _) in layout.items()}
            total = loop(zeros, stack, looped)
        if looped < count:
            last = tree.map_structure(operator.itemgetter(count - 1), stack)
            if total:  # or XLA could run it beside the others, and hold the activations of both
                total, last = tree.pack_sequence_as(
                    (total, last), bridge.optimization_barrier(*tree.flatten((total, last)))
                )
            total = added(total, part_of(last)) if total else part_of(last)
    return total


class Buckets:
    """Joins the sums into a few long vectors, since each all-reduce has a fixed cost."""

    def __init__(self, layout: Layout) -> None:
        # In the order of the backward pass. The loss comes last, or its one number would misalign all that follow it.
        self._shapes = {name: shape for name, (shape, _) in reversed(layout.items())}
        self._buckets: list[tuple[str, list[str]]] = []
        filled = 0
        for name, (shape, dtype) in reversed(layout.items()):
            size = math.prod(shape) * ITEM_BYTES[dtype]
            if not self._buckets or dtype != self._buckets[-1][0] or filled + size > _BUCKET_BYTES:
                self._buckets.append((dtype, []))
                filled = 0
            self._buckets[-1][1].append(name)
            filled += size

    def sizes(self) -> list[tuple[str, int]]:
        """Each one's dtype and length."""
        return [(dtype, sum(math.prod(self._shapes[name]) for name in names)) for dtype, names in self._buckets]

    def join(self, tensors: Group) -> list[Tensor]:
        return [
            ops.concatenate([ops.reshape(ops.cast(tensors[name], dtype), (-1,)) for name in names])
            for dtype, names in self._buckets
        ]

    def split(self, vectors: Sequence[Tensor]) -> Group:
        tensors = {}
        for (_, names), vector in zip(self._buckets, vectors, strict=True):
            start = 0
            for name in names:
                stop = start + math.prod(self._shapes[name])
                tensors[name] = ops.cast(ops.reshape(vector[start:stop], self._shapes[name]), "float32")
                start = stop
        return tensors


def overlapped_sums(buckets: Sequence[Tensor], all_reduce: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], Tensor]:
    """The sums, and the seconds from this GPU's last gradient until it had them all."""
    sums, token = [], ops.zeros((1,), "float32")
    for bucket in buckets:
        # NCCL pairs all-reduces by their order, and each replica may compile on its own, so the token fixes it.
        bucket, token = bridge.optimization_barrier(bucket, token)
        sums.append(all_reduce(bucket))
    *sums, began = bridge.optimization_barrier(*sums, _read_clock(token))
    *sums, ended = bridge.optimization_barrier(*sums, _read_clock(began))
    return sums, ops.cast(ended - began, "float32") * _TICK_SECONDS


def _read_clock(after: Tensor) -> Tensor:
    """The GPU's own, once that tensor is ready. The count wraps, which a difference in int32 does not mind."""
    return bridge.call_ptx(ptx_call_config("read_clock", "\\0A".join(_CLOCK_PTX)), [after], [((1,), "int32")])[0]
