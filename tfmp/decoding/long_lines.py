"""Cuts a line that is longer than the model can take, at the places where that does the least harm."""

import bisect
import re
from collections.abc import Sequence

from tfmp.data.tokenizer import Tokenizer

# The SavedModel follows the same rules, in tfmp/export/saved_model/long_lines.py.
CLOSERS = "[\"')\\]\u00bb\u201d\u2019\u300d\u300f\uff09]"
SPACED_ENDS, UNSPACED_ENDS = "[!?\u061f\u0964]", "[\u3002\uff01\uff1f]"
UNSPACED = "[\u3000-\u9fff\uff00-\uff9f]"
# A full stop ends no sentence after a short word with a capital, as in "Dr.", or after a short number.
ABBREVIATIONS = ((r"[A-Z\d]",), (r"[A-Z\d]", r"[a-z\d]"), ("M", "r", "s"))
_FULL_STOP = "".join(rf"(?<!\b{''.join(letters)})" for letters in ABBREVIATIONS) + r"\."
_SENTENCE_END = re.compile(rf"(?:{_FULL_STOP}|{SPACED_ENDS}){CLOSERS}*\s+|{UNSPACED_ENDS}+{CLOSERS}*\s*")


def split_line(line: str, tokenizer: Tokenizer, most_tokens: int, prefix: str = "") -> list[list[int]]:
    """The ids of its sentences, each after the prefix. One that is too long is cut between words, or characters."""
    ends = [end for match in _SENTENCE_END.finditer(line) if not line[(end := match.end()) : end + 1].islower()]
    sentences = [line[start:stop] for start, stop in zip([0, *ends], [*ends, len(line)], strict=True)]
    return [part for sentence in sentences for part in _even_parts(sentence.strip(), tokenizer, most_tokens, prefix)]


def join_parts(parts: Sequence[str]) -> str:
    """With a space between them, but for Chinese and Japanese, which have none."""
    text = parts[0]
    for part in parts[1:]:
        text += part if re.match(UNSPACED, text[-1:]) and re.match(UNSPACED, part) else f" {part}"
    return text


def _even_parts(text: str, tokenizer: Tokenizer, most_tokens: int, prefix: str = "") -> list[list[int]]:
    (ids,) = tokenizer.encode([text and prefix + text])
    if len(ids) <= most_tokens or len(text) == 1:
        return [ids] if ids else []
    count = -(-len(ids) // most_tokens)
    places = [space.start() for space in re.finditer(r"\s", text)] or range(1, len(text))
    wanted = len(text) * (count // 2) // count
    cut = places[min(bisect.bisect_left(places, wanted), len(places) - 1)]
    return [
        part for half in (text[:cut], text[cut:]) for part in _even_parts(half.strip(), tokenizer, most_tokens, prefix)
    ]
