"""Which pairs are left out of training, and why."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from tfmp.config.schema import DataConfig, Filters
from tfmp.data.packing import joined_length
from tfmp.data.readers.inline_codes import FORMATTING_TAG
from tfmp.data.tokenized import TokenizedCorpus
from tfmp.files import digest_of

FILTERS = ("markers", "copies", "length_ratio", "eval_overlap", "duplicates")
REASONS = ("empty", "too_long", *FILTERS)  # a pair is dropped for the first that applies
KEPT = len(REASONS)
USUAL_RATIO = 3.0


def text_hashes(lines: Iterable[str]) -> np.ndarray:
    """The same for texts that differ in their spaces or a memory's formatting alone."""
    lines = (FORMATTING_TAG.sub("", line) if "<" in line else line for line in lines)
    digests = (hashlib.blake2b(" ".join(line.split()).encode(), digest_size=8).digest() for line in lines)
    return np.frombuffer(b"".join(digests), np.uint64)


def drop_reasons(
    corpus: TokenizedCorpus,
    limits: tuple[int, int],
    filters: Filters,
    eval_texts: Sequence[str],
    joined_limit: int | None = None,
) -> np.ndarray:
    """For each pair, its place in `REASONS`, or `KEPT`."""
    source, target = corpus.source, corpus.target
    reasons = np.full(len(corpus), KEPT, np.uint8)

    def drop(reason: str, which: np.ndarray) -> None:
        reasons[which & (reasons == KEPT)] = REASONS.index(reason)

    def by_part(values: list[int], dtype: type) -> np.ndarray:
        return np.repeat(np.array(values, dtype), [part.pairs for part in corpus.parts])

    drop("empty", np.minimum(source.lengths, target.lengths) == 0)
    drop("too_long", (source.lengths > limits[0]) | (target.lengths > limits[1]))
    if joined_limit:
        drop("too_long", joined_length(source.lengths, target.lengths) > joined_limit)
    if filters.markers and corpus.marked is not None:
        drop("markers", corpus.marked)
    if filters.copies:
        drop("copies", source.hashes == target.hashes)
    if filters.length_ratio:
        bare = np.maximum(1, source.lengths - by_part([part.prefix_tokens for part in corpus.parts], np.int32))
        drop("length_ratio", np.maximum(bare, target.lengths) > filters.length_ratio * np.minimum(bare, target.lengths))
    if filters.eval_overlap:
        held_out = text_hashes(filter(str.strip, eval_texts))
        drop("eval_overlap", np.isin(source.hashes, held_out) | np.isin(target.hashes, held_out))
    if filters.duplicates:
        # Under another prefix, the same pair teaches something else.
        prefixes = by_part([int(digest_of(part.prefix)[:15], 16) for part in corpus.parts], np.uint64)
        left = np.flatnonzero(reasons == KEPT)
        is_repeat = np.ones(len(corpus), bool)
        pairs = (source.hashes * np.uint64(0x9E3779B97F4A7C15) + target.hashes + prefixes)[left]
        is_repeat[left[np.unique(pairs, return_index=True)[1]]] = False
        drop("duplicates", is_repeat)
    return reasons


def would_drop(corpus: TokenizedCorpus, data: DataConfig, eval_texts: Sequence[str]) -> dict[str, int]:
    """By each filter alone, whether or not it is on."""
    counts = {}
    for name in FILTERS:
        setting = (data.filters.length_ratio or USUAL_RATIO) if name == "length_ratio" else True
        reasons = drop_reasons(corpus, data.length_limits, Filters(**{"markers": False, name: setting}), eval_texts)
        counts[name] = int((reasons == REASONS.index(name)).sum())
    return counts
