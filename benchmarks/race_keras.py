#!/usr/bin/env python3
"""Races `tfmp train --model` against `model.fit` with XLA, on one GPU.

Both get the same function's model, policy, optimizer and metrics, and the same tf.data.Dataset, which repeats random
batches from the host's memory. Each runs alone, in a process of its own. tfmp's figures are from its own log.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tfmp.checkpoints.metrics_file import read_events
from tfmp.precisions import PRECISIONS

WINDOWS, DISTINCT_BATCHES = 3, 4
SIDE, LENGTH, VOCABULARY = 224, 128, 30_522
BATCH_SIZE = "RACE_BATCH_SIZE"  # a variable, since --data takes a function of the split alone


def resnet50() -> Any:
    import keras

    pixels = keras.Input((SIDE, SIDE, 3), dtype="uint8")
    net = keras.applications.ResNet50(weights=None, classifier_activation=None)
    model = keras.Model(pixels, net(keras.layers.Rescaling(1 / 127.5, -1)(pixels)))
    return compiled(model, keras.optimizers.SGD(0.01, momentum=0.9))


def resnet50_data(split: str) -> Any:
    generator, size = np.random.default_rng(0), (DISTINCT_BATCHES, int(os.environ[BATCH_SIZE]))
    return repeated(
        generator.integers(256, size=(*size, SIDE, SIDE, 3), dtype=np.uint8), generator.integers(1000, size=size)
    )


def bert() -> Any:
    import keras
    import keras_hub

    sizes = {"num_layers": 12, "num_heads": 12, "hidden_dim": 768, "intermediate_dim": 3072}
    model = keras_hub.models.BertTextClassifier(
        keras_hub.models.BertBackbone(VOCABULARY, **sizes), 2, preprocessor=None
    )
    return compiled(model, keras.optimizers.AdamW(2e-5))


def bert_data(split: str) -> Any:
    generator, size = np.random.default_rng(0), (DISTINCT_BATCHES, int(os.environ[BATCH_SIZE]))
    ids = generator.integers(VOCABULARY, size=(*size, LENGTH), dtype=np.int32)
    inputs = {"token_ids": ids, "segment_ids": np.zeros_like(ids), "padding_mask": np.ones_like(ids)}
    return repeated(inputs, generator.integers(2, size=size))


def compiled(model: Any, optimizer: Any) -> Any:
    import keras

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"], jit_compile=True)
    return model


def repeated(inputs: Any, labels: np.ndarray) -> Any:
    import tensorflow as tf

    with tf.device("CPU:0"):
        return tf.data.Dataset.from_tensor_slices((inputs, labels)).cache().repeat().prefetch(tf.data.AUTOTUNE)


MODELS = {"resnet50": (resnet50, resnet50_data, 256), "bert": (bert, bert_data, 128)}


def time_fit(name: str, options: argparse.Namespace) -> list[float]:
    """Examples a second in each window. An epoch is a window, and the first compiles."""
    import tensorflow as tf

    if options.backend == "jax":
        tf.config.set_visible_devices([], "GPU")
    import keras

    keras.config.set_dtype_policy(PRECISIONS[options.precision].policy)
    build, data, _ = MODELS[name]
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    build().fit(
        data("train"), epochs=1 + WINDOWS, steps_per_epoch=options.steps, verbose=0, callbacks=[clock], shuffle=False
    )
    return (options.steps * int(os.environ[BATCH_SIZE]) / np.diff(ends)).tolist()


def run_tfmp(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Its `train` events, without the first."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"model": f"{__file__}:{name}", "data": f"{__file__}:{name}_data", "model_dir": folder}
        flags |= {"backend": options.backend, "precision": options.precision, "device": options.device}
        settings = [f"train.max_steps={(1 + WINDOWS) * options.steps}", f"train.log_every={options.steps}"]
        arguments = [*(f"--{key}={value}" for key, value in flags.items()), *(f"--set={each}" for each in settings)]
        subprocess.run([sys.executable, "-m", "tfmp", "train", *arguments, *options.tfmp_flag], check=True)
        return [event for event in read_events(Path(folder) / "metrics.jsonl") if event["event"] == "train"][1:]


def describe(rates: list[float]) -> str:
    return f"{statistics.median(rates):9,.1f} examples/s ({min(rates):,.1f} to {max(rates):,.1f})"


def race(name: str, options: argparse.Namespace) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], f"--fit_only={name}"]
    peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    print(f"{name:9} model.fit {describe(peer)}", flush=True)
    windows = run_tfmp(name, options)
    rates = [window["examples_per_s"] for window in windows]
    parts = [describe(rates), f"{statistics.median(rates) / statistics.median(peer):.3f}x the peer"]
    if speedups := [window["speedup_vs_fp32"] for window in windows if window["speedup_vs_fp32"]]:
        parts.append(f"{statistics.median(speedups):.2f}x true fp32")
    print(f"{name:9} tfmp      {', '.join(parts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    parser.add_argument("--precision", choices=("bf16", "fp16"), default="bf16")
    parser.add_argument("--batch_size", type=int, help="256 images or 128 texts by default")
    parser.add_argument("--steps", type=int, default=40, help="in each of three timed windows")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--tfmp_flag", action="append", default=[], help="as in --tfmp_flag=--nobaseline")
    parser.add_argument("--fit_only", choices=MODELS, help="time `fit` on one, and print JSON")
    options = parser.parse_args()
    os.environ["KERAS_BACKEND"] = options.backend
    for name in [options.fit_only] if options.fit_only else options.models:
        os.environ[BATCH_SIZE] = str(options.batch_size or MODELS[name][2])
        if options.fit_only:
            print(json.dumps(time_fit(name, options)))
        else:
            race(name, options)


if __name__ == "__main__":
    main()
