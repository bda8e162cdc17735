"""Translates lines: from text to searches, and from what they found back to text."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfmp.config import DecodingConfig
from tfmp.data.tokenizer import Tokenizer, Tokenizers
from tfmp.decoding.batching import Batch, Batcher, Job, usual_limit
from tfmp.decoding.beams import Found, Requests, Search
from tfmp.decoding.long_lines import join_parts, split_line
from tfmp.decoding.predictor import Ensemble
from tfmp.decoding.search import search_all
from tfmp.decoding.shortlists import Sampling
from tfmp.decoding.translation import Translation, not_finite
from tfmp.engines.base import QUICK_TO_COMPILE, CompilerOptions, Engine, Group, Tensor
from tfmp.errors import InputError
from tfmp.kernels.tensors import shape_of
from tfmp.logs import log
from tfmp.models import TranslationModel

_LONG_LINES_NAMED = 3
_TUNED: CompilerOptions = QUICK_TO_COMPILE | {"xla_gpu_autotune_level": 4}


@dataclass(frozen=True)
class _Outcome:
    hypotheses: list[Translation]
    is_cut: bool
    is_finite: bool


def search_of(settings: DecodingConfig, target: Tokenizer) -> Search:
    sampling = None
    if settings.is_sampling:
        sampling = Sampling(settings.sampling_topk, settings.sampling_topp, settings.sampling_temperature or 1.0)
    beams, banned = 1 if sampling else settings.beam_size, tuple(target.banned_ids)
    return Search(beams, target.start_id, target.end_id, settings.length_penalty, settings.early_stop, banned, sampling)


class Decoder:
    """With several models, as their ensemble. Each call is given their weights."""

    def __init__(
        self,
        engine: Engine,
        models: Sequence[TranslationModel],
        tokenizers: Tokenizers,
        trained_lengths: tuple[int, int],
        token_budget: int,
        tolerates_overflow: bool = False,
    ) -> None:
        self.shapes: set[tuple[Any, ...]] = set()
        self.first_run_seconds = 0.0  # in the first batch of each shape, which compiles it
        self.before_batch: Callable[[], None] = lambda: None
        self.is_compiled_for_gpu = engine.runtime.xla and engine.runtime.device == "gpu"
        self._engine = engine
        self._models = models
        self._tokenizers = tokenizers
        self._trained_input, self._trained_output = trained_lengths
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
        spans, prefixes, draws = [], prefixes or [""] * len(lines), draws if settings.is_sampling else 1
        encoded = self._tokenizers.source.encode(
            [line.strip() and (settings.source_prefix or "") + line for line in lines]
        )
        for number, (line, ids, prefix) in enumerate(zip(lines, encoded, prefixes, strict=True), first_line):
            first, prefix_ids = len(jobs), self._prefix_ids(prefix, number, settings)
            for place, part in enumerate(self._parts_of(line, ids, number, settings, long_lines.append)):
                source_ids, forced = self._tokenizers.finish_source(part), [] if place else prefix_ids
                limit = usual_limit(len(source_ids)) + len(forced)
                jobs += [Job(source_ids, forced, _key(settings, number, place, draw), limit) for draw in range(draws)]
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
            _join(
                [[h for each in found[at : at + draws] for h in each.hypotheses] for at in range(0, len(found), draws)]
            )
            or [Translation(_as_one_line(prefix), 0.0, 0.0)]
            for found, prefix in zip(by_line, prefixes, strict=True)
        ]

    def _prefix_ids(self, prefix: str, number: int, settings: DecodingConfig) -> list[int]:
        if not prefix.strip():
            return []
        target = self._tokenizers.target
        (ids,) = target.encode([prefix])
        if len(ids) > (settings.max_output_length or len(ids)):
            raise InputError(
                f"The target prefix of line {number} has {len(ids):,} tokens, over --max_output_length "
                f"({settings.max_output_length:,}). Shorten it, or raise that limit."
            )
        if (written := target.decode(ids)) != prefix:
            log.warning(f"This model's tokenizer writes the target prefix of line {number} as {written!r:.80}.")
        return ids

    def _parts_of(
        self, line: str, ids: list[int], number: int, settings: DecodingConfig, warn: Callable[[str], None]
    ) -> list[list[int]]:
        tokenizer, length = self._tokenizers.source, len(ids) + self._tokenizers.source_end_token
        if not self._has_warned_of_unknown and tokenizer.unknown_id in ids:
            self._has_warned_of_unknown = True
            log.warning(
                f"Line {number} has text that this model's tokenizer does not know, so the model cannot see it. "
                "Later lines may too."
            )
        limit = settings.max_input_length or self._trained_input
        if length <= limit:
            if length > self._trained_input:
                warn(
                    f"Line {number} has {len(ids):,} tokens, more than the model was trained on "
                    f"({self._trained_input}), so some of it may go untranslated. "
                    f"--max_input_length {self._trained_input} translates it in parts."
                )
            return [ids] if ids else []
        parts = split_line(
            line, tokenizer, max(1, limit - self._tokenizers.source_end_token), settings.source_prefix or ""
        )
        warn(
            f"Line {number} has {len(ids):,} tokens, over --max_input_length (`decoding.max_input_length`, {limit}), "
            f"and is translated in {len(parts)} parts. One sentence a line translates better."
        )
        return parts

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
        """First within the usual limit, and then once more, with all the room allowed, where that was too little."""
        asked = settings.max_output_length and settings.max_output_length + 1
        longest = asked or self._trained_output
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
        search = search_of(settings, self._tokenizers.target)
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
            Translation(_as_one_line(self._tokenizers.target.decode(ids[: length - 1])), log_probability, score)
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


def _as_one_line(text: str) -> str:
    """Whatever bytes the model picks: anything that some reader takes for a line break, or for binary data."""
    return " ".join(text.splitlines()).replace("\0", "\ufffd")


def _join(parts: list[list[Translation]]) -> list[Translation]:
    if len(parts) < 2:
        return parts[0] if parts else []
    return [
        Translation(
            join_parts([part.text for part in same_rank]),
            sum(part.log_probability for part in same_rank),
            sum(part.score for part in same_rank) / len(same_rank),
        )
        for same_rank in zip(*parts, strict=False)
    ]
