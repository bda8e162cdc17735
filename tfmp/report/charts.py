"""Which charts the report has, and what each plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tfmp.report.history import History, Reading, field, in_fp32, mean_over_gpus, metric, of_set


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
_GPU = (
    Series("busy", mean_over_gpus("utilization")),
    Series("tensor cores", mean_over_gpus("tensor_activity"), style="dashed"),
    Series("MFU", field("mfu"), style="dotted"),
)

_OF_EVERY_RUN = (
    Chart("GPU use", _GPU, scale="share"),
    Chart("Loss scale", (Series("loss scale", field("loss_scale")),), scale="log2"),
    Chart("Skipped steps", (Series("skipped", field("skipped_steps")),), scale="count", unit="per log line"),
    Chart("Gradient norm", (Series("norm", field("grad_norm")),)),
    Chart("Learning rate", (Series("rate", field("learning_rate")),)),
)


def charts_for(runs: Sequence[History]) -> list[Chart]:
    by_step, by_time = (
        [Chart("Loss by step", _LOSS, scale="free")],
        [Chart("Loss by time", _LOSS, "training_seconds", "free")],
    )
    if not all(run.is_keras for run in runs):
        by_step.append(Chart("BLEU by step", _BLEU))
        by_time.append(Chart("BLEU by time", _BLEU, "training_seconds"))
    for name in dict.fromkeys(name for run in runs for name in run.metric_names()):
        series = (Series("training", metric(name)), Series("evaluation", metric(name), "eval", "points"))
        by_step.append(Chart(f"{name} by step", series, scale="free"))
        if any(run.eval_metric == name for run in runs):
            by_time.append(Chart(f"{name} by time", series, "training_seconds", "free"))
    return [*by_step, *_speeds(runs), *_of_sets(runs), *by_time, *_OF_EVERY_RUN]


def _speeds(runs: Sequence[History]) -> list[Chart]:
    charts = []
    for unit in (units := dict.fromkeys(run.speed_unit for run in runs)):
        key, title = f"{unit}_per_s", "Throughput" if len(units) == 1 else f"Throughput in {unit}"
        series = (Series("measured", field(key)), Series("fp32 baseline", in_fp32(key), style="dashed"))
        charts.append(Chart(title, series, unit=f"{unit}/s"))
    return charts


def _of_sets(runs: Sequence[History]) -> list[Chart]:
    """A chart for each named evaluation set, so that gain and forgetting stand side by side."""
    of_sets = []
    for name in dict.fromkeys(name for run in runs for name in run.set_names()):
        key, label = (
            ("bleu", "BLEU") if any(run.values("eval", of_set(name, "bleu")) for run in runs) else ("loss", "Loss")
        )
        of_sets.append(Chart(f"{label} on {name}", (Series(label, of_set(name, key), "eval", "points"),), scale="free"))
    return of_sets
