"""Lists the weights in a model's folder, each of which can then be read as float32."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it lets NumPy, and so safetensors, read bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from tfmp.errors import InputError
from tfmp.models.huggingface import HuggingFaceFile, Stored, StoredTensor, read_json

_EXACT_IN_FLOAT32 = ("float32", "float16", "bfloat16")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I8": "int8", "U8": "uint8"}
_POINTER = b"version https://git-lfs"


class _Index(HuggingFaceFile):
    weight_map: dict[str, str]


def read_hf_weights(folder: Path) -> Stored:
    readers: dict[str, Callable[[Path], Stored]] = {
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


def _read_safetensors(path: Path) -> Stored:
    def read(name: str, rows: slice) -> np.ndarray:
        with safe_open(path, "np") as file:  # each time, since the pages of an open file count as memory
            return file.get_slice(name)[rows].astype(np.float32, copy=False)

    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            kinds = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    except SafetensorError as error:
        raise InputError(
            f"Cannot read the weights in {path} ({error}). Download it again, or choose a model that is not quantised."
        ) from error
    for name, (_, dtype) in kinds.items():
        _require_exact(path, name, _DTYPES.get(dtype, dtype))
    return {name: StoredTensor(shape, functools.partial(read, name)) for name, (shape, _) in kinds.items()}


def _read_pickle(path: Path) -> Stored:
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
        weights = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # a pickle can fail in any way
        raise InputError(
            f"{path} is damaged, or holds more than plain weights, and tfmp runs no code from a model. "
            "Download it again, or convert it to safetensors if you trust it."
        ) from error
    for name, weight in weights.items():
        _require_exact(path, name, str(getattr(weight, "dtype", type(weight).__name__)).removeprefix("torch."))

    def read(weight: Any, rows: slice) -> np.ndarray:
        return weight[rows].detach().float().numpy()

    return {name: StoredTensor(tuple(x.shape), functools.partial(read, x)) for name, x in weights.items()}


def _require_exact(path: Path, name: str, dtype: str) -> None:
    if dtype not in _EXACT_IN_FLOAT32:
        raise InputError(f"{path} holds {name} as {dtype}. Save the model in one of {', '.join(_EXACT_IN_FLOAT32)}.")
