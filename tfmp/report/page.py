"""Lays the report out. Every string from a run passes through `_text`, so none becomes markup."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources

from tfmp.report import facts
from tfmp.report.charts import CHARTS, Chart, Series
from tfmp.report.drawing import colour_of, draw
from tfmp.report.history import Event, History, records

# The browser then refuses every script and request, whatever the page holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_NOTE = (
    "Speeds are medians over the log lines since the last start, in real source plus target tokens. Training time "
    "leaves out compiling, saving and evaluating. Only the training loss includes label smoothing. "
    "A faint vertical line marks a resume."
)


def render(runs: Sequence[History]) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    measured = [chart for chart in CHARTS if _measured_series(chart, runs)]
    absent = ", ".join(chart.title for chart in CHARTS if chart not in measured)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>tfmp report: {_text(", ".join(run.name for run in runs))}</title>
<style>{style}</style>
</head>
<body>
<header><h1><b>tfmp</b> training report</h1>
{"".join(_headline(run, number) for number, run in enumerate(runs))}
</header>
<main>
<div class="charts">{"".join(_figure(chart, runs) for chart in measured)}</div>
<p class="note">{f"Not measured: {absent}. " if absent else ""}{_NOTE}</p>
<h2>Checks before training</h2>
{"".join(_checks(run, number) for number, run in enumerate(runs))}
<h2>Environment</h2>
{_environment(runs)}
<h2>Config</h2>
{"".join(_config(run, number) for number, run in enumerate(runs))}
</main>
</body>
</html>
"""


def _text(value: object) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return html.escape(str(value).encode(errors="backslashreplace").decode())


def _name(run: History, number: int) -> str:
    return f'<span class="run"><i style="background:{colour_of(number)}"></i>{_text(run.name)}</span>'


def _headline(run: History, number: int) -> str:
    tiles = "".join(
        f"<div><dt>{label}</dt>" + (f"<dd>{value}</dd>" if value else '<dd class="absent">not measured</dd>') + "</div>"
        for label, value in facts.headline(run).items()
    )
    return f"<section><p>{_name(run, number)} {_text(facts.progress(run))}</p><dl>{tiles}</dl></section>"


def _measured_series(chart: Chart, runs: Sequence[History]) -> list[Series]:
    return [series for series in chart.series if any(run.values(series.event, series.read) for run in runs)]


def _figure(chart: Chart, runs: Sequence[History]) -> str:
    keyed = _measured_series(chart, runs) if len(chart.series) > 1 else []
    keys = "".join(f'<span class="key {series.style}">{series.label}</span>' for series in keyed)
    unit = f" <small>{chart.unit}</small>" if chart.unit else ""
    return f"<figure><figcaption><h3>{chart.title}{unit}</h3>{keys}</figcaption>{draw(chart, runs)}</figure>"


def _checks(run: History, number: int) -> str:
    rows = [_verdict(check) for check in records(run.latest("start"), "checks")]
    none = '<p class="note">None recorded. Training checks only a GPU, and not with --nocheck.</p>'
    return f'<div class="card"><h3>{_name(run, number)}</h3>{_table(rows) if rows else none}</div>'


def _verdict(check: Event) -> str:
    status = _text(check.get("status"))
    remedy = f"<br><b>Remedy:</b> {_text(check['remedy'])}" if check.get("remedy") else ""
    return (
        f'<td class="status"><span data-status="{status}">{status}</span></td><th>{_text(check.get("name"))}</th>'
        f"<td>{_text(check.get('detail'))}{remedy}</td>"
    )


def _environment(runs: Sequence[History]) -> str:
    columns = [facts.environment(run) for run in runs]
    names = "<th></th>" + "".join(f"<td>{_name(run, number)}</td>" for number, run in enumerate(runs))
    rows = [
        f"<th>{label}</th>" + "".join(f"<td>{_text(column[label] or '-')}</td>" for column in columns)
        for label in columns[0]
        if any(column[label] for column in columns)
    ]
    return f'<div class="card">{_table([names, *rows])}</div>'


def _config(run: History, number: int) -> str:
    text = _text(run.config_text or "This run has no config.yml.")
    return f'<details class="card"><summary>{_name(run, number)}</summary><pre>{text}</pre></details>'


def _table(rows: Iterable[str]) -> str:
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
