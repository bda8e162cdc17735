#!/usr/bin/env python3
"""Races `tfmp train` against PyTorch on one GPU: the same model, dropout and tokens a step.

PyTorch gets nn.Transformer, flash attention, bf16 autocast, fused Adam, rows with no padding and so no padding masks,
batches already on the GPU and no clipping. The peer to beat is `graphs`, which is torch.compile with CUDA graphs.
tfmp's figure is from its own log, and counts real tokens only. Each contender runs in a process of its own, and is
timed while no other runs.
"""

import argparse
import math
import sys
from typing import Any

from contenders import Contender, Tfmp, race, time_as_peer

from tfmp.config import Config, load_config
from tfmp.models import Transformer

PEER = "graphs"
PYTORCH = {"eager": None, "compiled": "default", PEER: "reduce-overhead"}  # torch.compile's mode


def time_pytorch(config: Config, tokens: int, row: int, steps: int, mode: str | None, device: str) -> None:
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

    def run(count: int) -> None:
        for step in range(count):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(device, torch.bfloat16):
                loss = forward(*batches[step % len(batches)])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for all that was queued

    # PyTorch picks between these two, which are both flash attention, and raises where neither fits.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION] + [SDPBackend.MATH] * (device == "cpu")):
        # Reserved memory, since what CUDA graphs hold does not count as allocated.
        time_as_peer(run, steps, 2 * tokens, torch.cuda.max_memory_reserved)


def contender(options: argparse.Namespace, tokens: int, entry: str) -> Contender:
    name, *own_settings = entry.split(",")
    flags = ["--config", *options.config, "--device", options.device]
    settings = [f"train.batch_tokens={tokens}", "train.effective_batch_tokens=null", *options.set, *own_settings]
    if name in PYTORCH:
        flags += [f"--pytorch_only={name}", f"--tokens={tokens}", f"--row={options.row}", f"--steps={options.steps}"]
        return Contender([sys.executable, __file__, *flags, *(f"--set={each}" for each in settings)])
    backend, _, precision = name.rpartition(":")
    return Tfmp([*flags, "--backend", backend or "tensorflow", "--precision", precision], settings, options.steps)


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
        time_pytorch(config, options.tokens[0], options.row, options.steps, mode, device)
        return
    for tokens in options.tokens:
        contenders = {entry: contender(options, tokens, entry) for entry in options.contenders}
        for entry, result in race(contenders, PEER, options.side_by_side):
            print(
                f"{tokens:6} {'PyTorch' if entry.split(',')[0] in PYTORCH else 'tfmp':8}{entry:9} {result}", flush=True
            )


if __name__ == "__main__":
    main()
