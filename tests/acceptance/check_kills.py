#!/usr/bin/env python3
"""Ends training with each signal at each kind of moment, and checks that it finishes as an uninterrupted run does."""

import argparse
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfmp.checkpoints.metrics_file import read_events
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.errors import StoppedError
from tfmp.files import PARTIAL_SUFFIX

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
MOMENTS = ("start-up", "training", "save", "evaluation")
EVAL_EVERY, STEPS_A_ROUND = 20, 60
SETTINGS = (
    "train.save_every=7",
    "train.log_every=1",
    f"train.eval_every={EVAL_EVERY}",
    "train.eval_metric=loss",
    "train.keep_checkpoints=2",
    "train.batch_tokens=256",
    *(f"model.{side}_layers=1" for side in ("encoder", "decoder")),
    *(f"model.{site}dropout=0.1" for site in ("", "attention_", "ffn_")),
    "data.train.0.split=validation",  # a small corpus, so that kills fall in many epochs
    "data.vocab_size=556",
)


class Job:
    def __init__(self, folder: Path, backend: str, steps: int) -> None:
        self.run = RunDirectory(folder)
        self._command = [
            sys.executable,
            "-m",
            "tfmp",
            "train",
            "--config",
            "demo.yml",
            "--device",
            "cpu",
            "--with_eval",
        ]
        self._command += ["--backend", backend, "--model_dir", str(folder), f"--set=train.max_steps={steps}"]
        self._command += [f"--set={setting}" for setting in SETTINGS]

    def start(self) -> subprocess.Popen[str]:
        def hear_hang_ups() -> None:  # even if this check runs under nohup
            signal.signal(signal.SIGHUP, signal.SIG_DFL)

        return subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_hang_ups)

    def finish(self) -> None:
        process = self.start()
        log = process.communicate()[1]
        if process.returncode:
            sys.exit(log)

    def logged(self, kind: str = "train") -> list[tuple[int, float]]:
        return [(e["step"], e["loss"]) for e in read_events(self.run.metrics_file) if e["event"] == kind]

    def last_logged(self, kind: str = "train") -> int:
        return max((step for step, _ in self.logged(kind)), default=0)

    def is_saving(self) -> bool:
        return any(self.run.checkpoints.glob(f".*{PARTIAL_SUFFIX}"))

    def is_evaluating(self) -> bool:
        step = self.last_logged()
        return step % EVAL_EVERY == 0 and self.last_logged("eval") < step


def interrupt(job: Job, number: signal.Signals, moment: str, is_log_dead: bool, generator: random.Random) -> list[str]:
    """What the round is seen to have hit. Exits if a catchable signal cost a step or gave another exit code."""
    logged_before, process = job.last_logged(), job.start()
    assert process.stderr is not None
    if moment == "start-up":
        time.sleep(generator.uniform(0.5, 6))
    else:
        next((line for line in process.stderr if line.startswith(("Compiled", "eval "))), None)
    if is_log_dead:
        process.stderr.close()
    time.sleep(generator.uniform(0, 0.2))
    has_come: Callable[[], bool] = {"save": job.is_saving, "evaluation": job.is_evaluating}.get(moment, lambda: True)
    while process.poll() is None and not has_come():
        pass
    if process.poll() is not None:
        sys.exit(f"The run ended by itself, with exit code {process.returncode}.")
    process.send_signal(number)
    log = "" if is_log_dead else process.stderr.read()
    code, manifest = process.wait(), job.run.newest_manifest()
    saved, logged = manifest.progress.step if manifest else 0, job.last_logged()
    is_stale = moment == "start-up" and logged == logged_before  # from the SIGKILL before
    if number != signal.SIGKILL and (code != StoppedError.exit_code or (logged > saved and not is_stale)):
        sys.exit(f"{number.name} in {moment}: exit code {code}, step {logged} logged and {saved} saved.\n{log}")
    hit = {"left a half-written checkpoint": job.is_saving(), "with a dead log": is_log_dead}
    hit["ended an evaluation"] = moment != "start-up" and job.is_evaluating()
    return [number.name, *(name for name, happened in hit.items() if happened)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=32)
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    options = parser.parse_args()
    generator = random.Random(0)
    cases = list(itertools.product(SIGNALS, MOMENTS, (False, True)))
    generator.shuffle(cases)
    steps = STEPS_A_ROUND * options.kills
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = (Job(Path(folder, name), options.backend, steps) for name in ("whole", "killed"))
        whole.finish()
        rounds = itertools.islice(itertools.cycle(cases), options.kills)
        hits = Counter(hit for case in rounds for hit in interrupt(killed, *case, generator))
        reached = killed.last_logged()
        killed.finish()
        ours, theirs = (job.run.newest_intact().state for job in (killed, whole))
        is_same = all(
            np.array_equal(ours[group][name], theirs[group][name]) for group in theirs for name in theirs[group]
        )
        logs_agree = all(killed.logged(kind) == whole.logged(kind) for kind in ("train", "eval"))
    print(f"{options.kills} rounds, up to step {reached} of {steps}: {dict(sorted(hits.items()))}.")
    print(f"Bitwise the same state: {is_same}. The same logged steps, evaluations and losses: {logs_agree}.")
    sys.exit(not (is_same and logs_agree))


if __name__ == "__main__":
    main()
