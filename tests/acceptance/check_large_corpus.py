#!/usr/bin/env python3
"""Times `tfmp prepare` with all filters on a corpus of WMT14's size and on a tenth of it, then training's start.

The corpora are a given pair of files, repeated and varied. They need about 2 GB in TMPDIR, and are deleted.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tfmp.data.readers.two_files import read_two_files

MOST_BYTES = 2 * 2**30
MOST_SECONDS = 15 * 60
MOST_GROWTH = 12  # in CPU time, for ten times the pairs
MOST_START_SECONDS = 60
# The model is tiny so that the time to start is the data's, and not a large model's on a CPU.
CONFIG = """
device: cpu
data:
  train: [{source: train.source, target: train.target}]
  eval: {source: eval.source, target: eval.target}
  vocab_size: 32768
  filters: {duplicates: true, copies: true, length_ratio: 3, eval_overlap: true}
model: {encoder_layers: 1, decoder_layers: 1, hidden_size: 16, ffn_size: 16, heads: 2}
train: {batch_tokens: 256, max_steps: 1}
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} s of CPU, peak RSS {self.peak_bytes / 2**30:.2f} GiB"


def write_corpus(pairs: list[tuple[str, str]], count: int, folder: Path) -> None:
    """Every sentence gets a made-up word, so that new words keep coming, as they do in real text."""
    generator = random.Random(0)
    with (
        (folder / "train.source").open("w", encoding="utf-8") as source,
        (folder / "train.target").open("w", encoding="utf-8") as target,
    ):
        for number in range(count):
            ending = "".join(generator.choices(string.ascii_lowercase, k=2))
            for stream, sentence in zip((source, target), pairs[number % len(pairs)], strict=True):
                words = sentence.split(" ")
                words[generator.randrange(len(words))] += ending
                stream.write(" ".join(words) + "\n")


def run_tfmp(folder: Path, *arguments: str) -> tuple[Cost, str]:
    command = [sys.executable, "-m", "tfmp", *arguments, "--config", str(folder / "config.yml")]
    environment = os.environ | {"TFMP_CACHE_DIR": str(folder / "cache")}
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"tfmp {arguments[0]} failed with exit code {os.waitstatus_to_exitcode(status)}.")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024), printed


def measure(pairs: list[tuple[str, str]], count: int) -> tuple[Cost, Cost]:
    with tempfile.TemporaryDirectory(prefix="tfmp-large-") as name:
        folder = Path(name)
        (folder / "config.yml").write_text(CONFIG)
        write_corpus(pairs, count, folder)
        for side, lines in zip(("source", "target"), zip(*pairs[:3000], strict=True), strict=True):
            (folder / f"eval.{side}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        prepare, printed = run_tfmp(folder, "prepare", "--json")
        report = json.loads(printed)
        if report["pairs_read"] != count:
            raise SystemExit(f"prepare read {report['pairs_read']:,} of {count:,} pairs.")
        print(f"{count:,} pairs, {report['source_vocab_size']:,} pieces: prepare took {prepare}", flush=True)
        print(f"{count:,} pairs: dropped {report['dropped']}", flush=True)
        train, _ = run_tfmp(folder, "train", "--model_dir", str(folder / "run"))
        print(f"{count:,} pairs: train, from launch to one step saved, took {train}", flush=True)
    return prepare, train


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--pairs", type=int, default=5_000_000, help="the size of the larger corpus")
    options = parser.parse_args()
    pairs = list(read_two_files(options.source, options.target))
    small, _ = measure(pairs, options.pairs // 10)
    large, train = measure(pairs, options.pairs)
    growth = large.cpu_seconds / small.cpu_seconds
    claims = {
        "prepare stays under 2 GiB": max(small.peak_bytes, large.peak_bytes) < MOST_BYTES,
        "prepare takes under 15 minutes": large.seconds < MOST_SECONDS,
        f"ten times the pairs take at most {MOST_GROWTH} times the CPU ({growth:.1f})": growth <= MOST_GROWTH,
        f"training starts within {MOST_START_SECONDS} s": train.seconds < MOST_START_SECONDS,
    }
    for claim, holds in claims.items():
        print(f"{'pass' if holds else 'FAIL'}: {claim}")
    return 0 if all(claims.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
