"""Facts as a machine might report them."""

from dataclasses import replace

from tests.support import VOCABULARY, tiny_config
from tfmp.config import load_config
from tfmp.data.tokenizer import Vocabulary
from tfmp.diagnostics.benchmarks.measuring import Measurement
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.engines import Runtime
from tfmp.engines.facts import FrameworkFacts
from tfmp.hardware.nvml import GpuInfo, GpuQuery
from tfmp.training.kernel_choice import KernelChoice

GIB = 2**30
GPU = Runtime("tensorflow", "gpu", precision="fp16", tf32=True, xla=True)


def gpu_query_of(name, capability, **changes):
    gpu = GpuInfo(0, "GPU-a", name, capability, 11 * GIB, 0, processes=0, throttling=[])
    return GpuQuery([replace(gpu, **changes)], 1, "535.1", "12.2")


def workload(*overrides):
    return Workload.of(tiny_config(*overrides), GPU, VOCABULARY, None)


def measurement(of, seconds=0.1, **changes):
    precision = of.runtime.precision
    policy = "float32" if precision == "fp32" else "mixed_float16"
    tokens = 2 * of.shape.total_tokens
    facts = Measurement(
        precision, policy, of.runtime.tf32, "", of.shape, FrameworkFacts({}), 1, [seconds], 10, tokens, 1, 5.0
    )
    return replace(facts, **changes)


def big_workload(*overrides, precision="bf16", is_fused=True):
    config = load_config(["transformer_big.yml"], overrides)
    work = Workload.of(config, GPU.with_precision(precision), Vocabulary(32768, 32768, 1), None)
    return replace(work, kernels=KernelChoice(("attention", "norm", "activation", "loss") if is_fused else ()))
