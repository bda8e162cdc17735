"""Lays the report out. Every string from a run passes through `_text`, so none becomes markup."""

import html
from collections.abc import Callable, Iterable, Sequence
from importlib import resources

from tfmp.logs import format_duration
from tfmp.report import facts
from tfmp.report.charts import Chart, Series, charts_for
from tfmp.report.drawing import colour_of, draw
from tfmp.report.history import Event, History, named_sets, of_set, records
from tfmp.report.ranking import Place, differing_settings, rank

# The browser then refuses every script and request, whatever the page holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_EVALUATIONS = 100
_NOTE = (
    "Speeds are medians over the log lines since the last start. Training time leaves out compiling, saving and "
    "evaluating. A faint vertical line marks a resume."
)
_TEXT_NOTE = " Tokens are real source plus target tokens. Only the training loss includes label smoothing."


def render(runs: Sequence[History]) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    charts = charts_for(runs)
    measured = [chart for chart in charts if _measured_series(chart, runs)]
    absent = ", ".join(chart.title for chart in charts if chart not in measured)
    note = _NOTE + ("" if all(run.is_keras for run in runs) else _TEXT_NOTE)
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
{_comparison(runs) if len(runs) > 1 else ""}
<div class="charts">{"".join(_figure(chart, runs) for chart in measured)}</div>
<p class="note">{f"Not measured: {_text(absent)}. " if absent else ""}{note}</p>
{_section("Evaluation sets", _scores, runs)}
{_section("Sample translations", _samples, runs)}
<h2>Checks before training</h2>
{"".join(_checks(run, number) for number, run in enumerate(runs))}
<h2>Environment</h2>
{_environment(runs)}
{_config(runs[0]) if len(runs) == 1 else ""}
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
        f"<div><dt>{_text(label)}</dt>"
        + (f"<dd>{value}</dd>" if value else '<dd class="absent">not measured</dd>')
        + "</div>"
        for label, value in facts.headline(run).items()
    )
    return f"<section><p>{_name(run, number)} {_text(facts.progress(run))}</p><dl>{tiles}</dl></section>"


def _comparison(runs: Sequence[History]) -> str:
    return (
        f'<div class="comparison"><h2>Ranking</h2>{_ranking(runs)}<h2>Settings that differ</h2>{_settings(runs)}</div>'
    )


def _ranking(runs: Sequence[History]) -> str:
    ranking = rank(runs)
    notes = "".join(f'<p class="caution">{_text(note)}</p>' for note in ranking.notes)
    unscored = ", ".join(_name(runs[number], number) for number in ranking.unscored)
    absent = f'<p class="note">Not ranked, for want of an evaluation: {unscored}. Train with --with_eval.</p>'
    return notes + "".join(_places(runs, group) for group in ranking.groups) + (absent if unscored else "")


def _places(runs: Sequence[History], places: Sequence[Place]) -> str:
    first = runs[places[0].run_number]
    title = f"best {facts.metric_title(first)} ({'lower' if first.is_lower_better else 'higher'} is better)"
    labels = ("rank", "run", title, "at step", "training time to get there", f"{first.speed_unit}/s")
    rows = ["".join(f"<th>{_text(label)}</th>" for label in labels)]
    for place in places:
        run, score = runs[place.run_number], place.score
        cells = (
            place.rank if len(places) > 1 else "-",
            _name(run, place.run_number),
            facts.score_text(run, score.value, decimals=2),
            f"{score.step:,}",
            format_duration(score.seconds) if score.seconds else "-",
            facts.speed(run) or "-",
        )
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    return f'<div class="card ranking">{_table(rows)}</div>'


def _settings(runs: Sequence[History]) -> str:
    rows = [
        f"<th>{_text(key)}</th>" + "".join(f"<td>{_text('-' if value is None else value)}</td>" for value in values)
        for key, values in differing_settings(runs).items()
    ]
    unread = ", ".join(_name(run, number) for number, run in enumerate(runs) if run.settings is None)
    note = f'<p class="note">Not compared, for want of a readable config.yml: {unread}.</p>' if unread else ""
    return f'<div class="card">{_table([_names(runs), *rows]) if rows else "<p>None.</p>"}</div>{note}'


