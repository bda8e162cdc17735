#!/usr/bin/env python3
"""Races `tfmp train` against PyTorch on one GPU: the same model, dropout and tokens a step.

PyTorch gets nn.Transformer, flash attention, bf16 autocast, fused Adam, rows with no padding and so no padding masks,
batches already on the GPU and no clipping. The peer to beat is `graphs`, which is torch.compile with CUDA graphs.
tfmp's figure is from its own log, and counts real tokens only. Each contender runs in a process of its own, and is
timed while no other runs.
"""

import argparse
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tfmp.checkpoints.metrics_file import read_events
from tfmp.config import Config, load_config
from tfmp.models import Transformer

COMPILING_STEPS, WINDOWS = 5, 3
PEER = "graphs"
PYTORCH = {"eager": None, "compiled": "default", PEER: "reduce-overhead"}  # torch.compile's mode
SHARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def time_pytorch(config: Config, tokens: int, row: int, steps: int, mode: str | None, device: str) -> dict[str, Any]:
    import torch
    from torch import nn
    from torch.nn.attention import SDPBackend, sdpa_kernel

    settings, vocab_size = config.model, config.data.vocab_size
    assert isinstance(settings, Transformer)
    size, ffn_size = settings.hidden_size, settings.ffn_size

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(vocab_size, size)
            nn.init.normal_(self.embedding.weight, std=size**-0.5)
            angles = torch.arange(row)[:, None] * 10_000 ** -torch.linspace(0, 1, size // 2)
            self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], dim=1))
            self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(row))
            self.dropout = nn.Dropout(settings.dropout)
            layers = (settings.encoder_layers, settings.decoder_layers)
            self.transformer = nn.Transformer(
                size, settings.heads, *layers, ffn_size, settings.dropout, batch_first=True, norm_first=True
            )

        def forward(self, source: Any, target: Any) -> Any:
            embedded = [
                self.dropout(self.embedding(x) * math.sqrt(size) + self.positions) for x in (source, target[:, :-1])
            ]
            hidden = self.transformer(*embedded, tgt_mask=self.causal, tgt_is_causal=True)
            logits = nn.functional.linear(hidden, self.embedding.weight).flatten(0, 1)
            smoothing = config.train.label_smoothing
            return nn.functional.cross_entropy(logits, target[:, 1:].flatten(), label_smoothing=smoothing)

    torch.set_float32_matmul_precision("high")
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, betas=(0.9, 0.98), fused=True)
    forward = torch.compile(model, mode=mode) if mode else model
    batches = [[torch.randint(vocab_size, (tokens // row, row + n), device=device) for n in (0, 1)] for _ in range(8)]

    def run(count: int) -> float:
        began = time.perf_counter()
        for step in range(count):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(device, torch.bfloat16):
                loss = forward(*batches[step % len(batches)])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for all that was queued
        return 2 * tokens * count / (time.perf_counter() - began)

    # PyTorch picks between these two, which are both flash attention, and raises where neither fits.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION] + [SDPBackend.MATH] * (device == "cpu")):
        run(COMPILING_STEPS)
        print("Compiled and ran", file=sys.stderr, flush=True)
        _, *rates = (run(steps) for _ in range(1 + WINDOWS))
    # Reserved, since what CUDA graphs hold does not count as allocated.
    return {"windows": rates, "peak_memory": torch.cuda.max_memory_reserved() if device == "cuda" else None}


class Contender:
    """A process that is held still from the end of its first step until its turn. Its first window is warm-up."""

    def __init__(self, options: argparse.Namespace, tokens: int, entry: str) -> None:
        name, *own_settings = entry.split(",")
        self._folder, self._last_step = tempfile.TemporaryDirectory(), (WINDOWS + 1) * options.steps
        settings = [f"train.batch_tokens={tokens}", f"train.max_steps={self._last_step}"]
        settings += [f"train.log_every={options.steps}", "train.effective_batch_tokens=null"]
        settings += [f"model_dir={self._folder.name}", *options.set, *own_settings]
        self._is_pytorch = name in PYTORCH
        if self._is_pytorch:
            command = [__file__, f"--pytorch_only={name}", f"--tokens={tokens}", f"--row={options.row}"]
            command += [f"--steps={options.steps}"]
        else:
            backend, _, precision = name.rpartition(":")
            command = ["-m", "tfmp", "train", "--backend", backend or "tensorflow", "--precision", precision]
            command += ["--nobaseline", "--nocheck"]
        command += ["--config", *options.config, "--device", options.device, *(f"--set={each}" for each in settings)]
        self._process = subprocess.Popen(
            [sys.executable, *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | (SHARING if options.side_by_side else {}),
        )

    def compile(self) -> None:
        self._relay_until("Compiled and ran")
        self._process.send_signal(signal.SIGSTOP)

    def timed_windows(self) -> list[dict[str, Any]]:
        self._process.send_signal(signal.SIGCONT)
        line = self._relay_until('^{"windows"' if self._is_pytorch else rf"step {self._last_step} \|")
        self._process.kill()  # a last checkpoint is of no use
        self._process.wait()
        if self._is_pytorch:
            result = json.loads(line)
            return [result | {"tokens_per_s": rate, "gpus": None} for rate in result["windows"]]
        events = read_events(Path(self._folder.name) / "metrics.jsonl")
        return [event for event in events if event["event"] == "train"][1:]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _relay_until(self, pattern: str) -> str:
        for line in self._process.stdout or ():
            print(line, end="", file=sys.stderr)
            if re.search(pattern, line):
                return line
        sys.exit(f"A contender ended early: {self._process.args!r}")


def describe(windows: list[dict[str, Any]], peer: list[dict[str, Any]] | None) -> str:
    rates = [window["tokens_per_s"] for window in windows]
    parts = [f"{statistics.median(rates):9,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f})"]
    if peer:
        parts.append(f"{statistics.median(rates) / statistics.median(w['tokens_per_s'] for w in peer):.2f}x the peer")
    if busy := [gpu["utilization"] for w in windows for gpu in w["gpus"] or () if gpu["utilization"] is not None]:
        parts.append(f"GPU {statistics.fmean(busy):.1%} busy")
    if "padding" in windows[-1]:
        parts.append(f"{statistics.fmean(window['padding'] for window in windows):.1%} padding")
    if windows[-1]["peak_memory"]:
        parts.append(f"{windows[-1]['peak_memory'] / 2**30:.1f} GiB")
    return ", ".join(parts)


def race(options: argparse.Namespace, tokens: int) -> None:
    results = {}
    for heat in [options.contenders] if options.side_by_side else [[entry] for entry in options.contenders]:
        with ThreadPoolExecutor(len(heat)) as pool, ExitStack() as running:
            contenders = {entry: running.enter_context(closing(Contender(options, tokens, entry))) for entry in heat}
            list(pool.map(Contender.compile, contenders.values()))
            for entry, contender in contenders.items():
                results[entry] = contender.timed_windows()
                label = f"{'PyTorch' if entry.split(',')[0] in PYTORCH else 'tfmp':8}{entry:9}"
                print(f"{tokens:6} {label} {describe(results[entry], results.get(PEER))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", nargs="+", default=["transformer_big.yml", "reference_workload.yml"])
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[16384, 4096], help="source tokens a step, padding included"
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=[PEER, "bf16", "jax:bf16"],
        help=f"{', '.join(PYTORCH)}, or a precision for tfmp, with jax: before it for that engine. "
        "Settings for one alone follow after commas, as in bf16,data.max_length=512",
    )
    parser.add_argument("--row", type=int, default=32, help="the length of PyTorch's sentences")
    parser.add_argument("--steps", type=int, default=80, help="in each of three timed windows")
    parser.add_argument("--side_by_side", action="store_true", help="compile all at once, which needs memory for all")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--pytorch_only", choices=PYTORCH, help="time one, and print JSON")
    options = parser.parse_args()
    if options.pytorch_only:
        config, device = load_config(options.config, options.set), {"gpu": "cuda", "cpu": "cpu"}[options.device]
        mode = PYTORCH[options.pytorch_only]
        print(json.dumps(time_pytorch(config, options.tokens[0], options.row, options.steps, mode, device)), flush=True)
        return
    for tokens in options.tokens:
        race(options, tokens)


if __name__ == "__main__":
    main()
