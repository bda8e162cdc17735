#!/usr/bin/env python3
"""Times beam search over a file, compiling apart, and on a CPU the model's CTranslate2 export beside it."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import sentencepiece

from tfmp.api.translator import Translator
from tfmp.data.readers.lines import read_lines


def report(name: str, passes: int, translate: Callable[[], list[str]], ours: list[str] | None = None) -> list[str]:
    seconds = []
    for _ in range(1 + passes):
        began = time.perf_counter()
        translations = translate()
        seconds.append(time.perf_counter() - began)
    same = f"; {sum(map(str.__eq__, ours, translations))} of {len(ours)} lines as tfmp's" if ours else ""
    print(f"{name}: {statistics.median(seconds[1:]):.2f} s; the first pass took {seconds[0]:.2f} s{same}", flush=True)
    return translations


def with_ctranslate2(folder: Path, lines: list[str], beam_size: int) -> list[str]:
    import ctranslate2

    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))
    translator = ctranslate2.Translator(str(folder), intra_threads=os.cpu_count())
    results = translator.translate_batch(pieces.encode(lines, out_type=str), beam_size=beam_size, max_batch_size=128)
    return [pieces.decode(result.hypotheses[0]) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir")
    parser.add_argument("input", type=Path)
    parser.add_argument("--beam_size", type=int, default=4)
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="cpu")
    parser.add_argument("--passes", type=int, default=3, help="timed, after one that compiles")
    options = parser.parse_args()
    lines = list(read_lines(options.input))
    translator = Translator(options.model_dir, backend=options.backend, device=options.device)
    ours = report(
        f"tfmp, {options.backend}", options.passes, lambda: translator.translate(lines, beam_size=options.beam_size)
    )
    for quantization in ("float32", "int8") if options.device == "cpu" else ():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "tfmp", "export", "--model_dir", options.model_dir, "--output_dir", folder]
            subprocess.run(
                [*command, "--format=ctranslate2", f"--quantization={quantization}"], check=True, capture_output=True
            )
            report(
                f"CTranslate2, {quantization}",
                options.passes,
                functools.partial(with_ctranslate2, Path(folder), lines, options.beam_size),
                ours,
            )


if __name__ == "__main__":
    main()
