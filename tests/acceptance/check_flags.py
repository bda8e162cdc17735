#!/usr/bin/env python3
"""How often sound translations are flagged, and how often planted faults are.

Usage: check_flags.py STEM SOURCE_LANGUAGE TARGET_LANGUAGE, for the files STEM.LANGUAGE of people's translations.
Each fault is planted in every line that can have it, and that copy of the set is reviewed on its own.
"""

import random
import re
import sys
from pathlib import Path

from tfmp.generate.parts import split_line
from tfmp.generate.review import Review


def with_changed_number(text, generator):
    """One digit becomes another."""
    if not (digits := list(re.finditer("[0-9]", text))):
        return None
    digit = generator.choice(digits)
    return text[: digit.start()] + generator.choice("0123456789".replace(digit[0], "")) + text[digit.end() :]


def with_dropped_sentence(text, generator):
    if len(sentences := split_line(text).texts) < 2:
        return None
    del sentences[generator.randrange(len(sentences))]
    return " ".join(sentences)


def main(stem, *languages):
    sources, references = (Path(f"{stem}.{each}").read_text(encoding="utf-8").split("\n")[:-1] for each in languages)
    review = Review()
    for line, problems in enumerate(review.check(sources, references, languages), 1):
        review.count(line, problems)
    print(f"{review.rates()['problems']['flagged']:.1%} of the references are flagged. {review.summary()}")
    caught = {}
    for kind, plant in (("number", with_changed_number), ("omission", with_dropped_sentence)):
        generator = random.Random(0)
        planted = [plant(text, generator) for text in references]
        found = Review().check(sources, [new or old for new, old in zip(planted, references, strict=True)], languages)
        hits = [kind in {each.kind for each in problems} for problems, new in zip(found, planted, strict=True) if new]
        caught[kind] = sum(hits) / len(hits)
        print(f"{plant.__name__}: {caught[kind]:.1%} of {len(hits):,} lines are flagged as `{kind}`")
    assert review.flagged < 0.05 * review.lines and min(caught.values()) > 0.9


if __name__ == "__main__":
    main(*sys.argv[1:])
