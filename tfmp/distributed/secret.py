"""The secret by which a job's workers know each other. It lies in the run directory only while they join."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfmp.files import reporting_write_errors

_BYTES = 32


def secret_file(model_dir: Path, port: int) -> Path:
    return model_dir / f".secret-{port}"


@contextmanager
def new_secret(file: Path) -> Iterator[bytes]:
    secret = secrets.token_bytes(_BYTES)
    try:
        with reporting_write_errors(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)  # a killed job's
            file.touch(0o600, exist_ok=False)
            file.write_bytes(secret)
        yield secret
    finally:
        with suppress(OSError):
            file.unlink()


def read_secret(file: Path) -> bytes | None:
    """None until this machine sees all of it."""
    with suppress(OSError):
        # Listing the folder makes NFS forget that the file was not there a moment ago.
        if file in file.parent.iterdir() and len(secret := file.read_bytes()) == _BYTES:
            return secret
    return None
