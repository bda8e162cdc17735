#!/usr/bin/env python3
"""Translates the demo corpus's held-out sentences, shows a few, and fails if under 80% are exact."""

import sys

from tfmp.api.translator import Translator
from tfmp.data.demo import demo_pairs

SHOWN = 5
NEEDED_SHARE = 0.8


def main(model_dir: str) -> int:
    sources, references = zip(*demo_pairs("test"), strict=True)
    translations = Translator(model_dir, device="cpu").translate(sources, beam_size=1)
    for source, translation in zip(sources[:SHOWN], translations, strict=False):
        print(f"\n  {source}\n  {translation}")
    exact = sum(ours == theirs for ours, theirs in zip(translations, references, strict=True))
    print(f"\n{exact} of {len(sources)} held-out sentences are exactly right. This corpus is generated.")
    return 0 if exact >= NEEDED_SHARE * len(sources) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
