"""Chooses between the fused kernel and the reference for each operation, and says why. It loads no framework."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tfmp.config import Config, ModelConfig
from tfmp.engines.choosing import visible_capabilities
from tfmp.engines.runtime import Runtime
from tfmp.errors import InputError
from tfmp.frameworks import gpu_install, release
from tfmp.hardware.driver import cuda_driver_version
from tfmp.hardware.nvml import GpuQuery
from tfmp.kernels.interface import LARGEST_MERGED_RANK, Kernels
from tfmp.kernels.target import Target
from tfmp.models.blocks import layer_sizes

FP8_CASTS = "fp8 casts"  # the one operation with no reference

_FIRST_CAPABILITY = (8, 0)
_HOPPER, _HOPPER_CORES = (9, 0), 128  # in a multiprocessor
_PTX_FOR_TMA = 86  # as Triton writes its bulk copies
_OLDEST_TRITON = "3.7"
_WIDEST_ROW = 4096  # the reference, with which the kernel is compared first, needs memory by the square of this
_HEAD_SIZES = (16, 32, 64, 128, 256)
_MOST_SCORES = 2**26
_WIDEST_NORM = 8192
_FP8_MULTIPLE = 16


@dataclass(frozen=True)
class KernelChoice:
    fused: tuple[str, ...] = ()
    reasons: Mapping[str, str] = field(default_factory=dict)  # for each operation that is not fused
    target: Target | None = None
    is_required: bool = False  # by `train.kernels: fused`
    multiprocessors: int | None = None  # where a kernel may count on having all of a Hopper GPU's

    def without(self, faults: Mapping[str, str]) -> "KernelChoice":
        """With the reference for those operations, for those reasons. Raises where that is not allowed."""
        faults = {operation: faults[operation] for operation in self.fused if operation in faults}
        if FP8_CASTS in faults:
            raise InputError(f"fp8 needs fused kernels, and {faults[FP8_CASTS]}. Change that, or use --precision bf16.")
        if faults and self.is_required:
            operation, reason = next(iter(faults.items()))
            raise InputError(
                f"`train.kernels: fused` needs the fused {operation} kernel, and {reason}. "
                "Change that, or set it to auto."
            )
        fused = tuple(operation for operation in self.fused if operation not in faults)
        return replace(self, fused=fused, reasons={**faults, **self.reasons})

    def build(self) -> Kernels:
        """Imports Keras."""
        if not self.fused:
            from tfmp.kernels.reference import ReferenceKernels

            return ReferenceKernels()
        from tfmp.kernels.fused import FusedKernels, launcher_for

        assert self.target is not None
        return FusedKernels(launcher_for(self.target), self.fused, self.multiprocessors)

    def __str__(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for operation, reason in self.reasons.items():
            by_reason.setdefault(reason, []).append(operation)
        if not self.fused and len(by_reason) == 1:
            return f"reference, as {next(iter(by_reason))}"
        parts = [f"fused (Triton {_triton_version()}): {', '.join(self.fused)}"] if self.fused else []
        return "; ".join([*parts, *(f"reference: {', '.join(names)}, as {why}" for why, names in by_reason.items())])


def choose_kernels(config: Config, runtime: Runtime, gpu_query: GpuQuery) -> KernelChoice:
    """What the settings and the install allow. The fused ones have yet to be compared with their reference."""
    operations = ["attention", "norm", "activation", "loss", *([FP8_CASTS] if runtime.precision == "fp8" else [])]
    if config.model.feed_forward is None:
        operations.remove("activation")
    lora = config.train.lora
    if lora and not lora.dropout and lora.rank <= LARGEST_MERGED_RANK and runtime.precision != "fp8":
        operations.append("adapter")
    capabilities = visible_capabilities(gpu_query)[: runtime.replicas] if runtime.device == "gpu" else []
    is_required = config.train.kernels == "fused"
    if obstacle := _obstacle_to_all(config, runtime, capabilities):
        return KernelChoice(tuple(operations), is_required=is_required).without(dict.fromkeys(operations, obstacle))
    target = Target.of(
        capabilities[0], release(gpu_query.driver_cuda) if gpu_query.driver_cuda else cuda_driver_version()
    )
    choice = KernelChoice(tuple(operations), dict(config.model.unfused), target, is_required)
    # With several replicas, NCCL's kernels hold some of them. With LoRA, the step would not run what was compared.
    has_tma = target.capability == _HOPPER and target.ptx_version >= _PTX_FOR_TMA
    if has_tma and runtime.replicas == 1 and not lora and gpu_query.gpus:
        choice = replace(choice, multiprocessors=(gpu_query.gpus[0].cores or 0) // _HOPPER_CORES or None)
    return choice.without(_misfits(config))


def with_heads_compared(model: ModelConfig, width: int) -> ModelConfig:
    """As many whole groups of heads as the reference's attention has memory for, in rows that wide."""
    group = model.heads // model.key_value_heads
    kv_heads = min(model.key_value_heads, max(1, _MOST_SCORES // (group * width**2)))
    return model.model_copy(update={"heads": group * kv_heads, "kv_heads": kv_heads, "head_size": model.head_width})


def rows_compared(width: int) -> int:
    """Of a feed-forward block."""
    return min(4, max(1, 2048 // width))


def _obstacle_to_all(config: Config, runtime: Runtime, capabilities: Sequence[tuple[int, int]]) -> str | None:
    if config.train.kernels == "reference":
        return "`train.kernels` asks for the reference"
    if not capabilities:
        return "the fused ones need a GPU"
    if runtime.precision in ("fp32", "tf32"):
        return "the fused ones are for mixed precision"
    if min(capabilities) < _FIRST_CAPABILITY:
        return "the fused ones need compute capability 8.0"
    if len(set(capabilities)) > 1:
        return "the fused ones are compiled for one compute capability, and these GPUs differ"
    if not runtime.trains_with_xla:
        return "the fused ones run inside XLA, and `xla` is false"
    if release(_triton_version() or "0.0") < release(_OLDEST_TRITON):
        return f"the fused ones need Triton {_OLDEST_TRITON} or newer (run {gpu_install(runtime.backend)})"
    return None


def _triton_version() -> str | None:
    """From the module, since several distributions provide it. None where it is missing or does not load."""
    try:
        return importlib.import_module("triton").__version__
    except Exception:
        return None


def _misfits(config: Config) -> dict[str, str]:
    model, width, misfits = config.model, config.data.max_length, {}
    if width > _WIDEST_ROW:
        misfits["attention"] = f"`data.max_length` is over {_WIDEST_ROW}"
    if model.head_width not in _HEAD_SIZES:
        size = "`model.head_size`" if model.head_size else "`model.hidden_size` / `model.heads`"
        misfits["attention"] = f"{size} is none of {_HEAD_SIZES}"
    if model.hidden_size > _WIDEST_NORM:
        misfits["norm"] = f"`model.hidden_size` is over {_WIDEST_NORM}"
    sizes = {"data.max_length": width, "model.hidden_size": model.hidden_size}
    sizes |= {"model.ffn_size": model.feed_forward.size} if model.feed_forward else {}
    sizes["model.head_size"] = math.gcd(model.attention_size, 2 * model.key_size)
    if odd := [key for key, size in sizes.items() if size % _FP8_MULTIPLE]:
        misfits[FP8_CASTS] = f"`{odd[0]}` is no multiple of {_FP8_MULTIPLE}"
        return misfits
    for name, layer in layer_sizes(model).items():
        if widths := [each for block in layer for each in block.dense_widths if each % _FP8_MULTIPLE]:
            misfits[FP8_CASTS] = f"a dense layer of {name} is {widths[0]} wide, which is no multiple of {_FP8_MULTIPLE}"
            break
    return misfits
