"""Sums buckets across GPUs inside the compiled step, while the backward pass goes on, and times the wait for them."""

from collections.abc import Callable, Sequence

from keras import ops

from tfmp.engines.base import CompilerOptions, Tensor
from tfmp.kernels.bridges import bridge
from tfmp.kernels.target import ptx_call_config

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
