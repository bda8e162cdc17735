#!/usr/bin/env python3
"""Times shuffling, packing and batching on one CPU core, and fails under 3 million tokens/s."""

import argparse
import itertools
import os
import sys
import time

from tfmp.config import load_config
from tfmp.data.stream import Cursor, RowStream
from tfmp.diagnostics.benchmarks.workload import workload_without_downloads
from tfmp.engines import Runtime

BATCHES, NEEDED = 1000, 3e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", nargs="+", default=["transformer_big.yml", "reference_workload.yml"])
    workload, text = workload_without_downloads(load_config(parser.parse_args().config), Runtime("tensorflow"))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    batches = RowStream(workload.dataset(), 1, Cursor()).batches(workload.shape)
    began = time.perf_counter()
    tokens = sum(batch.source_tokens + batch.target_tokens for batch in itertools.islice(batches, BATCHES))
    rate = tokens / (time.perf_counter() - began)
    print(f"{rate:,.0f} tokens/s on one core, on {text}")
    sys.exit(rate < NEEDED)


if __name__ == "__main__":
    main()
