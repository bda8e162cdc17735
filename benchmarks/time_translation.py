#!/usr/bin/env python3
"""Times beam search over a file, compiling apart, and on a CPU the model's CTranslate2 export beside it."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import sacrebleu
import sentencepiece

from tfmp.api.translator import Translator
from tfmp.data.readers.lines import read_lines


def report(
    name: str,
    passes: int,
    translate: Callable[[], list[str]],
    references: list[str] | None,
    ours: list[str] | None = None,
) -> list[str]:
    seconds = []
    for _ in range(1 + passes):
        began = time.perf_counter()
        translations = translate()
        seconds.append(time.perf_counter() - began)
    same = f"; {sum(map(str.__eq__, ours, translations))} of {len(ours)} lines as tfmp's" if ours else ""
    same += f"; BLEU {sacrebleu.corpus_bleu(translations, [references]).score:.2f}" if references else ""
    print(f"{name}: {statistics.median(seconds[1:]):.2f} s; the first pass took {seconds[0]:.2f} s{same}", flush=True)
    return translations


def with_ctranslate2(folder: Path, lines: list[str], beam_size: int) -> Callable[[], list[str]]:
    """Loads the model, which is not timed."""
    import ctranslate2

    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))
    translator = ctranslate2.Translator(str(folder), intra_threads=os.cpu_count())

    def translate() -> list[str]:
        results = translator.translate_batch(
            pieces.encode(lines, out_type=str), beam_size=beam_size, max_batch_size=128
        )
        return [pieces.decode(result.hypotheses[0]) for result in results]

    return translate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir")
    parser.add_argument("input", type=Path)
    parser.add_argument("--reference", type=Path, help="to give each contender's BLEU too")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--beam_size", type=int, default=4)
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="cpu")
    parser.add_argument("--passes", type=int, default=3, help="timed, after one that compiles")
    options = parser.parse_args()
    lines = list(read_lines(options.input))
    translator = Translator(
        options.model_dir, backend=options.backend, device=options.device, precision=options.precision
    )
    references = list(read_lines(options.reference)) if options.reference else None
    ours = report(
        f"tfmp, {options.backend}",
        options.passes,
        lambda: translator.translate(lines, beam_size=options.beam_size),
        references,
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
                with_ctranslate2(Path(folder), lines, options.beam_size),
                references,
                ours,
            )


if __name__ == "__main__":
    main()