def _names(runs: Sequence[History]) -> str:
    return "<th></th>" + "".join(f"<td>{_name(run, number)}</td>" for number, run in enumerate(runs))


def _measured_series(chart: Chart, runs: Sequence[History]) -> list[Series]:
    return [series for series in chart.series if any(run.values(series.event, series.read) for run in runs)]


def _figure(chart: Chart, runs: Sequence[History]) -> str:
    keyed = _measured_series(chart, runs) if len(chart.series) > 1 else []
    keys = "".join(f'<span class="key {series.style}">{series.label}</span>' for series in keyed)
    unit = f" <small>{chart.unit}</small>" if chart.unit else ""
    return f"<figure><figcaption><h3>{_text(chart.title)}{unit}</h3>{keys}</figcaption>{draw(chart, runs)}</figure>"


def _section(title: str, gpu: Callable[[History], str], runs: Sequence[History]) -> str:
    """Left out where no run has anything for it."""
    gpus = [
        f'<div class="card"><h3>{_name(run, n)}</h3>{text}</div>' for n, run in enumerate(runs) if (text := gpu(run))
    ]
    return f"<h2>{title}</h2>{''.join(gpus)}" if gpus else ""


def _scores(run: History) -> str:
    """A row for each evaluation and a column for each named set, with the change since step 0."""
    names, events = run.set_names(), _spread(run.of("eval"))
    start = next((event for event in events if event["step"] == 0), {})

    def cell(event: Event, name: str) -> str:
        scores = []
        for key, label, digits in (("bleu", "BLEU", 1), ("loss", "loss", 3)):
            now, before = (of_set(name, key)(each) for each in (event, start))
            if now is not None:
                change = "" if before is None or event is start else f" ({now - before:+.{digits}f})"
                scores.append(f"{label} {now:.{digits}f}{change}")
        return f"<td>{', '.join(scores) or '-'}</td>"

    header = "<th></th>" + "".join(f"<th>{_text(name)}</th>" for name in names)
    rows = [f"<th>step {event['step']:,}</th>" + "".join(cell(event, name) for name in names) for event in events]
    return _table([header, *rows]) if names else ""


def _samples(run: History) -> str:
    """Each sentence once, and under it its translation at each evaluation."""
    rows_by_sample: dict[tuple[str, ...], list[str]] = {}
    for event in _spread(run.of("eval")):
        for name, results in (named_sets(event) or {"": event}).items():
            for sample in records(results, "samples"):
                key = (name, _text(sample.get("source")), _text(sample.get("reference")))
                rows_by_sample.setdefault(key, []).append(
                    f'<th>step {event["step"]:,}</th><td dir="auto">{_text(sample.get("translation"))}</td>'
                )
    return "".join(
        f'<details><summary dir="auto">{f"<b>{_text(name)}:</b> " if name else ""}{source}</summary>'
        + _table([f'<th>reference</th><td dir="auto">{reference}</td>', *rows])
        + "</details>"
        for (name, source, reference), rows in rows_by_sample.items()
    ).replace("<details>", "<details open>", 1)


def _spread(events: list[Event]) -> list[Event]:
    """Of very many, some that are evenly spaced, and the last."""
    return [*events[: -1 : len(events) // _MOST_EVALUATIONS + 1], *events[-1:]]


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
    rows = [
        f"<th>{label}</th>" + "".join(f"<td>{_text(column[label] or '-')}</td>" for column in columns)
        for label in columns[0]
        if any(column[label] for column in columns)
    ]
    return f'<div class="card">{_table([_names(runs), *rows])}</div>'


def _config(run: History) -> str:
    text = _text(run.config_text or "This run has no config.yml.")
    return f'<h2>Config</h2><details class="card"><summary>{_name(run, 0)}</summary><pre>{text}</pre></details>'


def _table(rows: Iterable[str]) -> str:
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
