"""What the races share: processes that may compile side by side, and are timed one at a time."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

COMPILING_STEPS, WINDOWS = 5, 3
SHARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_COMPILED = "Compiled and ran"  # as tfmp's log has it
Windows = list[dict[str, Any]]  # as the `train` events of metrics.jsonl


def time_as_peer(run: Callable[[int], None], steps: int, tokens_a_step: int, peak_memory: Callable[[], Any]) -> None:
    """In a peer's process. `run` takes that many steps, and waits for the device."""
    run(COMPILING_STEPS)
    print(_COMPILED, flush=True)
    rates = []
    for _ in range(1 + WINDOWS):
        began = time.perf_counter()
        run(steps)
        rates.append(tokens_a_step * steps / (time.perf_counter() - began))
    print(json.dumps({"windows": [{"tokens_per_s": x, "peak_memory": peak_memory()} for x in rates]}), flush=True)


class Contender:
    """A peer's process, held still from the end of its first step until its turn. Its first window is warm-up."""

    def __init__(self, command: Sequence[object]) -> None:
        self._command = command
        self._process: subprocess.Popen[str]

    def start(self, environment: Mapping[str, str]) -> "Contender":
        self._process = subprocess.Popen(
            list(map(str, self._command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
        )
        return self

    def compile(self) -> None:
        self._relay_until(_COMPILED)
        self._process.send_signal(signal.SIGSTOP)

    def timed_windows(self) -> Windows:
        self._process.send_signal(signal.SIGCONT)
        windows = self._windows()
        self.close()
        return windows[1:]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _windows(self) -> Windows:
        return json.loads(self._relay_until('^{"windows"'))["windows"]

    def _relay_until(self, pattern: str) -> str:
        for line in self._process.stdout or ():
            print(line, end="", file=sys.stderr)
            if re.search(pattern, line):
                return line
        sys.exit(f"A contender ended early: {self._command!r}")


class Tfmp(Contender):
    def __init__(self, flags: Sequence[object], settings: Sequence[str], steps: int) -> None:
        self._folder, self._last_step = tempfile.TemporaryDirectory(), (WINDOWS + 1) * steps
        settings = [f"train.max_steps={self._last_step}", f"train.log_every={steps}", *settings]
        command = [sys.executable, "-m", "tfmp", "train", *flags, "--nobaseline", "--nocheck"]
        super().__init__([*command, "--model_dir", self._folder.name, *(f"--set={each}" for each in settings)])

    def close(self) -> None:
        super().close()
        self._folder.cleanup()

    def _windows(self) -> Windows:
        from tfmp.checkpoints.metrics_file import read_events  # a peer's Python may not have tfmp

        run = Path(self._folder.name)
        self._relay_until(rf"step {self._last_step:,} \|")
        windows = [event for event in read_events(run / "metrics.jsonl") if event["event"] == "train"]
        if base := _size(run, "base/*"):  # otherwise the last checkpoint is of no interest
            self._relay_until("Saved checkpoints")
            windows[-1]["checkpoint_share"] = _size(run, "checkpoints/*/*") / base
        return windows


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def race(contenders: Mapping[str, Contender], peer: str, side_by_side: bool) -> Iterator[tuple[str, str]]:
    """Each one's name and result. Those that come after the peer are set against it."""
    results = {}
    for heat in [list(contenders)] if side_by_side else [[name] for name in contenders]:
        with ThreadPoolExecutor(len(heat)) as pool, ExitStack() as running:
            environment = os.environ | (SHARING if side_by_side else {})
            started = [running.enter_context(closing(contenders[name].start(environment))) for name in heat]
            list(pool.map(Contender.compile, started))
            for name in heat:
                results[name] = contenders[name].timed_windows()
                yield name, _describe(results[name], results.get(peer))


def _describe(windows: Windows, peer: Windows | None) -> str:
    rates, last = [window["tokens_per_s"] for window in windows], windows[-1]
    parts = [f"{statistics.median(rates):9,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f})"]
    if peer:
        parts.append(f"{statistics.median(rates) / statistics.median(w['tokens_per_s'] for w in peer):.2f}x the peer")
    if busy := [gpu["utilization"] for w in windows for gpu in w.get("gpus") or () if gpu["utilization"] is not None]:
        parts.append(f"GPU {statistics.fmean(busy):.1%} busy")
    if "padding" in last:
        parts.append(f"{statistics.fmean(window['padding'] for window in windows):.1%} padding")
    if last["peak_memory"]:
        parts.append(f"{last['peak_memory'] / 2**30:.1f} GiB")
    if "checkpoint_share" in last:
        parts.append(f"a checkpoint is {last['checkpoint_share']:.2%} of the base")
    return ", ".join(parts)
