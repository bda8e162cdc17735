"""Verdicts on the machine and the framework's install."""

import re
from collections.abc import Iterator, Mapping

from tfmp.diagnostics.checks.probes import Probes
from tfmp.diagnostics.checks.verdict import Check
from tfmp.engines.facts import FrameworkFacts
from tfmp.engines.remedies import cuda_remedy, working_install
from tfmp.engines.runtime import ENGINE_NAMES, Runtime
from tfmp.hardware.nvml import GpuInfo, GpuQuery
from tfmp.hardware.peaks import accelerated_precisions
from tfmp.logs import format_gib

_OVERRIDES = {
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for every kernel",
    "TF_ENABLE_AUTO_MIXED_PRECISION": "rewrites fp32 graphs to fp16",
    "TF_DISABLE_CUBLAS_TENSOR_OP_MATH": "turns tensor cores off",
    "TF_DETERMINISTIC_OPS": "selects slower kernels",
    "JAX_DISABLE_JIT": "turns compilation off",
    "JAX_DEBUG_NANS": "waits for every step, and stops at fp16's ordinary overflows",
    "JAX_ENABLE_X64": "lets constants be float64",
}
_COMPILER_FLAGS = ("XLA_FLAGS", "TF_XLA_FLAGS")
_NGC_VERSIONS = ("NVIDIA_TENSORFLOW_VERSION", "NVIDIA_JAX_VERSION", "NVIDIA_BUILD_ID")
SPEED_VARIABLES = (
    *_OVERRIDES,
    *_COMPILER_FLAGS,
    "NVIDIA_TF32_OVERRIDE",
    "TF_ENABLE_ONEDNN_OPTS",
    "OMP_NUM_THREADS",
)


def check_environment(
    runtime: Runtime, gpu_query: GpuQuery, probes: Probes, environment: Mapping[str, str], needs_tf32: bool
) -> Iterator[Check]:
    if probes.framework is None:
        seen = f"NVML sees {', '.join(gpu.name for gpu in gpu_query.gpus)}" if gpu_query.gpus else "CUDA has a GPU"
        detail = f"{seen}, and {ENGINE_NAMES[runtime.backend]} cannot use it: {probes.failure}"
        yield Check("gpu", "fail", detail, cuda_remedy(runtime.backend, [gpu.capability for gpu in gpu_query.gpus]))
        return
    yield _versions(probes.framework, gpu_query, environment)
    if runtime.device == "cpu":
        yield Check("gpu", "skipped", "running on the CPU, as asked")
    else:
        yield _gpus(probes.framework, runtime)
        yield _build(probes.framework, runtime.backend)
        yield from _gpu_states(gpu_query, gpu_query.gpus[: runtime.replicas])
    yield _variables(environment, needs_tf32)


def _versions(framework: FrameworkFacts, gpu_query: GpuQuery, environment: Mapping[str, str]) -> Check:
    parts = [f"{name} {version}" for name, version in framework.versions.items()]
    if gpu_query.driver:
        parts.append(f"driver {gpu_query.driver} (up to CUDA {gpu_query.driver_cuda})")
    if container := next((environment[name] for name in _NGC_VERSIONS if name in environment), None):
        parts.append(f"NGC container {container}")
    return Check("versions", "pass", ", ".join(parts))


def _gpus(framework: FrameworkFacts, runtime: Runtime) -> Check:
    lines, lacks_tensor_cores = [], False
    for index, gpu in enumerate(framework.gpus):
        capability = gpu.capability or (0, 0)
        precisions = accelerated_precisions(capability)
        lacks_tensor_cores |= not precisions or "GTX 16" in gpu.name  # Turing's GTX GPUs have none
        accelerates = ", ".join(precisions) if not lacks_tensor_cores else "nothing"
        lines.append(
            f"GPU:{index} {gpu.name}, compute capability {capability[0]}.{capability[1]}, accelerates {accelerates}"
        )
    if lacks_tensor_cores and runtime.precision != "fp32":
        return Check(
            "gpu",
            "warn",
            "\n".join(lines),
            "With no tensor cores, fp16 saves memory and little time. Use fp32.",
        )
    if len({gpu.name for gpu in framework.gpus}) > 1:
        remedy = "Every step waits for the slowest GPU. Pick like GPUs with CUDA_VISIBLE_DEVICES."
        return Check("gpu", "warn", "\n".join(lines), remedy)
    return Check("gpu", "pass", "\n".join(lines))


