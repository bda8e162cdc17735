"""Names the layers of a Keras model that stay off the tensor cores, and says why."""

from collections import defaultdict
from collections.abc import Iterator

from tfmp.diagnostics.checks.check_step import alignment_for
from tfmp.diagnostics.checks.verdict import Check, CheckReport, Finding
from tfmp.engines.facts import Inspection, Matmul
from tfmp.precisions import PRECISIONS

_OUTSIDE = "(the model's own call, or its loss)"
_WIDE = ("float32", "float64")
_WORTH_A_WARNING = 0.01
_LISTED = 10


def check_layers(
    inspection: Inspection, precision: str, tf32: bool, capability: tuple[int, int] | None, device: str
) -> CheckReport:
    by_layer: dict[int | None, list[Matmul]] = defaultdict(list)
    for matmul in inspection.matmuls:
        by_layer[matmul.layer].append(matmul)
    total = max(1, sum(matmul.flops for matmul in inspection.matmuls))

    def findings_of(layer: int | None, matmuls: list[Matmul]) -> Iterator[Finding]:
        name = inspection.name_of(layer) or _OUTSIDE

        def share(some: list[Matmul]) -> float:
            return sum(matmul.flops for matmul in some) / total

        strays = {each.op for each in inspection.placements if each.layer == layer and each.device != device}
        if strays:
            detail = f"runs its {', '.join(sorted(strays))} on the CPU"
            remedy = "Remove the device scope around it. If there is none, the framework has no GPU kernel for it."
            yield Finding(name, "on the CPU", share(matmuls), detail, remedy)
        wide = [matmul for matmul in matmuls if matmul.dtype in _WIDE and PRECISIONS[precision].is_mixed]
        if wide and layer is not None and inspection.layers[layer].compute_dtype in _WIDE:
            remedy = "Remove its `dtype`, unless it needs float32's range, and make it after the policy is set."
            yield Finding(name, "left in float32", share(wide), f"is left in {wide[0].dtype}", remedy)
        elif wide:
            remedy = "Cast both operands to the layer's `compute_dtype`."
            yield Finding(name, "widened", share(wide), f"is widened to {wide[0].dtype} by one operand", remedy)
        units = {matmul: unit for matmul in matmuls if (unit := alignment_for(matmul, tf32, capability))}
        if odd := [matmul for matmul in matmuls if matmul in units and matmul.misaligned_sizes(units[matmul])]:
            sizes = ", ".join(map(str, sorted({size for each in odd for size in each.misaligned_sizes(units[each])})))
            remedy = f"Make its widths, the batch size and the sequence length multiples of {units[odd[0]]}."
            yield Finding(name, "misaligned", share(odd), f"is misaligned, with a size of {sizes}", remedy)

    findings = [finding for layer, matmuls in by_layer.items() for finding in findings_of(layer, matmuls)]
    findings.sort(key=lambda finding: -finding.flops_share)
    return CheckReport([_summary(findings, inspection)], findings)


def _summary(findings: list[Finding], inspection: Inspection) -> Check:
    # The largest, and of every other problem the largest too.
    firsts = {finding.problem: finding for finding in reversed(findings)}.values()
    listed = [finding for rank, finding in enumerate(findings) if rank < _LISTED or finding in firsts]
    lines = [f"{each.layer} {each.detail}: {each.flops_share:.1%} of the FLOPs" for each in listed]
    if len(findings) > len(listed):
        lines.append(f"and {len(findings) - len(listed)} smaller findings, which --json lists")
    remedies = {each.problem: f"For a layer that is {each.problem}: {each.remedy}" for each in listed}
    if unknown := dict.fromkeys(inspection.name_of(each.layer) or _OUTSIDE for each in inspection.unknown):
        lines.append(f"unknown, as its work could not be counted: {', '.join(unknown)}")
    if not lines:
        return Check("layers", "pass", "no layer is on the CPU, misaligned, or in a wider dtype than the policy's")
    is_trivial = sum(finding.flops_share for finding in findings) < _WORTH_A_WARNING
    if is_trivial and not unknown and all(finding.problem == "misaligned" for finding in findings):
        return Check("layers", "pass", "\n".join(lines))  # such as a head of 10 classes
    return Check("layers", "warn", "\n".join(lines), "\n".join(remedies.values()) or "See the row on matmul dtypes.")
