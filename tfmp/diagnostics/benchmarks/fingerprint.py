"""Everything that a step's time and memory depend on, as a key for remembering them."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import tfmp
from tfmp.config.families import code_digest
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.diagnostics.checks.check_environment import SPEED_VARIABLES
from tfmp.engines.opening import package_versions
from tfmp.files import digest_of
from tfmp.hardware.nvml import GpuQuery


def step_fingerprint(workload: Workload, gpu_query: GpuQuery) -> str:
    config, runtime = workload.config, workload.runtime
    hardware: Any = _processor()
    if runtime.device == "gpu":
        hardware = [gpu_query.driver, [(gpu.name, gpu.memory) for gpu in gpu_query.gpus[: runtime.replicas]]]
    optimizer = config.optimizer
    return digest_of(
        {
            "model": [config.model.model_dump(mode="json"), code_digest(config.model)],
            "update": [optimizer.name, *map(bool, (optimizer.ema_decay, optimizer.clip_norm, optimizer.weight_decay))],
            "loss": [config.train.label_smoothing, workload.kernels.fused, config.train.recompute],
            "rdrop": bool(config.train.rdrop_weight),
            "fp8": config.train.fp8_output_layer and runtime.precision == "fp8",
            "frozen": [config.train.freeze, config.train.lora],
            "sum": [config.train.reduce_in_16_bits, config.train.shard_optimizer],
            "step": [workload.vocabulary, workload.shape.__dict__, runtime],
            "hardware": hardware,
            "variables": {name: os.environ.get(name) for name in SPEED_VARIABLES},
            "versions": [tfmp.__version__, package_versions()],
        }
    )


def _processor() -> list[Any]:
    model = platform.processor()
    with suppress(OSError, StopIteration):
        model = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return [model, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