def _build(framework: FrameworkFacts, backend: str) -> Check:
    targets = [match for name in framework.built_for if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name))]
    if not targets:
        return Check("build", "skipped", "the framework does not list the GPUs it was built for")
    built = [(match[1], (int(match[2]), int(match[3]))) for match in targets]
    listed = ", ".join(framework.built_for)
    remedy = f"Install a build for this GPU: {working_install(backend, [gpu.capability for gpu in framework.gpus])}."
    for gpu in framework.gpus:
        if gpu.capability is None or any(c[0] == gpu.capability[0] and c <= gpu.capability for _, c in built):
            continue
        if any(kind == "compute" and capability <= gpu.capability for kind, capability in built):
            detail = (
                f"built for {listed}: the driver must compile its kernels for {gpu.name}, which can take 30 minutes"
            )
            return Check("build", "warn", detail, remedy)
        return Check("build", "fail", f"built for {listed}: it has no code for {gpu.name}", remedy)
    return Check("build", "pass", f"built for {listed}")


def _gpu_states(gpu_query: GpuQuery, gpus: list[GpuInfo]) -> Iterator[Check]:
    unknown = gpu_query.problem or "NVML does not say"
    if busy := [gpu for gpu in gpus if gpu.processes]:
        detail = "; ".join(
            f"GPU {gpu.index} has {gpu.processes} other process(es) using {format_gib(gpu.memory_used or 0)}"
            for gpu in busy
        )
        yield Check("other processes", "warn", detail, "Wait for them, or pick a free GPU with CUDA_VISIBLE_DEVICES.")
    elif gpus and all(gpu.processes == 0 for gpu in gpus):
        yield Check("other processes", "pass", "none")
    else:
        yield Check("other processes", "skipped", unknown)

    # A GPU at full load meets its power cap by design.
    if slowed := [gpu for gpu in gpus if set(gpu.throttling or ()) - {"power cap"}]:
        detail = "; ".join(f"GPU {gpu.index} is slowed by: {', '.join(gpu.throttling or ())}" for gpu in slowed)
        yield Check("throttling", "warn", detail, "Check its cooling and power supply: nvidia-smi -q -d PERFORMANCE.")
    elif gpus and all(gpu.throttling is not None for gpu in gpus):
        yield Check("throttling", "pass", "no thermal or hardware slowdown")
    else:
        yield Check("throttling", "skipped", unknown)


def _variables(environment: Mapping[str, str], needs_tf32: bool) -> Check:
    effects = {
        name: effect
        for name, effect in _OVERRIDES.items()
        if environment.get(name, "").lower() not in ("", "0", "false")
    }
    override = environment.get("NVIDIA_TF32_OVERRIDE")
    if override is not None:
        effects["NVIDIA_TF32_OVERRIDE"] = "overrides the TF32 switch inside cuBLAS"
    if effects:
        detail = "; ".join(f"{name}={environment[name]} {effect}" for name, effect in effects.items())
        is_fatal = (override == "0" and needs_tf32) or "TF_ENABLE_AUTO_MIXED_PRECISION" in effects
        return Check("variables", "fail" if is_fatal else "warn", detail, f"Run `unset {' '.join(effects)}`.")
    flags = [f"{name}={environment[name].strip()}" for name in _COMPILER_FLAGS if environment.get(name)]
    return Check("variables", "pass", "; ".join(["none overrides precision", *flags]))
