"""What `benchmark` found, as data and as text."""

import io
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table

from tfmp.diagnostics.benchmarks.precisions import Result
from tfmp.diagnostics.checks.verdict import CheckReport
from tfmp.engines.runtime import ENGINE_NAMES
from tfmp.logs import format_gib

Column = tuple[str, str, Callable[[Any], str]]

_COLUMNS: list[Column] = [
    ("precision", "precision", str),
    ("num_gpus", "replicas", str),
    ("batch_tokens", "micro-batch", "{:,}".format),
    ("steps_per_s", "steps/s", "{:.2f}".format),
    ("tokens_per_s", "tokens/s", "{:,.0f}".format),
    ("examples_per_s", "examples/s", "{:,.0f}".format),
    ("spread", "spread", "{:.1%}".format),
    ("speedup_vs_fp32", "vs fp32", lambda ratio: f"{ratio:.2f}x" + (" slower" if ratio < 1 else "")),
    ("mfu", "MFU", "{:.1%}".format),
    ("eligible_share", "eligible", "{:.1%}".format),
    ("tensor_core_share", "on tensor cores", "{:.1%}".format),
    ("unknown_share", "unknown", "{:.1%}".format),
    ("peak_memory", "memory", format_gib),
    ("compile_seconds", "compile", "{:.0f} s".format),
    ("loss", "loss", "{:.4f}".format),
    ("loss_vs_fp32", "less fp32's", "{:+.4f}".format),
    ("scaling_efficiency", "efficiency", "{:.0%}".format),
    ("all_reduce_share", "all-reduce", "{:.0%}".format),
]
_OF_SCALING = {"scaling_efficiency", "all_reduce_share"}
_OF_TRANSLATION = {"num_gpus", "batch_tokens", "global_batch_tokens", "tokens_per_s", *_OF_SCALING}
_OF_OWN_MODELS = {"examples_per_s", "eligible_share", "tensor_core_share", "unknown_share"}


@dataclass(frozen=True)
class Benchmark:
    """One result for each precision. Print it for the table."""

    backend: str
    device: str
    data: str
    windows: int
    results: list[Result]
    recommendation: str
    checks: CheckReport | None = None  # of a user's own model: its layers, and whether 16 bits are safe
    shows_scaling: bool = field(default=False, repr=False)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def to_dict(self) -> dict[str, Any]:
        summary = {"backend": self.backend, "device": self.device, "data": self.data, "results": self._rows()}
        checked = {key: value for key, value in self.checks.to_dict().items() if key != "ok"} if self.checks else {}
        return summary | {"recommendation": self.recommendation} | checked

    def __str__(self) -> str:
        rows = self._rows()
        columns = [
            each for each in _COLUMNS if each[0] in rows[0] and (self.shows_scaling or each[0] not in _OF_SCALING)
        ]
        table = Table(box=None, pad_edge=False)
        for _, title, _ in columns:
            table.add_column(title, justify="right")
        for row in rows:
            table.add_row(*("-" if row[key] is None else show(row[key]) for key, _, show in columns))
        text = io.StringIO()
        Console(file=text, width=200, force_jupyter=False, color_system=None).print(table)
        method = f"{self.windows} windows of {self.results[0].window_steps} steps, on {self.data}"
        heading = f"{ENGINE_NAMES[self.backend]} on {self.device}, {method}"
        return f"{heading}\n{text.getvalue()}{self.recommendation}" + (f"\n\n{self.checks}" if self.checks else "")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How a notebook shows it."""
        printer.text(str(self))

    def _rows(self) -> list[dict[str, Any]]:
        hidden = _OF_OWN_MODELS if self.checks is None else _OF_TRANSLATION
        return [{key: value for key, value in asdict(result).items() if key not in hidden} for result in self.results]
