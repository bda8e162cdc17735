"""The result of a check."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["pass", "warn", "fail", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Finding:
    """What keeps one layer off the tensor cores."""

    layer: str
    problem: Literal["left in float32", "widened", "misaligned", "on the CPU"]
    flops_share: float
    detail: str
    remedy: str


@dataclass(frozen=True)
class LayerSafety:
    """One layer's outputs and their gradients in fp32, set against what 16 bits hold. None is "not finite"."""

    layer: str
    largest_activation: float | None
    largest_gradient: float | None
    underflow_unscaled: float  # the share of its non-zero gradient values that fp16 would round to zero
    underflow_scaled: float
    gradient_error: dict[str, float | None]  # of its weights' gradient, by precision, relative to fp32's


@dataclass(frozen=True)
class CheckReport:
    checks: list[Check]
    findings: list[Finding] = field(default_factory=list)
    layers: list[LayerSafety] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.status != "fail" for check in self.checks)

    def __add__(self, other: "CheckReport") -> "CheckReport":
        return CheckReport(self.checks + other.checks, self.findings + other.findings, self.layers + other.layers)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | {key: value for key, value in asdict(self).items() if value or key == "checks"}

    def __str__(self) -> str:
        width = max((len(check.name) for check in self.checks), default=0)
        lines = []
        for check in self.checks:
            text = check.detail.splitlines() + (f"Remedy: {check.remedy}".splitlines() if check.remedy else [])
            lines.append(f"{check.status:7}  {check.name:{width}}  {text[0]}")
            lines += [" " * (width + 11) + line for line in text[1:]]
        return "\n".join(lines)
