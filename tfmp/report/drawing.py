"""Draws a chart as SVG. Only numbers go in: names and legends are the page's job."""

import io
import math
from collections.abc import Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from tfmp.report.charts import Chart, Series
from tfmp.report.history import History, field

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
_DASHES = {"solid": "-", "dashed": (0, (4, 2)), "dotted": (0, (1, 1.5)), "points": "-"}
_MUTED, _RULE = "#64748b", "#e2e8f0"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _MUTED,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.useoffset": False,
    "grid.color": _RULE,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
} | {f"axes.spines.{side}": False for side in ("left", "right", "top")}


def colour_of(run_number: int) -> str:
    return _COLOURS[run_number % len(_COLOURS)]


def draw(chart: Chart, runs: Sequence[History]) -> str:
    # From the defaults, so that the user's matplotlibrc changes nothing. The salt keeps charts' ids apart.
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": chart.title}]):
        figure = Figure(figsize=(4.3, 2.35))
        axes = figure.add_axes((0.125, 0.175, 0.845, 0.79))
        x_unit, x_label = _x_axis(chart, runs)
        for number, run in enumerate(runs):
            for series in chart.series:
                _plot(axes, run, series, chart.x, x_unit, colour_of(number))
            for step in run.resumed_at() if chart.x == "step" else ():
                axes.axvline(step, color=colour_of(number), linewidth=0.8, alpha=0.35)
        axes.set_xlabel(x_label)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=chart.x == "step"))
        if chart.x == "step":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _scale_y(axes, chart)
        svg = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _x_axis(chart: Chart, runs: Sequence[History]) -> tuple[int, str]:
    if chart.x == "step":
        return 1, "step"
    longest = max((seconds for run in runs for seconds in run.values("train", field(chart.x))), default=0)
    unit, name = (3600, "hours") if longest > 7200 else (60, "minutes") if longest > 180 else (1, "seconds")
    return unit, f"{name} of training"


def _plot(axes: Axes, run: History, series: Series, x_name: str, x_unit: int, colour: str) -> None:
    points = [(x, series.read(event)) for event in run.of(series.event) if (x := field(x_name)(event)) is not None]
    known = [False, *(y is not None for _, y in points), False]
    if not any(known):
        return
    # A null leaves a gap, and a value between two gaps would be invisible without a marker.
    marked = [
        series.style == "points" or not (before or after) for before, after in zip(known, known[2:], strict=False)
    ]
    axes.plot(
        [x / x_unit for x, _ in points],
        [math.nan if y is None else y for _, y in points],
        color=colour,
        linestyle=_DASHES[series.style],
        linewidth=1 if series.style == "points" else 1.6,
        marker="o",
        markevery=marked,
        markersize=4,
        markerfacecolor="white" if series.style == "points" else colour,
        clip_on=False,
    )


def _scale_y(axes: Axes, chart: Chart) -> None:
    highest = axes.dataLim.ymax
    if chart.scale == "log2":
        axes.set_yscale("log", base=2)
        axes.set_ylim(axes.dataLim.ymin / 2, highest * 2)
        return
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=chart.scale == "count"))
    if chart.scale == "share":
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    if chart.scale != "free":
        axes.set_ylim(0, 1.08 * highest if highest > 0 else 1)
    if highest >= 1000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
