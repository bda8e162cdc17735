"""Translates lines: from text to searches, and from what they found back to text."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfmp.config import DecodingConfig
from tfmp.data.tokenizer import Tokenizers
from tfmp.engines.base import QUICK_TO_COMPILE, CompilerOptions, Engine, Group, Tensor
from tfmp.errors import InputError
from tfmp.generate.batching import Batch, Batcher, Job, usual_limit
from tfmp.generate.beams import Found, Requests, Search
from tfmp.generate.parts import Parts, split_line
from tfmp.generate.predictor import Ensemble
from tfmp.generate.search import search_all
from tfmp.generate.sentences import is_visible
from tfmp.generate.shortlists import Sampling
from tfmp.generate.source_tags import SourceTags
from tfmp.generate.translation import Translation, as_one_line, best_joined, joined, not_finite
from tfmp.kernels.tensors import shape_of
from tfmp.logs import log
from tfmp.models.model import TranslationModel

_LONG_LINES_NAMED = 3
_TUNED: CompilerOptions = QUICK_TO_COMPILE | {"xla_gpu_autotune_level": 4}


@dataclass(frozen=True)
class _Outcome:
    hypotheses: list[Translation]
    is_cut: bool
    is_finite: bool


@dataclass(frozen=True)
class _Line:
    sources: list[list[int]]  # the ids of each part, or none where there is nothing for the model to read
    prefixes: list[list[int]]  # the ids that each part's translation begins with
    gaps: list[str]


def search_of(settings: DecodingConfig, tokenizers: Tokenizers) -> Search:
    sampling, target = None, tokenizers.target
    if settings.is_sampling:
        sampling = Sampling(settings.sampling_topk, settings.sampling_topp, settings.sampling_temperature or 1.0)
    return Search(
        1 if sampling else settings.beam_size,
        target.start_id,
        target.end_id,
        settings.length_penalty,
        settings.early_stop,
        tuple(target.banned_ids),
        sampling,
        settings.renormalize_logits,
        tokenizers.opening_length,
    )


class TextGenerator:
    """With several models, as their ensemble. Each call is given their weights."""

    def __init__(
        self,
        engine: Engine,
        models: Sequence[TranslationModel],
        tokenizers: Tokenizers,
        trained_lengths: tuple[int, int],
        token_budget: int,
        tolerates_overflow: bool = False,
        tags: SourceTags | None = None,
    ) -> None:
        self.shapes: set[tuple[Any, ...]] = set()
        self.first_run_seconds = 0.0  # in the first batch of each shape, which compiles it
        self.before_batch: Callable[[], None] = lambda: None
        self.is_compiled_for_gpu = engine.runtime.xla and engine.runtime.device == "gpu"
        self._engine = engine
        self._models = models
        self._tags = tags or SourceTags()
        self._tokenizers = tokenizers
        self._trained_input, self._trained_output = trained_lengths
        self._positions = min(model.settings.position_limit or sys.maxsize for model in models)
        self._token_budget = token_budget
        self._tolerates_overflow = tolerates_overflow  # with a warning, since an evaluation must not end a run
        self._has_warned_of_unknown = False
        self._searcher = functools.cache(self._compile_search)

    def translate(
        self,
        weights: Sequence[Group],
        lines: Sequence[str],
        settings: DecodingConfig,
        first_line: int = 1,
        prefixes: Sequence[str] | None = None,
        draws: int = 1,
    ) -> list[list[Translation]]:
        """Each line's hypotheses, best first, or `draws` of them when sampling. Each begins with the line's prefix."""
        jobs: list[Job] = []
        long_lines: list[str] = []
        prefixes, draws = prefixes or [""] * len(lines), draws if settings.is_sampling else 1
        prepared, spans = [], []
        told = self._tokenizers.between((settings.source_language, settings.target_language))
        for number, (text, prefix) in enumerate(zip(lines, prefixes, strict=True), first_line):
            first, line = len(jobs), self._prepared(text, prefix, number, settings, long_lines.append)
            for place, (ids, given) in enumerate(zip(line.sources, line.prefixes, strict=True)):
                source_ids, forced = told.finish_source(ids), [*told.openings[1], *given]
                limit = min(usual_limit(len(source_ids)) + len(forced), self._positions)
                keys = [_key(settings, number, place, draw) for draw in range(draws if ids else 0)]
                jobs += [Job(source_ids, forced, key, limit) for key in keys]
            prepared.append(line)
            spans.append(slice(first, len(jobs)))
        for warning in long_lines[:_LONG_LINES_NAMED]:
            log.warning(warning)
        if (more := len(long_lines) - _LONG_LINES_NAMED) > 0:
            log.warning(f"The same goes for {more:,} more of the lines up to line {first_line + len(lines) - 1:,}.")
        with self._engine.explaining_memory_errors("Lower --batch_size (`decoding.batch_size`) or --beam_size."):
            outcomes = self._search_twice(weights, jobs, settings)
        by_line = [outcomes[span] for span in spans]
        self._tell_of_trouble(by_line, first_line)
        return [
            _hypotheses(line, found, draws, settings.is_sampling) or [Translation(as_one_line(prefix), 0.0, 0.0)]
            for line, found, prefix in zip(prepared, by_line, prefixes, strict=True)
        ]

    def _prepared(
        self, text: str, prefix: str, number: int, settings: DecodingConfig, warn: Callable[[str], None]
    ) -> _Line:
        tags, text = self._tags.split(text, settings.source_prefix or "")
        if not is_visible(text):
            return _Line([], [], [])
        parts, sources = self._parts_of(text, tags, number, settings, warn)
        if not self._has_warned_of_unknown and any(self._tokenizers.source.unknown_id in ids for ids in sources):
            self._has_warned_of_unknown = True
            log.warning(
                f"Line {number} has text that this model's tokenizer does not know, so the model cannot see it. "
                "Later lines may too."
            )
        forced: list[list[int]] = [[] for _ in sources]
        gaps = parts.gaps
        if prefix.strip():
            # Each sentence of the prefix belongs to one part, and all but the last are whole translations.
            given = split_line(prefix)
            whole = max(0, min(len(given.texts), len(sources)) - 1)
            rest = "".join(map(str.__add__, given.texts[whole:], given.gaps[whole + 1 :])) if whole else prefix
            for place, sentence in enumerate([*given.texts[:whole], rest]):
                forced[place] = self._prefix_ids(sentence, number, settings)
                forced[place] += [self._tokenizers.target.end_id] * (place < whole)
            gaps = [*(given.gaps[: whole + 1] if whole else [""]), *gaps[whole + 1 :]]
        return _Line(sources, forced, gaps)

    def _prefix_ids(self, prefix: str, number: int, settings: DecodingConfig) -> list[int]:
        target = self._tokenizers.target
        (ids,) = target.encode([prefix])
        if len(ids) + self._tokenizers.opening_length >= self._positions:
            raise InputError(
                f"The target prefix of line {number} fills the model's {self._positions:,} positions. Shorten it."
            )
        if len(ids) > (settings.max_output_length or len(ids)):
            raise InputError(
                f"The target prefix of line {number} has {len(ids):,} tokens, over --max_output_length "
                f"({settings.max_output_length:,}). Shorten it, or raise that limit."
            )
        if (written := target.decode(ids)) != prefix:
            log.warning(f"This model's tokenizer writes the target prefix of line {number} as {written!r:.80}.")
        return ids

    def _parts_of(
        self, text: str, tags: str, number: int, settings: DecodingConfig, warn: Callable[[str], None]
    ) -> tuple[Parts, list[list[int]]]:
        """With the ids of each."""
        tokenizer, signs = self._tokenizers.source, self._tokenizers.source_end_token + self._tokenizers.opening_length

        @functools.cache
        def encode(part: str) -> list[int]:
            bare, tagged = tokenizer.encode([part, tags and tags + part])
            return (tagged or bare) if bare and is_visible(part) else []

        limit = min(settings.max_input_length or self._trained_input, self._positions)
        parts = split_line(text) if settings.split_sentences else Parts([text], ["", ""])
        tokens = max(len(encode(part)) for part in parts.texts)
        subject = f"Line {number} has {'a sentence of ' * (len(parts.texts) > 1)}{tokens:,} tokens"
        if tokens + signs > limit:
            parts = split_line(text, lambda part: len(encode(part)), max(1, limit - signs))
            warn(
                f"{subject}, over --max_input_length (`decoding.max_input_length`, {limit}), "
                f"and is translated in {len(parts.texts)} parts. Shorter sentences translate better."
            )
        elif tokens + signs > self._trained_input:
            warn(
                f"{subject}, more than the model was trained on ({self._trained_input}), so some of it may go "
                f"untranslated. --max_input_length {self._trained_input} translates it in parts."
            )
        return parts, [encode(part) for part in parts.texts]

    def _tell_of_trouble(self, by_line: list[list[_Outcome]], first_line: int) -> None:
        numbered = list(enumerate(by_line, first_line))
        if broken := [number for number, found in numbered if not all(each.is_finite for each in found)]:
            error = not_finite(f"line {broken[0]}", self._engine.runtime.precision)
            if not self._tolerates_overflow:
                raise error
            log.warning(str(error))
        if cut := [number for number, found in numbered if any(each.is_cut for each in found)]:
            log.warning(
                f"The translation of line {cut[0]}{f' and of {len(cut) - 1:,} more' * (len(cut) > 1)} reached the "
                "length limit, and may be cut short. Unless it is repeating itself, raise --max_output_length "
                "(`decoding.max_output_length`)."
            )

    def _search_twice(self, weights: Sequence[Group], jobs: list[Job], settings: DecodingConfig) -> list[_Outcome]:
        """First within the usual limit, and then once more, at the greatest capacity, where that was too little."""
        asked = settings.max_output_length and settings.max_output_length + 1 + self._tokenizers.opening_length
        longest = min(asked or self._trained_output, self._positions)
        outcomes = self._search(
            weights, [replace(job, limit=min(job.limit, asked or job.limit)) for job in jobs], settings
        )
        cut = [index for index, job in enumerate(jobs) if outcomes[index].is_cut and job.limit < longest]
        for index, again in zip(
            cut, self._search(weights, [replace(jobs[i], limit=longest) for i in cut], settings), strict=True
        ):
            # One that outgrows all that the model was trained on is a loop, and more of it would be no better.
            if asked or not again.is_cut:
                outcomes[index] = again
        return outcomes

    def _search(self, weights: Sequence[Group], jobs: list[Job], settings: DecodingConfig) -> list[_Outcome]:
        search = search_of(settings, self._tokenizers)
        outcomes: dict[int, _Outcome] = {}
        batcher = Batcher(settings.batch_size, search.beams, self._token_budget, self._engine.compiles_each_shape)
        for batch in batcher.batches(jobs):
            self.before_batch()
            found = self._run(weights, batch, search)
            outcomes |= {
                index: self._outcome(Found(*(x[row] for x in found))) for row, index in enumerate(batch.members)
            }
        return [outcomes[index] for index in range(len(jobs))]

    def _run(self, weights: Sequence[Group], batch: Batch, search: Search) -> Found:
        # Sizes travel as the shapes of arrays, which is how a compiled program knows them.
        arrays = (*batch.arrays, np.zeros((batch.slots, batch.intake), np.int32))
        began = time.perf_counter()
        found = self._engine.fetch(self._searcher(search)(list(weights), *self._engine.put(arrays)))
        if (shape := (search, *(x.shape for x in arrays if self._engine.compiles_each_shape))) not in self.shapes:
            self.shapes.add(shape)
            self.first_run_seconds += time.perf_counter() - began
        return Found(*found)

    def _outcome(self, found: Found) -> _Outcome:
        hypotheses = [
            Translation(as_one_line(self._tokenizers.target.decode(ids[: length - 1])), log_probability, score)
            for ids, length, log_probability, score in zip(*(x.tolist() for x in found[:4]), strict=True)
            if length
        ]
        return _Outcome(hypotheses, bool(found.is_cut), bool(found.is_finite))

    def _compile_search(self, search: Search) -> Any:
        def run(weights: list[Group], *arrays: Tensor) -> Found:
            slots, intake = shape_of(arrays[-1])
            predictor = Ensemble(self._models, weights, self.is_compiled_for_gpu)
            return search_all(predictor, Requests(*arrays[:-1]), slots, intake, search)

        # In true fp32, cuBLAS's first choice of kernel leaves much of a GPU idle on so few rows.
        is_tuned = self._engine.runtime.precision == "fp32" and not self._engine.runtime.tf32
        return self._engine.compile_for_any_size(run, _TUNED if is_tuned else QUICK_TO_COMPILE)


def _key(settings: DecodingConfig, *place: int) -> int:
    """A draw depends on the seed and its place in the input alone."""
    return int(np.random.SeedSequence([settings.seed, *place]).generate_state(1)[0] >> 1) if settings.is_sampling else 0


def _hypotheses(line: _Line, outcomes: list[_Outcome], draws: int, is_sampling: bool) -> list[Translation]:
    """Of the whole line, from the outcomes of its parts."""
    if not outcomes:
        return []
    remaining, nothing = iter(outcomes), [Translation("", 0.0, 0.0)] * draws
    parts = [[h for _ in range(draws) for h in next(remaining).hypotheses] if ids else nothing for ids in line.sources]
    if is_sampling:
        return [joined(draw, line.gaps) for draw in zip(*parts, strict=False)]
    return best_joined(parts, line.gaps)
