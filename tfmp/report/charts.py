"""Which charts the report has, and what each plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tfmp.report.history import History, Reading, field, fp32_tokens_per_s, mean_over_gpus, of_set


@dataclass(frozen=True)
class Series:
    label: str
    read: Reading
    event: str = "train"
    style: Literal["solid", "dashed", "dotted", "points"] = "solid"


@dataclass(frozen=True)
class Chart:
    title: str
    series: tuple[Series, ...]
    x: Literal["step", "training_seconds"] = "step"
    scale: Literal["free", "from_zero", "count", "share", "log2"] = "from_zero"
    unit: str = ""


_LOSS = (Series("training", field("loss")), Series("evaluation", field("loss"), "eval", "points"))
_BLEU = (Series("BLEU", field("bleu"), "eval", "points"),)
_SPEED = (Series("measured", field("tokens_per_s")), Series("fp32 baseline", fp32_tokens_per_s, style="dashed"))
_GPU = (
    Series("busy", mean_over_gpus("utilization")),
    Series("tensor cores", mean_over_gpus("tensor_activity"), style="dashed"),
    Series("MFU", field("mfu"), style="dotted"),
)

CHARTS = (
    Chart("Loss by step", _LOSS, scale="free"),
    Chart("BLEU by step", _BLEU),
    Chart("Throughput", _SPEED, unit="tokens/s"),
    Chart("Loss by time", _LOSS, "training_seconds", "free"),
    Chart("BLEU by time", _BLEU, "training_seconds"),
    Chart("GPU use", _GPU, scale="share"),
    Chart("Loss scale", (Series("loss scale", field("loss_scale")),), scale="log2"),
    Chart("Skipped steps", (Series("skipped", field("skipped_steps")),), scale="count", unit="per log line"),
    Chart("Gradient norm", (Series("norm", field("grad_norm")),)),
    Chart("Learning rate", (Series("rate", field("learning_rate")),)),
)


def charts_for(runs: Sequence[History]) -> list[Chart]:
    """After the first row, a chart for each named evaluation set, so that gain and forgetting stand side by side."""
    of_sets = []
    for name in dict.fromkeys(name for run in runs for name in run.set_names()):
        key, label = (
            ("bleu", "BLEU") if any(run.values("eval", of_set(name, "bleu")) for run in runs) else ("loss", "Loss")
        )
        of_sets.append(Chart(f"{label} on {name}", (Series(label, of_set(name, key), "eval", "points"),), scale="free"))
    return [*CHARTS[:3], *of_sets, *CHARTS[3:]]
