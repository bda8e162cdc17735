"""Reads the weights in a model's folder, as float32."""

from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets NumPy, and so safetensors, read bfloat16)
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tfmp.checkpoints.store import Arrays
from tfmp.errors import InputError
from tfmp.models.huggingface import HuggingFaceFile, read_json

_EXACT_IN_FLOAT32 = ("float32", "float16", "bfloat16")
_POINTER = b"version https://git-lfs"


class _Index(HuggingFaceFile):
    weight_map: dict[str, str]


def read_hf_weights(folder: Path) -> Arrays:
    readers: dict[str, Callable[[Path], Arrays]] = {
        "model.safetensors": _read_safetensors,
        "pytorch_model.bin": _read_pickle,
    }
    for name, read in readers.items():
        if paths := _files_of(folder, name):
            return {key: value for path in paths for key, value in read(_whole(path)).items()}
    raise InputError(
        f"{folder} has neither {' nor '.join(readers)}. "
        "Load the model in `transformers`, and save it with `save_pretrained`."
    )


def _files_of(folder: Path, name: str) -> list[Path]:
    if (folder / name).exists():
        return [folder / name]
    if not (index := folder / f"{name}.index.json").exists():
        return []
    shards = sorted(set(read_json(index, _Index).weight_map.values()))
    if lacking := [shard for shard in shards if Path(shard).name != shard or not (folder / shard).is_file()]:
        raise InputError(f"{index} names {lacking[0]!r}, which is no file in that folder. Download the model again.")
    return [folder / shard for shard in shards]


def _whole(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise InputError(f"{path} is only Git LFS's pointer to the weights. Run `git lfs pull` in {path.parent}.")
    return path


def _read_safetensors(path: Path) -> Arrays:
    try:
        weights = load_file(path)
    except (SafetensorError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot read the weights in {path} ({error}). Download it again, or choose a model that is not quantised."
        ) from error
    for name, weight in weights.items():
        _require_exact(path, name, weight.dtype.name)
    return {name: weight.astype(np.float32, copy=False) for name, weight in weights.items()}


def _read_pickle(path: Path) -> Arrays:
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"{path} is in PyTorch's pickled format, and reading it needs PyTorch. "
            "Install it with `pip install '.[pickle]'` in a clone of tfmp, or `pip install 'torch>=2.6'`."
        ) from error
    if torch.__version__ < "2.6":  # which PyTorch compares as a version
        raise InputError(
            f"The weights-only loader of PyTorch {torch.__version__} can be made to run a file's code. "
            "Upgrade with `pip install 'torch>=2.6'`."
        )
    try:
        weights = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a pickle can fail in any way
        raise InputError(
            f"{path} is damaged, or holds more than plain weights, and tfmp runs no code from a model. "
            "Download it again, or convert it to safetensors if you trust it."
        ) from error
    for name, weight in weights.items():
        _require_exact(path, name, str(getattr(weight, "dtype", type(weight).__name__)).removeprefix("torch."))
    return {name: weight.detach().float().numpy() for name, weight in weights.items()}


def _require_exact(path: Path, name: str, dtype: str) -> None:
    if dtype not in _EXACT_IN_FLOAT32:
        raise InputError(f"{path} holds {name} as {dtype}. Save the model in one of {', '.join(_EXACT_IN_FLOAT32)}.")
