#!/usr/bin/env python3
"""Times what a user waits for, from launch and from empty caches: tfmp's, Triton's and the driver's.

    time_waits.py train FLAGS...        the first step, each evaluation and each save
    time_waits.py translate FLAGS...    the whole command, three times

The flags are the command's own. Each line of its log is shown with the seconds since launch.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tfmp.checkpoints.metrics_file import read_events


def timed_log(arguments: list[str], scratch: Path) -> dict[str, float]:
    """When each line first came. The empty one is the exit."""
    caches = {name: str(scratch / name) for name in ("TFMP_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    began, times = time.perf_counter(), dict[str, float]()
    command = [sys.executable, "-m", "tfmp", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | caches) as process:
        for line in process.stderr or ():
            times.setdefault(line, now := time.perf_counter() - began)
            print(f"{now:6.1f} {line}", end="", file=sys.stderr)
    if process.returncode:
        sys.exit(process.returncode)
    return times | {"": time.perf_counter() - began}


def time_training(flags: list[str], scratch: Path) -> None:
    times = timed_log(["train", *flags, f"--model_dir={scratch / 'run'}"], scratch)
    print(f"First step: {next(at for line, at in times.items() if 'Compiled and ran' in line):.1f} s after launch")
    for event in read_events(scratch / "run" / "metrics.jsonl"):
        if key := {"eval": "seconds", "checkpoint": "stall_seconds"}.get(event["event"]):
            print(f"{event['event']} at step {event['step']:,} held training up for {event[key]:.1f} s")


def time_translating(flags: list[str], scratch: Path) -> None:
    for turn in ("First", "Second", "Third"):
        print(f"{turn} time: {timed_log(['translate', *flags, f'--output={scratch / turn}'], scratch)['']:.1f} s")


if __name__ == "__main__":
    timers = {"train": time_training, "translate": time_translating}
    if len(sys.argv) < 2 or sys.argv[1] not in timers:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        timers[sys.argv[1]](sys.argv[2:], Path(folder))
