"""What a reader noticed and did not refuse. The token cache keeps it, so that every start can say it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tfmp.logs import log

_MOST_WARNINGS = 10  # of one corpus, which may have thousands of files
_collected: ContextVar[list[str] | None] = ContextVar("doubts", default=None)


def warn(warning: str) -> None:
    collected = _collected.get()
    if collected is None:
        log.warning(warning)
    elif warning not in collected and len(collected) <= _MOST_WARNINGS:
        collected.append(warning if len(collected) < _MOST_WARNINGS else "More of its files give such warnings.")


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """They are not logged, unless the reading fails: then they may explain why."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    except Exception:
        for warning in collected:
            log.warning(warning)
        raise
    finally:
        _collected.reset(token)
