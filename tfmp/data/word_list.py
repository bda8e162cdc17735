"""A vocabulary given as a file: one token a line, in the order of their ids."""

import io
import re

from tfmp.data.readers.lines import line_groups
from tfmp.errors import InputError

_COUNTED = re.compile(r"([^ \t]+)[ \t]\d+( #fairseq:overwrite)?")


def load_words(content: bytes, name: str) -> list[str]:
    lines: dict[str, int] = {}
    for number, word in enumerate(_lines(content, name), 1):
        if "\t" in word.strip():
            raise InputError(f"{name}:{number}: has two columns. Keep the tokens alone.")
        if lines.setdefault(word, number) != number:
            raise InputError(f"{name}:{number}: {word!r} is on line {lines[word]} too. List each token once.")
    if not lines:
        raise InputError(f"{name} is empty. Give a file with one token on each line.")
    return list(lines)


def without_counts(content: bytes, name: str) -> bytes:
    """A list of `word 7` lines, as fairseq writes it, becomes its words. Text never has a token with a space in it."""
    lines = _lines(content, name)
    texts = [text for line in lines if (text := line.strip(" \t"))]
    if 2 * sum(" " in text or "\t" in text for text in texts) <= len(texts):
        return content
    words = []
    for number, line in enumerate(lines, 1):
        if not line.strip(" \t"):
            continue
        if not (counted := _COUNTED.fullmatch(line.strip(" \t"))):
            raise InputError(
                f"{name}:{number}: most lines have two columns or a space, and {line[:40]!r} is not a token "
                "followed by its count. Keep the tokens alone."
            )
        words.append(counted[1])
    return "".join(f"{word}\n" for word in words).encode()


def _lines(content: bytes, name: str) -> list[str]:
    return [line for group in line_groups(io.BytesIO(content), name) for line in group]
