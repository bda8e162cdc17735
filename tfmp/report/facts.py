"""The report's headline figures and its description of a run, as plain text. None is "not measured"."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from tfmp.logs import format_duration, format_gib
from tfmp.report.history import Event, History, field, mean_over_gpus
from tfmp.report.ranking import best_score


def headline(run: History) -> dict[str, str | None]:
    recent = run.since_last_start()
    median = statistics.median
    return {
        f"{run.speed_unit}/s": speed(run),
        "against true fp32": _summary(recent.values("train", field("speedup_vs_fp32")), median, "{:.2f}x"),
        "MFU": _summary(recent.values("train", field("mfu")), median, "{:.1%}"),
        "tensor-core activity": _summary(recent.values("train", mean_over_gpus("tensor_activity")), median, "{:.0%}"),
        "last training loss": _summary(run.values("train", field("loss")), lambda values: values[-1], "{:.3f}"),
        f"best {metric_title(run)}": score_text(run, best.value) if (best := best_score(run)) else None,
    }


def speed(run: History) -> str | None:
    speeds = run.since_last_start().values("train", field(f"{run.speed_unit}_per_s"))
    return _summary(speeds, statistics.median, "{:,.1f}" if max(speeds, default=0) < 100 else "{:,.0f}")


def metric_title(run: History) -> str:
    return {"bleu": "BLEU", "chrf": "chrF", "loss": "evaluation loss"}.get(run.eval_metric, run.eval_metric)


def score_text(run: History, value: float, decimals: int = 1) -> str:
    """`decimals` is for BLEU and chrF. Other metrics may be of any size."""
    return f"{value:.{decimals}f}" if run.eval_metric in ("bleu", "chrf") else f"{value:#.{decimals + 3}g}"


def progress(run: History) -> str:
    start, last = run.latest("start"), run.latest("train")
    parts = [str(part) for part in (start.get("precision"), start.get("backend"), _device(start)) if part]
    parts.append(f"step {last['step']:,}" if last else "no step logged yet")
    if seconds := field("training_seconds")(last):
        parts.append(f"{format_duration(seconds)} of training")
    if seconds := field("seconds_left")(last):
        parts.append(f"{format_duration(seconds)} to go")
    if run.lines_a_point > 1:
        parts.append(f"each point stands for {run.lines_a_point:,} log lines")
    return " · ".join(parts)


def environment(run: History) -> dict[str, str | None]:
    start, recent = run.latest("start"), run.since_last_start()
    baseline_seconds = field("step_seconds")(baseline := recent.latest("baseline"))
    shared = "; the GPU may have been shared" if baseline.get("card_was_free") is False else ""
    peak = max(recent.values("train", field("peak_memory")), default=None)
    logged = max((time for event in run.events[-100:] if (time := field("time")(event))), default=None)
    return {
        "Model": _text(start.get("model")),
        "Device": _device(start),
        "Driver": _text(start.get("driver")),
        "Backend": _text(start.get("backend")),
        "Precision": _text(start.get("precision")),
        "TF32": _text(start.get("tf32")),
        "XLA": _text(start.get("xla")),
        "Kernels": _text(start.get("kernels")),
        "Batch": _text(start.get("batch")),
        "fp32 baseline": f"{baseline_seconds * 1000:,.1f} ms a step{shared}" if baseline_seconds else None,
        "Peak memory": format_gib(peak) if peak else None,
        "Versions": _text(start.get("versions")),
        "tfmp": _text(start.get("tfmp")),
        "BLEU signature": _text(run.latest("eval").get("bleu_signature")),
        "Resumed at steps": "; ".join(f"{step:,}" for step in run.resumed_at()) or None,
        "Last logged": f"{datetime.fromtimestamp(logged, UTC):%Y-%m-%d %H:%M} UTC" if logged else None,
    }


def _summary(values: Sequence[float], pick: Callable[[Sequence[float]], float], form: str) -> str | None:
    return form.format(pick(values)) if values else None


def _device(start: Event) -> str | None:
    if isinstance(names := start.get("gpu_names"), list) and names:
        return ", ".join(f"{count} x {name}" for name, count in Counter(map(str, names)).items())
    return str(start.get("device") or "").upper() or None


def _text(value: Any) -> str | None:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(entry)}" for name, entry in value.items() if entry is not None)
    return None if value is None else str(value)
