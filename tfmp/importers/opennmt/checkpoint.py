"""Finds and reads a TensorFlow checkpoint that OpenNMT-tf wrote."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfmp.checkpoints.store import Arrays
from tfmp.data.readers.opening import unreadable
from tfmp.engines import Runtime, open_engine
from tfmp.engines.opening import loaded_backend
from tfmp.errors import InputError
from tfmp.frameworks import import_framework


@dataclass(frozen=True)
class TheirCheckpoint:
    prefix: Path
    step: int
    variables: Arrays  # the model's alone, by their path within it


def newest_checkpoint(folder: Path) -> Path | None:
    """The one that OpenNMT-tf would load. Its record may hold another machine's path, so only the name counts."""
    record = folder / "checkpoint"
    try:
        text = record.read_text(errors="replace") if record.is_file() else ""
    except OSError as error:
        raise unreadable(record, error) from error
    if named := re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.+)"', text, re.MULTILINE):
        return folder / named[1]
    prefixes = [index.with_suffix("") for index in folder.glob("*ckpt-*.index")]
    return max(prefixes, key=_step_of, default=None)


def named_checkpoint(path: Path) -> Path:
    prefix = newest_checkpoint(path) if path.is_dir() else path.with_name(path.name.removesuffix(".index"))
    if prefix is None:
        raise InputError(f"{path} holds no checkpoint. Give --checkpoint_path one, such as run/ckpt-5000.")
    return prefix


def read_opennmt_checkpoint(prefix: Path) -> TheirCheckpoint:
    if not Path(f"{prefix}.index").is_file():
        raise InputError(f"{prefix}.index is missing. Restore it, or name another with --checkpoint_path.")
    if prefix.name.startswith("model"):
        raise InputError(f"{prefix} is from OpenNMT-tf 1. Load it once with OpenNMT-tf 2, which upgrades it.")
    step = _step_of(prefix)
    if loaded_backend() is None:
        open_engine(Runtime("tensorflow"))  # quietly, and without opening a GPU
    tf = import_framework("tensorflow", "tensorflow")
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        keys = (re.fullmatch(r"model/(.+)/\.ATTRIBUTES/VARIABLE_VALUE", k) for k in reader.get_variable_to_shape_map())
        variables = {
            key[1]: np.asarray(reader.get_tensor(key[0]), np.float32)
            for key in keys
            if key and ".OPTIMIZER_SLOT" not in key[1]
        }
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            f"The checkpoint {prefix} is damaged or incomplete ({str(error).strip()[:200]}). "
            "Restore its files, or name another with --checkpoint_path."
        ) from error
    for name, array in variables.items():
        if not np.isfinite(array).all():
            raise InputError(f"{prefix}: {name} is not finite. Name an earlier one with --checkpoint_path.")
    return TheirCheckpoint(prefix, step, variables)


def _step_of(prefix: Path) -> int:
    number = prefix.name.rpartition("-")[2]
    if not number.isdecimal():
        raise InputError(f"The name of the checkpoint {prefix} has no step. Give its files names like ckpt-5000.")
    return int(number)
