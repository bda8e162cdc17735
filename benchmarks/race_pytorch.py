#!/usr/bin/env python3
"""Races `tfmp train` against PyTorch on one card: the same model, dropout and slots a step.

PyTorch gets nn.Transformer, bf16 autocast, fused Adam, rows of 32 with no padding and so no padding masks,
batches already on the GPU and no clipping. The peer to beat is `graphs`, which is torch.compile with CUDA graphs.
tfmp's figure is from its own log, and counts real tokens only. Each contender runs in a process of its own, one
after another.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tfmp.checkpoints.metrics_file import read_events
from tfmp.config import Config, load_config

ROW, WARM_UP_STEPS, WINDOWS = 32, 5, 3
PEER = "graphs"
PYTORCH = {"eager": None, "compiled": "default", PEER: "reduce-overhead"}  # torch.compile's mode


def time_pytorch(config: Config, tokens: int, steps: int, mode: str | None, device: str) -> dict[str, Any]:
    import torch
    from torch import nn

    settings, vocab_size = config.model, config.data.vocab_size
    size = settings.hidden_size

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(vocab_size, size)
            nn.init.normal_(self.embedding.weight, std=size**-0.5)
            angles = torch.arange(ROW)[:, None] * 10_000 ** -torch.linspace(0, 1, size // 2)
            self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], dim=1))
            self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(ROW))
            self.dropout = nn.Dropout(settings.dropout)
            layers = (settings.encoder_layers, settings.decoder_layers)
            self.transformer = nn.Transformer(
                size, settings.heads, *layers, settings.ffn_size, settings.dropout, batch_first=True, norm_first=True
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
    batches = [[torch.randint(vocab_size, (tokens // ROW, ROW + n), device=device) for n in (0, 1)] for _ in range(8)]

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

    run(WARM_UP_STEPS)
    rates = [run(steps) for _ in range(WINDOWS)]
    # Reserved, since what CUDA graphs hold does not count as allocated.
    return {"windows": rates, "peak_memory": torch.cuda.max_memory_reserved() if device == "cuda" else None}


def time_tfmp(options: argparse.Namespace, tokens: int, name: str) -> dict[str, Any]:
    """Its first window is warm-up."""
    backend, _, precision = name.rpartition(":")
    settings = [f"train.batch_tokens={tokens}", f"train.max_steps={(WINDOWS + 1) * options.steps}"]
    settings += [f"train.log_every={options.steps}", "train.effective_batch_tokens=null", *options.set]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tfmp", "train", "--config", *options.config, "--model_dir", folder]
        command += ["--backend", backend or "tensorflow", "--device", options.device, "--precision", precision]
        command += ["--nobaseline", "--nocheck"]
        subprocess.run([*command, *(f"--set={entry}" for entry in settings)], check=True)
        logged = [event for event in read_events(Path(folder) / "metrics.jsonl") if event["event"] == "train"]
    busy = [gpu["utilization"] for event in logged[1:] for gpu in event["gpus"] or () if gpu["utilization"] is not None]
    rates = [event["tokens_per_s"] for event in logged[1:]]
    return {
        "windows": rates,
        "peak_memory": logged[-1]["peak_memory"],
        "busy": statistics.fmean(busy) if busy else None,
    }


def time_contender(options: argparse.Namespace, tokens: int, name: str) -> dict[str, Any]:
    if name not in PYTORCH:
        return time_tfmp(options, tokens, name)
    command = [sys.executable, __file__, *sys.argv[1:], "--tokens", str(tokens), "--pytorch_only", name]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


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
        help=f"{', '.join(PYTORCH)}, or a precision for tfmp, with jax: before it for that engine",
    )
    parser.add_argument("--steps", type=int, default=80, help="in each of three timed windows")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--pytorch_only", choices=PYTORCH, help="time one, and print JSON")
    options = parser.parse_args()
    if options.pytorch_only:
        config, device = load_config(options.config, options.set), {"gpu": "cuda", "cpu": "cpu"}[options.device]
        print(json.dumps(time_pytorch(config, options.tokens[0], options.steps, PYTORCH[options.pytorch_only], device)))
        return
    for tokens in options.tokens:
        rates = {}
        for name in options.contenders:
            result = time_contender(options, tokens, name)
            rates[name] = statistics.median(result["windows"])
            line = f"{tokens:6} {'PyTorch' if name in PYTORCH else 'tfmp':8}{name:9}"
            line += f"{rates[name]:9,.0f} tokens/s ({min(result['windows']):,.0f} to {max(result['windows']):,.0f})"
            if PEER in rates:
                line += f", {rates[name] / rates[PEER]:.2f}x the peer"
            if result.get("busy"):
                line += f", GPU {result['busy']:.1%} busy"
            print(line + (f", {result['peak_memory'] / 2**30:.1f} GiB" if result["peak_memory"] else ""), flush=True)


if __name__ == "__main__":
    main()
