"""Compiles a launch to what XLA's PTX custom call takes. It needs no GPU, and keeps its results in the cache."""

import atexit
import functools
import gc
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tfmp.files import cache_root, digest_of, write_atomically
from tfmp.kernels.target import Target, ptx_call_config
from tfmp.kernels.triton.launch import Launch, Shaped

_POINTERS = {
    "bfloat16": "*bf16",
    "float16": "*fp16",
    "float32": "*fp32",
    "float8_e4m3fn": "*fp8e4nv",
    "float8_e5m2": "*fp8e5",
    "int32": "*i32",
    "uint32": "*u32",
    "uint8": "*u8",
}
_OPTIONS = ("num_warps", "num_stages")
_WARP = 32
_ALIGNED = [["tt.divisibility", 16]]  # as every buffer of XLA's is
_DYNAMIC_SHARED = re.compile(r"\.extern \.shared \.align \d+ \.b8 (\w+)\[\];")
_MOST_STATIC_SHARED_BYTES = 48 * 2**10


class Compiled(NamedTuple):
    ptx: str  # escaped for an MLIR string
    threads: int
    shared_bytes: int
    scratch_bytes: list[int]  # a program's, for each pointer that Triton appends to the kernel's own arguments


def custom_call(launch: Launch, target: Target) -> tuple[str, list[Shaped]]:
    """The call's config, and its outputs: the launch's, then Triton's scratch memory."""
    dtypes = (*(x.dtype.name for x in launch.inputs), *(output.dtype for output in launch.outputs))
    compiled = _compiled(launch.kernel, dtypes, tuple(launch.constants.items()), target)
    name = launch.kernel.__name__
    config = ptx_call_config(name, compiled.ptx, launch.programs, compiled.threads, compiled.shared_bytes)
    scratch = (Shaped((max(16, size * launch.programs),), "uint8") for size in compiled.scratch_bytes)
    return config, [*launch.outputs, *scratch]


@functools.cache
def _compiled(kernel: Any, dtypes: tuple[str, ...], constants: tuple[Any, ...], target: Target) -> Compiled:
    """Triton has a cache too, but takes a second to find its key."""
    key = digest_of([kernel.cache_key, dtypes, constants, target, triton.__version__, Path(__file__).read_text()])
    memo = cache_root() / "kernels" / f"{kernel.__name__}-{key}.json"
    with suppress(OSError, ValueError, TypeError):
        return Compiled(**json.loads(memo.read_text()))
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked, at length
    compiled = _compile(kernel, dtypes, dict(constants), target)
    write_atomically(memo, json.dumps(compiled._asdict()))
    return compiled


def _compile(kernel: Any, dtypes: tuple[str, ...], constants: dict[str, Any], target: Target) -> Compiled:
    options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
    options |= {"ptx_version": target.ptx_version, "enable_fp_fusion": True}  # not the default in every Triton
    pointers = iter(dtypes)
    signature = {name: "constexpr" if name in constants else _POINTERS[next(pointers)] for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants, {(n,): _ALIGNED for n in range(len(dtypes))})
    major, minor = target.capability
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache_root() / "triton")  # a job may have no home to write to
        result = triton.compile(source, GPUTarget("cuda", 10 * major + minor, _WARP), options)
    facts, ptx = result.metadata, _without_debug_information(result.asm["ptx"])
    shared_bytes = facts.shared
    if 0 < shared_bytes <= _MOST_STATIC_SHARED_BYTES and _DYNAMIC_SHARED.search(ptx):
        # For a kernel that asks for any at its launch, XLA gives up the L1 cache in favour of shared memory.
        ptx, shared_bytes = _DYNAMIC_SHARED.sub(rf".shared .align 1024 .b8 \1[{shared_bytes}];", ptx), 0
    arguments = ptx[ptx.index(".entry") :].partition(")")[0].count(".param")
    escaped = ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\0A")
    scratch_bytes = [facts.global_scratch_size, facts.profile_scratch_size][: arguments - len(dtypes)]
    return Compiled(escaped, facts.num_warps * _WARP, shared_bytes, scratch_bytes)


def _without_debug_information(ptx: str) -> str:
    """It is most of the text, which a step holds once for each launch, and it names this machine's paths."""
    code = re.split(r"^\s*\.(?:file|section)\s", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    lines = (" ".join(line.partition("//")[0].split()) for line in code.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith(".loc "))
