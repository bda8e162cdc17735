#!/usr/bin/env python3
"""Races fine-tuning in tfmp against `Seq2SeqTrainer` on one GPU: the same model, text, dropout and tokens an update.

The peer gets bf16, length grouping, fused AdamW, text that is already tokenised, and worker processes to collate it.
Neither smooths labels, which would slow the peer. Both count real tokens only, source plus target. Each contender runs
in a process of its own, one after another.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

WINDOWS = 3


def time_trainer(options: argparse.Namespace, tokens_an_update: float) -> dict[str, Any]:
    """Its first window is warm-up."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sources, targets = (path.read_text(encoding="utf-8").removesuffix("\n").split("\n") for path in options.texts)
    encoded = tokenizer([options.source_prefix + source for source in sources], text_target=targets)
    pairs = [
        {"input_ids": source, "labels": target}
        for source, target in zip(encoded["input_ids"], encoded["labels"], strict=True)
        if max(len(source), len(target)) <= options.max_length
    ]
    sentences = round(tokens_an_update / statistics.fmean(len(p["input_ids"]) + len(p["labels"]) for p in pairs))
    counts: list[Any] = []
    marks = []

    class CountingTrainer(transformers.Seq2SeqTrainer):
        def training_step(self, model: Any, inputs: Any, *others: Any, **more: Any) -> Any:
            if len(counts) % options.steps == 0:
                marks.append((int(sum(counts)), time.perf_counter()))  # the sum waits for the device
            counts.append(inputs["attention_mask"].sum() + (inputs["labels"] >= 0).sum())
            return super().training_step(model, inputs, *others, **more)

    is_gpu, model = options.device == "gpu", transformers.AutoModelForSeq2SeqLM.from_pretrained(options.model)
    has_strategies = hasattr(transformers.Seq2SeqTrainingArguments, "train_sampling_strategy")
    grouping = {"train_sampling_strategy": "group_by_length"} if has_strategies else {"group_by_length": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            per_device_train_batch_size=sentences,
            max_steps=(WINDOWS + 1) * options.steps + 1,
            learning_rate=1e-4,
            bf16=True,
            use_cpu=not is_gpu,
            optim="adamw_torch_fused",
            dataloader_num_workers=4 * is_gpu,
            dataloader_persistent_workers=is_gpu,
            dataloader_drop_last=True,
            logging_nan_inf_filter=False,  # which waits for the device at every step
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **grouping,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8)
        CountingTrainer(model, arguments, collator, pairs).train()
    return {
        "windows": [(b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(marks[1:])],
        "tokens": (marks[-1][0] - marks[1][0]) / (WINDOWS * options.steps),
        "peak_memory": torch.cuda.max_memory_allocated() if is_gpu else None,
    }


def time_tfmp(options: argparse.Namespace, parent: Path, backend: str) -> dict[str, Any]:
    from tfmp.checkpoints.metrics_file import read_events
    from tfmp.checkpoints.run_directory import RunDirectory

    run, theirs = parent.with_name(backend), RunDirectory(parent).read_config().model
    source, target = (str(path.absolute()) for path in options.texts)
    steps = {"max_steps": (WINDOWS + 1) * options.steps, "log_every": options.steps, "save_every": 10**6}
    config = {
        "data": {"train": [{"source": source, "target": target}], "max_length": options.max_length},
        "model": theirs.model_dump(include={"dropout", "attention_dropout", "ffn_dropout"}),
        "train": {"init_from": str(parent), "batch_tokens": options.tokens, "label_smoothing": 0, **steps},
    }
    (path := parent.with_name("race.yml")).write_text(json.dumps(config))
    flags = ["--model_dir", run, "--backend", backend, "--device", options.device, "--precision", "bf16"]
    tfmp("train", "--config", "finetune.yml", path, *flags, "--nobaseline", "--nocheck")
    logged = [event for event in read_events(run / "metrics.jsonl") if event["event"] == "train"][1:]
    return {
        "windows": [event["tokens_per_s"] for event in logged],
        "tokens": statistics.fmean(event["tokens_per_s"] / event["steps_per_s"] for event in logged),
        "peak_memory": logged[-1]["peak_memory"],
    }


def tfmp(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "tfmp", *arguments], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("texts", type=Path, nargs=2, help="the source's file and the target's")
    parser.add_argument("--source_prefix", default="")
    parser.add_argument(
        "--tokens", type=int, default=4096, help="tfmp's `train.batch_tokens`; the peer's batch follows"
    )
    parser.add_argument("--max_length", type=int, default=128)
    parser.add_argument("--backends", nargs="+", choices=("tensorflow", "jax"), default=["tensorflow", "jax"])
    parser.add_argument("--steps", type=int, default=100, help="in each of three timed windows")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers and accelerate")
    parser.add_argument(
        "--peer_only", type=float, metavar="TOKENS", help="time it at these tokens an update, and print JSON"
    )
    options = parser.parse_args()
    if options.peer_only:
        print(json.dumps(time_trainer(options, options.peer_only)))
        return
    with tempfile.TemporaryDirectory() as folder:
        parent = Path(folder) / "parent"
        tfmp("import_hf", "--model", options.model, "--output_dir", parent, "--source_prefix", options.source_prefix)
        results = {f"tfmp, {backend}": time_tfmp(options, parent, backend) for backend in options.backends}
    command = [options.peer_python, __file__, *sys.argv[1:], "--peer_only", str(next(iter(results.values()))["tokens"])]
    peer = results["Seq2SeqTrainer"] = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    for name, result in results.items():
        rates = result["windows"]
        line = f"{name:17}{statistics.median(rates):9,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f}), "
        line += f"{statistics.median(rates) / statistics.median(peer['windows']):.2f}x the peer, "
        line += f"{result['tokens']:,.0f} tokens an update"
        print(line + (f", {result['peak_memory'] / 2**30:.1f} GiB" if result["peak_memory"] else ""))


if __name__ == "__main__":
    main()
