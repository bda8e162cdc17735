"""The pairs that a run trains on, and their order in each epoch."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from tfmp.config import DataConfig
from tfmp.data.filters import KEPT, REASONS, drop_reasons
from tfmp.data.packing import Packing, joined_length, pack
from tfmp.data.token_cache import open_tokenized, tokenize_corpora
from tfmp.data.tokenized import TokenizedCorpus
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.files import digest_of

MANY_PASSES = 64  # an epoch, over one corpus
_PAIRS_A_SHUFFLE = 65_536
_SPARE_CAPACITY, _CAPACITY_MULTIPLE = 1.1, 16


def seeded(*entropy: int) -> np.random.RandomState:
    """NumPy freezes RandomState's streams, so a run resumes the same under another NumPy."""
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(entropy)))


class Dataset:
    """Tokenised corpora less their blank, over-long and filtered pairs."""

    def __init__(
        self, corpus: TokenizedCorpus, data: DataConfig, eval_texts: Sequence[str] = (), is_joined: bool = False
    ) -> None:
        """If `is_joined`, a source and its target make one sequence, for a decoder alone."""
        self.corpus, self.max_length, self.is_joined = corpus, data.max_length, is_joined
        filters = data.filters
        if filters.eval_overlap is None:
            filters = filters.model_copy(update={"eval_overlap": bool(eval_texts)})
        self.reasons = drop_reasons(corpus, data.length_limits, filters, eval_texts, data.max_length * is_joined)
        counts = zip(REASONS, np.bincount(self.reasons, minlength=KEPT).tolist(), strict=False)
        self.dropped = {reason: count for reason, count in counts if getattr(filters, reason, True)}
        self.kept = np.flatnonzero(self.reasons == KEPT).astype(np.int32)
        self.kept_by_part = np.split(self.kept, np.searchsorted(self.kept, [span.start for span in corpus.spans()[1:]]))
        self.pairs_read, self.pairs_kept = len(corpus), len(self.kept)
        self.truncated = sum(part.truncated for part in corpus.parts)
        self.with_terms = sum(part.with_terms for part in corpus.parts)
        self.pairs_an_epoch = [len(kept) for kept in self.kept_by_part]
        shares = [each.weight for each in data.train if each.weight]
        if data.temperature and self.pairs_kept:
            shares = [(count / max(self.pairs_an_epoch)) ** (1 / data.temperature) for count in self.pairs_an_epoch]
        if shares:
            exponent = math.frexp(max(shares))[1]  # dividing by a power of two is exact, and keeps the sum finite
            shares = [math.ldexp(share, -exponent) for share in shares]
            total = sum(shares)
            self.pairs_an_epoch = [max(1, round(self.pairs_kept * share / total)) for share in shares]
        kept = hashlib.sha256(self.kept.tobytes()).hexdigest()
        self.identity = [[part.digest for part in corpus.parts], self.pairs_an_epoch, self.max_length, kept]
        self.digest = digest_of(self.identity)

    def epoch_order(self, seed: int, epoch: int) -> np.ndarray:
        """The pairs of all corpora, shuffled together."""
        counts = self.pairs_an_epoch
        pairs = np.concatenate([self._draw(part, seed, epoch * count, count) for part, count in enumerate(counts)])
        return pairs if len(counts) == 1 else pairs[seeded(seed, 0, epoch).permutation(len(pairs))]

    def _draw(self, part: int, seed: int, start: int, count: int) -> np.ndarray:
        """A stretch of endless passes over one corpus, so no pair repeats before all have been seen."""
        kept = self.kept_by_part[part]
        # Seeding costs far more than shuffling a few pairs, so a tiny corpus gets many passes from one seed.
        passes = max(1, min(count, _PAIRS_A_SHUFFLE) // len(kept)) if count > MANY_PASSES * len(kept) else 1

        def shuffled(number: int) -> np.ndarray:
            generator = seeded(seed, 1, part, number)
            if passes == 1:
                return generator.permutation(kept)
            return kept[generator.random_sample((passes, len(kept))).argsort(axis=1, kind="stable")].ravel()

        size = passes * len(kept)
        drawn = np.concatenate([shuffled(number) for number in range(start // size, (start + count - 1) // size + 1)])
        return drawn[start % size :][:count]

    def pack(self, pairs: np.ndarray, shuffler: np.random.RandomState) -> Packing:
        source, target = self.corpus.source.lengths[pairs], self.corpus.target.lengths[pairs]
        return pack(source, target, self.max_length, shuffler, self.target_capacity)

    @cached_property
    def target_capacity(self) -> int | None:
        """Of joined rows: how many of a row's positions get logits. A little over the targets' share of all tokens."""
        if not self.is_joined:
            return None
        source, target = self._tokens_an_epoch()
        usual = _SPARE_CAPACITY * self.max_length * target / (source + target - sum(self.pairs_an_epoch))
        sources, targets = (side.lengths[self.kept] for side in (self.corpus.source, self.corpus.target))
        most = self.max_length * (targets / joined_length(sources, targets)).max()  # no row has a larger share
        needed = max(min(usual, most), targets.max())
        return min(self.max_length, _CAPACITY_MULTIPLE * math.ceil(needed / _CAPACITY_MULTIPLE))

    def _tokens_an_epoch(self) -> list[float]:
        """The sources' and the targets'."""
        parts = list(zip(self.kept_by_part, self.pairs_an_epoch, strict=True))
        sides = self.corpus.source, self.corpus.target
        return [sum(float(side.lengths[kept].mean()) * count for kept, count in parts) for side in sides]

    def estimated_rows_an_epoch(self) -> float:
        """For the time left only: packing fills nearly all of the longer side."""
        tokens = self._tokens_an_epoch()
        return (sum(tokens) if self.is_joined else max(tokens)) / (0.98 * self.max_length)

    def describe_counts(self) -> str:
        reasons = [f"{count:,} {reason.replace('_', ' ')}" for reason, count in self.dropped.items() if count]
        dropped = f" (dropped: {', '.join(reasons)})" if reasons else ""
        return (
            f"{self.pairs_kept:,} of {self.pairs_read:,} pairs kept{dropped}"
            + f", {self.truncated:,} truncated" * bool(self.truncated)
            + f", {self.with_terms:,} with marked terms" * bool(self.with_terms)
        )

    def remedy_for_drops(self) -> str:
        if self.dropped.get("eval_overlap", 0) > self.dropped["empty"] + self.dropped["too_long"]:
            return "Evaluate on other sentences, or set `data.filters.eval_overlap: false` to train on these too."
        return f"Check the files. For long pairs, raise `data.max_length` ({self.max_length}) or set `data.truncate`."


def prepare_dataset(
    data: DataConfig, tokenizers: Tokenizers, eval_texts: Sequence[str] = (), is_joined: bool = False
) -> tuple[Dataset, Path]:
    """The training set and the cache folder that it was opened from."""
    folder = tokenize_corpora(data, tokenizers)
    dataset = Dataset(open_tokenized(folder), data, eval_texts, is_joined)
    for corpus, part, kept in zip(data.train, dataset.corpus.parts, dataset.kept_by_part, strict=True):
        if not len(kept):
            warnings = "".join(f"\n{warn}" for warn in part.warnings_about(corpus))
            raise InputError(
                f"No pair is left of {corpus}: in all, {dataset.describe_counts()}. "
                f"{dataset.remedy_for_drops()}{warnings}"
            )
    if data.glossary and not dataset.with_terms:
        raise InputError(
            f"No training pair has a term of {data.glossary} together with its translation, so it would teach nothing. "
            "Check its columns and the languages, or remove `data.glossary`."
        )
    return dataset, folder
