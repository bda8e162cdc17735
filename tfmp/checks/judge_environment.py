"""Verdicts on the machine and the framework's install."""

import re
from collections.abc import Iterator, Mapping

from tfmp.checks.probes import Probes
from tfmp.checks.verdict import Check
from tfmp.engines.facts import FrameworkFacts
from tfmp.engines.remedies import cuda_remedy, working_install
from tfmp.engines.runtime import ENGINE_NAMES, Runtime
from tfmp.hardware.cards import Card, Survey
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


def judge_environment(
    runtime: Runtime, survey: Survey, probes: Probes, environment: Mapping[str, str], needs_tf32: bool
) -> Iterator[Check]:
    if probes.framework is None:
        seen = f"NVML sees {', '.join(card.name for card in survey.cards)}" if survey.cards else "CUDA has a GPU"
        detail = f"{seen}, and {ENGINE_NAMES[runtime.backend]} cannot use it: {probes.failure}"
        yield Check("gpu", "fail", detail, cuda_remedy(runtime.backend, [card.capability for card in survey.cards]))
        return
    yield _versions(probes.framework, survey, environment)
    if runtime.device == "cpu":
        yield Check("gpu", "skipped", "running on the CPU, as asked")
    else:
        yield _gpus(probes.framework, runtime)
        yield _build(probes.framework, runtime.backend)
        yield from _cards(survey, survey.cards[: runtime.replicas])
    yield _variables(environment, needs_tf32)


def _versions(framework: FrameworkFacts, survey: Survey, environment: Mapping[str, str]) -> Check:
    parts = [f"{name} {version}" for name, version in framework.versions.items()]
    if survey.driver:
        parts.append(f"driver {survey.driver} (up to CUDA {survey.driver_cuda})")
    if container := next((environment[name] for name in _NGC_VERSIONS if name in environment), None):
        parts.append(f"NGC container {container}")
    return Check("versions", "pass", ", ".join(parts))


def _gpus(framework: FrameworkFacts, runtime: Runtime) -> Check:
    lines, lacks_tensor_cores = [], False
    for index, gpu in enumerate(framework.gpus):
        capability = gpu.capability or (0, 0)
        precisions = accelerated_precisions(capability)
        lacks_tensor_cores |= not precisions or "GTX 16" in gpu.name  # Turing's GTX cards have none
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
        remedy = "Every step waits for the slowest card. Pick like cards with CUDA_VISIBLE_DEVICES."
        return Check("gpu", "warn", "\n".join(lines), remedy)
    return Check("gpu", "pass", "\n".join(lines))


def _build(framework: FrameworkFacts, backend: str) -> Check:
    targets = [match for name in framework.built_for if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name))]
    if not targets:
        return Check("build", "skipped", "the framework does not list the cards it was built for")
    built = [(match[1], (int(match[2]), int(match[3]))) for match in targets]
    listed = ", ".join(framework.built_for)
    remedy = f"Install a build for this card: {working_install(backend, [gpu.capability for gpu in framework.gpus])}."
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


def _cards(survey: Survey, cards: list[Card]) -> Iterator[Check]:
    unknown = survey.problem or "NVML does not say"
    if busy := [card for card in cards if card.processes]:
        detail = "; ".join(
            f"card {card.index} has {card.processes} other process(es) using {format_gib(card.memory_used or 0)}"
            for card in busy
        )
        yield Check("other processes", "warn", detail, "Wait for them, or pick a free card with CUDA_VISIBLE_DEVICES.")
    elif cards and all(card.processes == 0 for card in cards):
        yield Check("other processes", "pass", "none")
    else:
        yield Check("other processes", "skipped", unknown)

    # A card at full load meets its power cap by design.
    if slowed := [card for card in cards if set(card.throttling or ()) - {"power cap"}]:
        detail = "; ".join(f"card {card.index} is slowed by: {', '.join(card.throttling or ())}" for card in slowed)
        yield Check("throttling", "warn", detail, "Check its cooling and power supply: nvidia-smi -q -d PERFORMANCE.")
    elif cards and all(card.throttling is not None for card in cards):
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
