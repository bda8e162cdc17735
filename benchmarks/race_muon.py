#!/usr/bin/env python3
"""For each seed, finds AdamW's lowest validation loss on the reference workload, and when Muon gets there.

Runs may share the GPU, since only steps are counted. race_pytorch.py times a step of each.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contenders import SHARING

from tfmp.checkpoints.metrics_file import read_events

SHARED = ["train.eval_every=25", "train.keep_checkpoints=1", "optimizer.learning_rate=1e-3"]
CONTENDERS = {
    "adamw": ["optimizer.warmup_steps=300", "train.max_steps=600"],
    "muon": ["optimizer.name=muon", "train.max_steps=350"],
}


def losses(options: argparse.Namespace, optimizer: str, seed: int) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as run:
        settings = [*SHARED, *CONTENDERS[optimizer], f"seed={seed}", f"model_dir={run}", *options.set]
        settings += options.set_muon if optimizer == "muon" else []
        command = [sys.executable, "-m", "tfmp", "train", "--config", *options.config, "--device", options.device]
        command += ["--mixed_precision", "--with_eval", "--nocheck", "--nobaseline", *(f"--set={x}" for x in settings)]
        subprocess.run(command, check=True, env=os.environ | SHARING)
        return {x["step"]: x["loss"] for x in read_events(Path(run) / "metrics.jsonl") if x["event"] == "eval"}


def describe(adamw: dict[int, float], muon: dict[int, float]) -> str:
    theirs, own = (min(curve, key=curve.__getitem__) for curve in (adamw, muon))
    reached = next((f"at {step}" for step, loss in muon.items() if loss <= adamw[theirs]), "never")
    return f"AdamW {adamw[theirs]:.3f} at {theirs}, Muon {muon[own]:.3f} at {own}; it reaches AdamW's best {reached}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", nargs="+", default=["transformer_big.yml", "reference_workload.yml"])
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--set_muon", action="append", default=[], help="a setting for Muon's runs alone")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--at_once", type=int, default=1, help="how many runs share the GPU")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as pool:
        runs = {seed: [pool.submit(losses, options, name, seed) for name in CONTENDERS] for seed in options.seeds}
        for seed, (adamw, muon) in runs.items():
            print(f"Seed {seed}: {describe(adamw.result(), muon.result())}", flush=True)


if __name__ == "__main__":
    main()
