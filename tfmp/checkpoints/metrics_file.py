"""`metrics.jsonl`: one event a line."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfmp.files import replacing, reporting_write_errors


def read_events(path: Path) -> list[dict[str, Any]]:
    return list(stream_events(path))


def stream_events(path: Path) -> Iterator[dict[str, Any]]:
    """Leaves out a line that a kill cut short, or that a live run is still writing."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and isinstance(event.get("step"), int) and "event" in event:
                yield event


def forget_after(path: Path, step: int, is_evaluation_due: bool = False) -> None:
    """Drops the events of what a resume will do again: the later steps, and perhaps this step's evaluation."""
    redone = (step, "eval") if is_evaluation_due else None
    events = (e for e in stream_events(path) if e["step"] <= step and (e["step"], e["event"]) != redone)
    with reporting_write_errors(path), replacing(path) as partial, partial.open("w", encoding="utf-8") as kept:
        kept.writelines(map(_line, events))


def append_event(path: Path, event: Mapping[str, Any]) -> None:
    with reporting_write_errors(path), path.open("a", encoding="utf-8") as stream:
        stream.write(_line(event))


def _line(event: Mapping[str, Any]) -> str:
    return json.dumps(_finite(event)) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
