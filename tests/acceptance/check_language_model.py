#!/usr/bin/env python3
"""Runs the manual's recipe for SmolLM2, and holds its first training losses against those of `transformers`.

Usage: check_language_model.py PEER_PYTHON MULTI30K WORK. A run that WORK already has is not made again.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
from check_huggingface import peer_says, run_tfmp

from tfmp.checkpoints.metrics_file import read_events
from tfmp.checkpoints.trained import open_trained
from tfmp.data.rows import Plane
from tfmp.data.stream import BatchShape, Cursor, RowStream
from tfmp.tasks.seq2seq.inputs import prepare_training_data

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Translate into German: {source}"
STEPS, FOLLOWED_STEPS, TOLERANCE = 100, 30, 1e-3


def pairs_in(rows):
    """Each prompt and its target."""
    for row in rows.reshape(-1, *rows.shape[-2:]):
        for segment in np.unique(row[Plane.TARGET_SEGMENTS]).tolist():
            joined = row[Plane.SOURCE_IDS][row[Plane.SOURCE_SEGMENTS] == segment].tolist()
            target = row[Plane.TARGET_IDS][row[Plane.TARGET_SEGMENTS] == segment].tolist()
            if segment:
                yield joined[: len(joined) - len(target) + 1], target


def check_losses(peer, run):
    config, tokenizers = (trained := open_trained(run)).config, trained.tokenizers
    stream = RowStream(prepare_training_data(config, tokenizers).dataset, config.seed, Cursor())
    batches = stream.batches(BatchShape.plan(config.train.batch_tokens, None, 1, config.data.max_length))
    theirs = peer_says(
        peer,
        MODEL,
        encoded=[list(pairs_in(batch.rows)) for batch in islice(batches, FOLLOWED_STEPS)],
        rates=[config.optimizer.rate_at(step, STEPS) for step in range(1, FOLLOWED_STEPS + 1)],
        beta2=config.optimizer.beta2,
        clip_norm=config.optimizer.clip_norm,
    )
    ours = [event["loss"] for event in read_events(run / "metrics.jsonl") if event["event"] == "train"]
    error = np.abs(np.subtract(ours[:FOLLOWED_STEPS], theirs)).max()
    print(f"{FOLLOWED_STEPS} losses, from {theirs[0]:.3f} to {theirs[-1]:.3f}, are off by at most {error:.6f}")
    assert error <= TOLERANCE


def main(peer, corpus, work):
    work.mkdir(exist_ok=True)
    base, tuned = work / "smol", work / "smol-captions"
    if not base.exists():
        run_tfmp("import_hf", "--model", MODEL, "--output_dir", base, "--target_language", "de", "--prompt", PROMPT)
    data = {"train": {"source": str(corpus / "train.en"), "target": str(corpus / "train.de")}, "max_length": 256}
    train = {"init_from": base.name, "batch_tokens": 1024, "max_steps": STEPS, "log_every": 1}
    optimizer = {"learning_rate": 3e-4, "warmup_steps": 10, "decay": "cosine"}
    (work / "captions.yml").write_text(json.dumps({"data": data, "train": train, "optimizer": optimizer}))
    run_tfmp("train", "--config", "finetune.yml", work / "captions.yml", "--model_dir", tuned, "--device", "cpu")
    check_losses(peer, tuned)
    test = ("--source", corpus / "test_2016_flickr.en", "--target", corpus / "test_2016_flickr.de")
    search, scores = ("--beam_size", 1, "--max_output_length", 100), []
    for run in (base, tuned):
        scores.append(json.loads(run_tfmp("evaluate", "--model_dir", run, *test, *search, "--json")))
        print(run.name, scores[-1], flush=True)
    assert scores[1]["bleu"] > scores[0]["bleu"]


if __name__ == "__main__":
    main(sys.argv[1], *(Path(path).resolve() for path in sys.argv[2:]))
