"""The result of a check."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Status = Literal["pass", "warn", "fail", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class CheckReport:
    checks: list[Check]

    @property
    def ok(self) -> bool:
        return all(check.status != "fail" for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "checks": [asdict(check) for check in self.checks]}

    def __str__(self) -> str:
        width = max((len(check.name) for check in self.checks), default=0)
        lines = []
        for check in self.checks:
            text = check.detail.splitlines() + ([f"Remedy: {check.remedy}"] if check.remedy else [])
            lines.append(f"{check.status:7}  {check.name:{width}}  {text[0]}")
            lines += [" " * (width + 11) + line for line in text[1:]]
        return "\n".join(lines)
