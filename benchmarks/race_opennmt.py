#!/usr/bin/env python3
"""Trains one Transformer in OpenNMT-tf and then in tfmp, in fp32 on the CPU, and compares their tokens/s.

Both get 3+3 layers of 256/1024, one shared table of 8,000 pieces, dropout 0.1, and 2,048 tokens a batch with no
accumulation. OpenNMT-tf reads text that is already split, so that neither tokenizes while it is timed. Each
figure is the median of that program's own log lines after warm-up, and counts real tokens, source plus target.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
from ruamel.yaml import YAML

from tfmp.cli.options import positive
from tfmp.config import Corpus, DataConfig
from tfmp.data.readers import read_pairs
from tfmp.data.tokenizer import SHARED_MODEL
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.errors import InputError, TfmpError

LAYERS, HIDDEN, FFN, HEADS, DROPOUT = 3, 256, 1024, 4, 0.1
VOCABULARY, BATCH_TOKENS, MAX_LENGTH = 8000, 2048, 64
THEIR_MODEL = f"""import opennmt

model = lambda: opennmt.models.Transformer(
    num_layers={LAYERS}, num_units={HIDDEN}, ffn_inner_dim={FFN}, num_heads={HEADS},
    dropout={DROPOUT}, attention_dropout={DROPOUT}, ffn_dropout={DROPOUT},
    share_embeddings=opennmt.models.EmbeddingsSharingLevel.ALL,
)
"""
THEIR_LINE = r"Step = (\d+) ;.* tokens/s = (\d+) "
OUR_LINE = r"step (\d+) \|.* ([\d,]+) tokens/s "


def write_text(work: Path, corpus: Corpus) -> None:
    data = DataConfig(train=(corpus,), vocab_size=VOCABULARY)
    tokenizers = tokenizers_for(data)
    tokenizers.save(work)
    # OpenNMT-tf appends <unk> itself, so both softmaxes are the same size.
    words = ["<blank>", "<s>", "</s>", *tokenizers.target.tokens[4:]]
    (work / "vocab").write_text("".join(f"{word}\n" for word in words), encoding="utf-8")
    splitter = sentencepiece.SentencePieceProcessor(model_proto=tokenizers.files[SHARED_MODEL])
    for name, lines in zip(("source", "target"), zip(*read_pairs(corpus, data), strict=True), strict=True):
        pieces = splitter.encode(list(lines), out_type=str)
        (work / name).write_text("".join(" ".join(line) + "\n" for line in pieces), encoding="utf-8")


def opennmt_config(steps: int, window: int) -> dict[str, Any]:
    return {
        "model_dir": "theirs",
        "data": {
            "train_features_file": "source",
            "train_labels_file": "target",
            "source_vocabulary": "vocab",
            "target_vocabulary": "vocab",
        },
        "train": {
            "batch_size": BATCH_TOKENS,
            "effective_batch_size": None,
            "maximum_features_length": MAX_LENGTH,
            "maximum_labels_length": MAX_LENGTH,
            "max_step": steps,
            "save_summary_steps": window,
            "average_last_checkpoints": 0,
        },
    }


def our_config(corpus: Corpus, steps: int, window: int) -> dict[str, Any]:
    return {
        "model_dir": "ours",
        "data": {
            "train": [{"source": str(corpus.source), "target": str(corpus.target)}],
            "sentencepiece_model": SHARED_MODEL,
            "source_end_token": False,  # as in OpenNMT-tf, so that both count the same tokens
            "max_length": MAX_LENGTH,
        },
        "model": {
            **dict.fromkeys(("encoder_layers", "decoder_layers"), LAYERS),
            **dict.fromkeys(("dropout", "attention_dropout", "ffn_dropout"), DROPOUT),
            "hidden_size": HIDDEN,
            "ffn_size": FFN,
            "heads": HEADS,
            "tie_embeddings": "all",
            "output_bias": True,
        },
        "train": {"batch_tokens": BATCH_TOKENS, "max_steps": steps, "log_every": window},
    }


def tokens_per_second(name: str, command: list[str], pattern: str, warmup: int, work: Path) -> float:
    print(f"Training with {name}...", file=sys.stderr)
    done = subprocess.run(command, cwd=work, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    log = done.stderr.decode(errors="replace")
    rates = [int(rate.replace(",", "")) for step, rate in re.findall(pattern, log) if int(step) > warmup]
    if done.returncode or not rates:
        raise InputError(f"{name} exited with {done.returncode} after {len(rates)} timed log lines:\n{log[-2000:]}")
    median = statistics.median(rates)
    print(f"{name}: {median:,.0f} tokens/s (median of {len(rates)}; {min(rates):,} to {max(rates):,})", flush=True)
    return median


def race(options: argparse.Namespace, work: Path) -> None:
    corpus = Corpus(source=options.source.resolve(), target=options.target.resolve())
    warmup, steps = options.window, options.window * (1 + options.windows)
    write_text(work, corpus)
    (work / "race_model.py").write_text(THEIR_MODEL)
    YAML(pure=True).dump(opennmt_config(steps, options.window), work / "theirs.yml")
    YAML(pure=True).dump(our_config(corpus, steps, options.window), work / "ours.yml")
    onmt = [str(options.python.absolute()), "-m", "opennmt.bin.main", "--model", "race_model.py", "--auto_config"]
    tfmp = [sys.executable, "-m", "tfmp", "train", "--device", "cpu", "--precision", "fp32"]
    theirs = tokens_per_second("OpenNMT-tf", [*onmt, "--config", "theirs.yml", "train"], THEIR_LINE, warmup, work)
    ours = tokens_per_second(
        "tfmp", [*tfmp, "--backend", options.backend, "--config", "ours.yml"], OUR_LINE, warmup, work
    )
    print(f"tfmp / OpenNMT-tf: {ours / theirs:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path, help="a Python that has OpenNMT-tf 2.32")
    parser.add_argument("--source", type=Path, required=True, metavar="FILE", help="one sentence a line")
    parser.add_argument("--target", type=Path, required=True, metavar="FILE", help="their translations")
    parser.add_argument("--window", type=positive, default=20, metavar="N", help="steps a log line, and of warm-up")
    parser.add_argument("--windows", type=positive, default=5, metavar="N", help="log lines to time")
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow", help="tfmp's")
    options = parser.parse_args()
    if not os.access(options.python, os.X_OK):
        parser.error(f"{options.python} is not a program. Give the path of a Python that has OpenNMT-tf.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            race(options, Path(folder))
    except TfmpError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
