"""One checkpoint: a folder with a safetensors file for each group of tensors, and a manifest."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tfmp.checkpoints.manifest import FORMAT, MANIFEST_NAME, Manifest
from tfmp.checkpoints.migrations import upgraded_manifest
from tfmp.errors import InputError
from tfmp.files import atomic_directory, digest_of, file_sha256
from tfmp.layers.lora import merged

Arrays = dict[str, np.ndarray]
BASE_FOLDER = "base"


class DamagedCheckpointError(InputError):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}. Restore it, or use another.")
        self.problem = problem


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    state: dict[str, Arrays]

    def base(self) -> Arrays:
        """The frozen weights, which the run holds once for all its checkpoints."""
        if (digest := self.manifest.base) is None:
            return {}
        # The checkpoints may lie behind a link, or this folder may be given by one.
        paths = [base_file(folder.parent.parent, digest) for folder in (self.folder.absolute(), self.folder.resolve())]
        path = next(filter(Path.exists, paths), paths[0])
        try:
            return _read_verified(self.folder, path, digest)
        except DamagedCheckpointError as error:  # and no other checkpoint would do better
            raise InputError(
                f"The frozen weights of {self.folder} belong in {path.parent}, where {error.problem}. Restore it."
            ) from error

    def trained_weights(self, raw: bool = False) -> Arrays:
        """The moving average where the run keeps one."""
        return self.state["weights" if raw or "ema" not in self.state else "ema"]

    def inference_weights(self, raw: bool = False) -> Arrays:
        """Those of a plain model, with any adapters merged."""
        weights, lora = self.base() | self.trained_weights(raw), self.manifest.lora
        return merged(weights, lora["alpha"] / lora["rank"]) if lora else weights


class Blocks(NamedTuple):
    """A float32 tensor that is never whole in memory."""

    shape: tuple[int, ...]
    rows: Iterable[np.ndarray]  # a few at a time


def base_file(run: Path, digest: str) -> Path:
    return run / BASE_FOLDER / f"{digest}.safetensors"


def write_blocks(tensors: Mapping[str, Blocks], path: Path) -> None:
    """By hand, since the safetensors library takes all tensors at once."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 4 * math.prod(tensor.shape)
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for rows in (rows for tensor in tensors.values() for rows in tensor.rows):
            file.write(np.ascontiguousarray(rows, "<f4").data)
        assert file.tell() == 8 + len(text) + end


def write_arrays(arrays: Arrays, path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def write_checkpoint(
    folder: Path, manifest: Manifest, state: Mapping[str, Any], write: Callable[[Any, Path], None] = write_arrays
) -> None:
    with atomic_directory(folder) as partial:
        files = {}
        for group, arrays in state.items():
            path = partial / f"{group}.safetensors"
            write(arrays, path)
            files[group] = file_sha256(path)
        content = manifest.model_copy(update={"files": files}).model_dump(mode="json")
        (partial / MANIFEST_NAME).write_text(json.dumps(content | {"digest": digest_of(content)}, indent=1))


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST_NAME).read_bytes())
        is_intact = content.pop("digest") == digest_of(content)
    except PermissionError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise DamagedCheckpointError(folder, f"{MANIFEST_NAME} is missing or unreadable") from error
    if isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise InputError(f"{folder} has format {content['format']}, from a newer tfmp. Upgrade tfmp to open it.")
    if not is_intact:
        raise DamagedCheckpointError(folder, f"{MANIFEST_NAME} was altered")
    return Manifest.model_validate(upgraded_manifest(content))


def read_checkpoint(folder: Path, groups: Collection[str] | None = None) -> Checkpoint:
    """Verifies every file that it reads. Groups that the checkpoint does not have are left out."""
    manifest = read_manifest(folder)

    def read(group: str) -> Arrays:
        return _read_verified(folder, folder / f"{group}.safetensors", manifest.files[group])

    wanted = [group for group in manifest.files if groups is None or group in groups]
    with ThreadPoolExecutor() as pool:
        return Checkpoint(folder, manifest, dict(zip(wanted, pool.map(read, wanted), strict=True)))


def _read_verified(folder: Path, path: Path, digest: str) -> Arrays:
    if not path.is_file():
        raise DamagedCheckpointError(folder, f"{path.name} is missing")
    try:
        with ThreadPoolExecutor(1) as loader:
            arrays = loader.submit(load_file, path)  # which takes about as long as the sum
            if file_sha256(path) != digest:
                raise DamagedCheckpointError(folder, f"{path.name} is truncated or altered")
            return arrays.result()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
