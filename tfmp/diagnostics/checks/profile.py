"""Sums a profiler trace by kernel, and pairs XLA's own kernels with what their HLO says."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tfmp.engines.base import Engine
from tfmp.engines.facts import KernelRun

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)$")
_OPAQUE = ("custom-call", "convolution", "while", "call", "conditional")


@dataclass(frozen=True)
class Kernel:
    name: str
    seconds: float
    runs: int
    # From the HLO: "none" for no dot; else how it multiplies, such as "bf16", "tf32" or "f32"; None if unknown.
    hlo_dot: str | None = None


@dataclass(frozen=True)
class Profile:
    kernels: list[Kernel] = field(default_factory=list)  # longest first
    idle_seconds: float = 0.0


def profile(engine: Engine, work: Callable[[], object], hlo: str) -> Profile:
    """`work` must wait for the device before it returns."""
    with tempfile.TemporaryDirectory(prefix="tfmp-trace-") as folder:
        with engine.tracing(Path(folder)):
            work()
        runs = [run for file in Path(folder).rglob("*.xplane.pb") for run in engine.read_trace(file)]
    return summarize(runs, hlo)


def summarize(runs: Sequence[KernelRun], hlo: str) -> Profile:
    durations = defaultdict(list)
    for run in runs:
        durations[run.name].append(run.duration_ns / 1e9)
    dots = dots_by_kernel(hlo)
    kernels = [Kernel(name, sum(seconds), len(seconds), dots.get(name)) for name, seconds in durations.items()]
    idle = sum(_idle_seconds([run for run in runs if run.device == device]) for device in {r.device for r in runs})
    return Profile(sorted(kernels, key=lambda kernel: -kernel.seconds), idle)


def _idle_seconds(runs: list[KernelRun]) -> float:
    """The gaps between the first kernel and the last. Copies do not count as work."""
    idle, busy_until = 0.0, None
    for run in sorted(runs, key=lambda run: run.start_ns):
        if busy_until is not None:
            idle += max(0.0, run.start_ns - busy_until)
        busy_until = max(busy_until or 0.0, run.start_ns + run.duration_ns)
    return idle / 1e9


def dots_by_kernel(hlo: str) -> dict[str, str]:
    """For one program or several. A name that two of them use for unlike work stays unknown."""
    kinds = defaultdict(set)
    for module in re.split(r"^(?=HloModule )", hlo, flags=re.MULTILINE):
        for name, dot in _dots_in_module(module).items():
            kinds[name].add(dot)
    return {name: dots.pop() for name, dots in kinds.items() if len(dots) == 1}


def _dots_in_module(hlo: str) -> dict[str, str]:
    """XLA names a kernel after its instruction, with `_` for `.` and `-`."""
    computations: dict[str, list[re.Match[str]]] = {}
    current: list[re.Match[str]] = []
    for line in hlo.splitlines():
        if start := _COMPUTATION.match(line):
            current = computations.setdefault(start[1], [])
        elif instruction := _INSTRUCTION.match(line):
            current.append(instruction)
    dtypes = {each[1]: each[2].split("[")[0] for instructions in computations.values() for each in instructions}

    def dot_in(instruction: re.Match[str]) -> str | None:
        opcode, rest = instruction[3], instruction[4]
        if opcode in ("dot", "scaled-dot"):
            operand = re.search(r"%([\w.-]+)", rest) or re.match(r"([\w.-]+)", rest)
            return _multiplies_as(dtypes.get(operand[1]) if operand else None, rest)
        if opcode == "fusion" and (called := re.search(r"calls=%?([\w.-]+)", rest)):
            found = {dot_in(inner) for inner in computations.get(called[1], ())} - {"none"}
            if found and "kind=kCustom" not in rest:
                return "scalar"  # XLA's loop emitters multiply on ordinary cores
            return "none" if not found else found.pop() if len(found) == 1 else None
        return None if opcode in _OPAQUE else "none"

    return {
        re.sub(r"[.-]", "_", instruction[1]): dot
        for instructions in computations.values()
        for instruction in instructions
        if (dot := dot_in(instruction))
    }


def _multiplies_as(dtype: str | None, attributes: str) -> str | None:
    if dtype != "f32":
        return dtype
    if algorithm := re.search(r"algorithm=dot_([a-z0-9]+)_", attributes):
        return algorithm[1]
    return "f32" if "highest" in attributes else "tf32"
