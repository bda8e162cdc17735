"""Results that take seconds to work out, kept in the cache so that a restart does not pay again."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfmp.files import cache_root, digest_of, write_atomically


def remembered(kind: str, key: object, work_out: Callable[[], Any]) -> Any:
    return remembered_in(cache_root() / kind / f"{digest_of(key)}.json", work_out)


def remembered_in(path: Path, work_out: Callable[[], Any]) -> Any:
    with suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads(path.read_text())
        if checksum == digest_of(value):
            return value
    value = work_out()
    write_atomically(path, json.dumps([value, digest_of(value)]))
    return value
