#!/usr/bin/env python3
"""Translates a few MiB of demo sentences and then several times as much, and compares the peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tfmp.data.demo import demo_pairs

# The input is read a MiB at a time, so memory rises over the first two and should then stay level.
MEBIBYTES = (3, 12)
MOST_BYTES_A_LINE = 100  # less than keeping one translation of each line would take


def peak_bytes(model_dir: Path, lines: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="tfmp-memory-") as folder:
        source, output = Path(folder, "in"), Path(folder, "out")
        source.write_text("".join(lines), encoding="utf-8")
        command = [sys.executable, "-m", "tfmp", "translate", "--device", "cpu", "--model_dir", model_dir]
        with subprocess.Popen([*command, "--input", source, "--output", output]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status or output.read_bytes().count(b"\n") != len(lines):
            raise SystemExit(f"tfmp translate did not translate all {len(lines):,} lines.")
    print(f"{len(lines):,} lines: peak RSS {usage.ru_maxrss / 2**10:,.0f} MiB", flush=True)
    return usage.ru_maxrss * 2**10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", type=Path, help="a run of demo.yml")
    model_dir = parser.parse_args().model_dir
    sentences = [f"{source}\n" for source, _ in demo_pairs("test")]
    few, many = (sentences * (size * 2**20 // len("".join(sentences))) for size in MEBIBYTES)
    before, after = peak_bytes(model_dir, few), peak_bytes(model_dir, many)
    growth = (after - before) / (len(many) - len(few))
    holds = growth <= MOST_BYTES_A_LINE
    print(f"{'pass' if holds else 'FAIL'}: each further line takes at most {MOST_BYTES_A_LINE} bytes ({growth:.0f})")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
