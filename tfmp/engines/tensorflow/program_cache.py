"""Keeps the programs that XLA compiles, so that the next process can load them."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import empty_pb2, message

from tfmp.files import cache_root, digest_of
from tfmp.logs import log

_FLAG = "--tf_xla_persistent_cache_directory"
LOWERED = ".lowered"  # tfmp's own entries, beside TensorFlow's
_MOST_PROGRAMS = 64
_ROOM_NEEDED = 2**30


def keep_programs(made_by: Sequence[object]) -> Path | None:
    """Before TensorFlow looks for devices. It knows a program by its text alone, so `made_by` names all else.

    TensorFlow fails the computation if it cannot read or write an entry, so both are made sure of first.
    Returns the folder, unless it is unusable or the user has chosen one.
    """
    theirs = os.environ.get("TF_XLA_FLAGS", "")
    if _FLAG in theirs:
        return None
    folder = cache_root() / "tensorflow" / digest_of([*made_by, theirs, os.environ.get("XLA_FLAGS")])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _tidy(folder)
        is_usable = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > _ROOM_NEEDED
    except OSError:
        is_usable = False
    if is_usable and "'" not in str(folder):
        os.environ["TF_XLA_FLAGS"] = f"{_FLAG}='{folder}' {theirs}".strip()
        return folder
    log.info(f"Compiled programs cannot be kept in {folder}, so each run compiles anew. TFMP_CACHE_DIR moves it.")
    return None


def _tidy(folder: Path) -> None:
    for suffix in (".pb", LOWERED):
        newest_first = sorted(folder.glob(f"*{suffix}"), key=lambda entry: -entry.stat().st_mtime)
        for rank, entry in enumerate(newest_first):
            if rank >= _MOST_PROGRAMS or (suffix == ".pb" and not _is_whole(entry.read_bytes())):
                entry.unlink(missing_ok=True)


def _is_whole(entry: bytes) -> bool:
    try:
        empty_pb2.Empty.FromString(entry)
    except message.DecodeError:
        return False
    return bool(entry)
