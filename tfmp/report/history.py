"""What a run has logged so far, as series of numbers."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tfmp.checkpoints.metrics_file import stream_events
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.stored_settings import stored_settings
from tfmp.errors import InputError

Event = dict[str, Any]
Reading = Callable[[Event], float | None]
_MOST_LOG_LINES = 10_000  # of a run; a chart is a few hundred pixels wide


@dataclass(frozen=True)
class History:
    name: str
    events: list[Event]
    config_text: str | None
    lines_a_point: int = 1  # how many of a long run's log lines each `train` event stands for
    judged_by: str | None = None  # a digest of the metric and the evaluation set
    tokenizer: str | None = None  # a digest

    @cached_property
    def settings(self) -> dict[str, Any] | None:
        return stored_settings(self.config_text or "")

    @cached_property
    def is_keras(self) -> bool:
        """Whether it trains a user's own Keras model."""
        return self.latest("start").get("task") == "keras"

    @property
    def speed_unit(self) -> str:
        return "examples" if self.is_keras else "tokens"

    @cached_property
    def eval_metric(self) -> str:
        return str(self.latest("start").get("eval_metric") or (self.settings or {}).get("train.eval_metric") or "bleu")

    @cached_property
    def is_lower_better(self) -> bool:
        mode = self.latest("start").get("eval_mode")
        return mode == "min" if mode else self.eval_metric == "loss"

    def of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def latest(self, kind: str) -> Event:
        return next(reversed(self.of(kind)), {})

    def values(self, kind: str, read: Reading) -> list[float]:
        return [value for event in self.of(kind) if (value := read(event)) is not None]

    def set_names(self) -> list[str]:
        return list(dict.fromkeys(name for event in self.of("eval") for name in named_sets(event)))

    def metric_names(self) -> list[str]:
        """Those that a Keras model was compiled with."""
        return list(dict.fromkeys(name for event in self.events for name in _compiled_metrics(event) if name != "loss"))

    def resumed_at(self) -> list[int]:
        return sorted({event["step"] for event in self.of("start") if event["step"]})

    def since_last_start(self) -> "History":
        """A resume may change the precision or the GPUs, so speeds from before it are not comparable."""
        starts = [index for index, event in enumerate(self.events) if event["event"] == "start"]
        return History(self.name, self.events[max(starts, default=0) :], self.config_text)


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Takes no lock, so the runs may be in progress. Runs go by their folders' names, where those differ."""
    names = [folder.resolve().name for folder in folders]
    return [
        _read(RunDirectory.existing(folder), name if names.count(name) == 1 else str(folder))
        for folder, name in zip(folders, names, strict=True)
    ]


def _read(run: RunDirectory, name: str) -> History:
    try:
        config_text = run.config_file.read_text("utf-8", "replace") if run.config_file.exists() else None
        lines = sum(event["event"] == "train" for event in stream_events(run.metrics_file))
        group = max(1, math.ceil(lines / _MOST_LOG_LINES))
        events = list(_thinned(stream_events(run.metrics_file), group))
        return History(name, events, config_text, group, *_digests(run))
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Make it a file that you can read."
        ) from error


def _digests(run: RunDirectory) -> tuple[str | None, str | None]:
    with suppress(InputError):  # the ranking then says that it cannot tell
        if manifest := run.newest_manifest():
            return manifest.progress.selection.judged_by, manifest.tokenizer
    return None, None


def _thinned(events: Iterable[Event], group: int) -> Iterator[Event]:
    """The last of every `group` log lines, which takes over the others' skipped steps and their highest peaks."""
    waiting: list[Event] = []
    for event in events:
        if waiting and (len(waiting) == group or event["event"] == "start"):
            yield _merged(waiting)
            waiting = []
        if event["event"] == "train":
            waiting.append(event)
        elif event["event"] != "checkpoint" or group == 1:
            yield event
    if waiting:
        yield _merged(waiting)


def _merged(events: list[Event]) -> Event:
    merged = events[-1]
    for name, combine in (("skipped_steps", sum), ("grad_norm", max), ("peak_memory", max)):
        if values := [value for event in events if (value := field(name)(event)) is not None]:
            merged[name] = combine(values)
    return merged


def field(name: str) -> Reading:
    def read(event: Event) -> float | None:
        value = event.get(name)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    return read


def metric(name: str) -> Reading:
    """One that a Keras model was compiled with, or else one of tfmp's own."""
    return lambda event: field(name)(compiled if name in (compiled := _compiled_metrics(event)) else event)


def _compiled_metrics(event: Event) -> Event:
    return metrics if isinstance(metrics := event.get("metrics"), dict) else {}


def named_sets(event: Event) -> dict[str, Event]:
    sets = event.get("sets")
    return {name: each for name, each in sets.items() if isinstance(each, dict)} if isinstance(sets, dict) else {}


def of_set(set_name: str, name: str) -> Reading:
    return lambda event: field(name)(named_sets(event).get(set_name, {}))


def mean_over_gpus(name: str) -> Reading:
    def read(event: Event) -> float | None:
        values = [value for gpu in records(event, "gpus") if (value := field(name)(gpu)) is not None]
        return statistics.fmean(values) if values else None

    return read


def in_fp32(name: str) -> Reading:
    """A speed's baseline that was in force for this window, which a resume may have changed."""

    def read(event: Event) -> float | None:
        speed, speedup = field(name)(event), field("speedup_vs_fp32")(event)
        return speed / speedup if speed and speedup else None

    return read


def records(event: Event, name: str) -> list[Event]:
    entries = event.get(name)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
