#!/usr/bin/env python3
"""Joins a corpus's consecutive sentences into pairs that nearly fill a number of tokens, for timing long rows."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece

from tfmp.data.readers.lines import read_lines


def spans_within(lengths: Sequence[Sequence[int]], limit: int) -> Iterator[slice]:
    """`lengths` has each sentence's tokens on both sides. The sentences that are left at the end fill no span."""
    start, totals = 0, [0, 0]
    for index, pair in enumerate(lengths):
        totals = [total + length for total, length in zip(totals, pair, strict=True)]
        if max(totals) > limit:
            yield slice(start, index)
            start, totals = index, list(pair)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="the SentencePiece model that training will use")
    parser.add_argument("texts", type=Path, nargs=2, help="the source's file and the target's")
    parser.add_argument("output_dir", type=Path, help="which gets two files of the same names")
    parser.add_argument("--tokens", type=int, default=1024, help="on either side, with the end token")
    options = parser.parse_args()
    pieces = sentencepiece.SentencePieceProcessor(model_file=options.tokenizer)
    sides = [list(read_lines(path)) for path in options.texts]
    lengths = list(zip(*(map(len, pieces.encode(side)) for side in sides), strict=True))
    spans = list(spans_within(lengths, options.tokens - 1))
    options.output_dir.mkdir(parents=True, exist_ok=True)
    for path, side in zip(options.texts, sides, strict=True):
        with (options.output_dir / path.name).open("x", encoding="utf-8") as file:
            file.writelines(" ".join(side[span]) + "\n" for span in spans)
    print(f"{len(spans):,} pairs in {options.output_dir}")


if __name__ == "__main__":
    main()
