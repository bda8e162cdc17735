"""Verdicts on the placement and TF32 probes."""

from collections.abc import Iterator, Sequence

from tfmp.diagnostics.checks.probes import OpProbe, Probes
from tfmp.diagnostics.checks.verdict import Check
from tfmp.engines.remedies import Capabilities, cuda_remedy, working_install
from tfmp.engines.runtime import Runtime
from tfmp.hardware.peaks import peak_flops

_LARGEST_ERROR = {"fp16": 5e-3, "bf16": 4e-2}
_SLOW_SHARE_OF_PEAK = 0.2
_TF32_ERROR = 2e-5  # fp32 rounds near 1e-6 here, and TF32 near 3e-4
_TF32_GAIN = 1.15


def check_placement(runtime: Runtime, probes: Probes, precisions: Sequence[str]) -> Iterator[Check]:
    for precision in precisions:
        name, ops = f"placement {precision}", [probe for probe in probes.ops if probe.precision == precision]
        if not ops:
            yield Check(name, "skipped", f"this GPU has no {precision}, and the run does not ask for it")
        elif faults := [fault for probe in ops if (fault := _fault(probe, runtime.backend, _capabilities(probes)))]:
            yield Check(name, "fail", "\n".join(detail for detail, _ in faults), faults[0][1])
        else:
            yield _speed(name, ops, probes)


def _capabilities(probes: Probes) -> Capabilities:
    return [gpu.capability for gpu in probes.framework.gpus] if probes.framework else []


def _fault(probe: OpProbe, backend: str, capabilities: Capabilities) -> tuple[str, str] | None:
    what = f"{probe.precision} {probe.op}"
    if probe.failure:
        return f"{what} cannot run on {probe.device}: {probe.failure}", cuda_remedy(backend, capabilities)
    if probe.placed_on != [probe.device]:
        where = " and ".join(probe.placed_on) or "no device that could be found"
        remedy = f"This build has no {probe.precision} kernel for it there: {working_install(backend, capabilities)}."
        return f"{what} ran on {where}, not on {probe.device}", remedy
    if not (probe.error is not None and probe.error < _LARGEST_ERROR[probe.precision]):
        remedy = "Do not train on this GPU. Try another; if that fails too, reinstall the driver and framework."
        return f"{what} on {probe.device} is wrong: relative error {probe.error:.1e} against float64", remedy
    return None


def _speed(name: str, ops: list[OpProbe], probes: Probes) -> Check:
    gpus = probes.framework.gpus if probes.framework else []
    lines, is_slow = [], False
    for index, device in enumerate(dict.fromkeys(probe.device for probe in ops)):
        here = [probe for probe in ops if probe.device == device]
        peak = peak_flops(gpus[index].name, here[0].precision) if gpus else None
        is_slow |= any((probe.flops_per_s or 0) < _SLOW_SHARE_OF_PEAK * (peak or 0) for probe in here)
        speeds = ", ".join(f"{probe.op} {(probe.flops_per_s or 0) / 1e12:.3g}" for probe in here)
        lines.append(
            f"on {device}, forward and backward, error {max(probe.error or 0 for probe in here):.0e}; "
            f"TFLOP/s: {speeds}" + (f" (peak {peak / 1e12:.0f})" if peak else "")
        )
    if is_slow:
        remedy = "That is under a fifth of the GPU's peak. Look for other processes and throttling with nvidia-smi."
        return Check(name, "warn", "\n".join(lines), remedy)
    return Check(name, "pass", "\n".join(lines))


def check_tf32(runtime: Runtime, probes: Probes, needs_tf32: bool) -> Check:
    off, on = probes.tf32_off, probes.tf32_on
    if off is None or on is None:
        return Check("tf32", "skipped", f"{'a CPU' if runtime.device == 'cpu' else 'this GPU'} has no TF32")
    if not (off.error and on.error and off.flops_per_s and on.flops_per_s):
        return Check(
            "tf32",
            "fail",
            f"an fp32 matmul cannot run: {off.failure or on.failure}",
            cuda_remedy(runtime.backend, _capabilities(probes)),
        )
    detail = "; ".join(
        f"{state}: error {probe.error:.0e} at {(probe.flops_per_s or 0) / 1e12:.3g} TFLOP/s"
        for state, probe in (("off", off), ("on", on))
    )
    remedy = "Run `unset NVIDIA_TF32_OVERRIDE`, and look for it in the container's and the scheduler's settings."
    if off.error > _TF32_ERROR:
        return Check("tf32", "fail", f"TF32 stays on, so fp32 is not true fp32 ({detail})", remedy)
    if on.error < _TF32_ERROR:
        return Check("tf32", "fail" if needs_tf32 else "warn", f"TF32 stays off ({detail})", remedy)
    gain = on.flops_per_s / off.flops_per_s
    note = "" if gain > _TF32_GAIN else ", though it gains nothing on this GPU"
    return Check("tf32", "pass", f"the switch works{note} ({detail})")
