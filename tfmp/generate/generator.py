"""Translates lines: from text to searches, and from what they found back to text."""

import functools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfmp.config import DecodingConfig
from tfmp.data.glossary import MARK, Glossary, Term
from tfmp.data.tokenizer import Tokenizers
from tfmp.engines.base import QUICK_TO_COMPILE, CompilerOptions, Engine, Group, Tensor
from tfmp.generate.batching import Batch, Batcher, Job, Sizes, usual_limit
from tfmp.generate.beams import Found, Requests, Search
from tfmp.generate.precompiling import Call
from tfmp.generate.predictor import Ensemble
from tfmp.generate.reading import Line, LineReader, Part
from tfmp.generate.scorer import program_identity
from tfmp.generate.search import search_all
from tfmp.generate.shortlists import Sampling
from tfmp.generate.translation import Problem, Translation, as_one_line, best_joined, joined, not_finite
from tfmp.generate.unmasking import unmasked
from tfmp.kernels.tensors import shape_of
from tfmp.logs import log
from tfmp.models.model import TranslationModel

_LONG_LINES_NAMED = 3
_CONSTRAINED_BEAMS = 8
_MOST_KEY_VALUES = 2**27  # times 16 in the cache, which is then 4 GiB in 16 bits
_UNKNOWN = Problem("unknown", "the model wrote a token that is no text")
_CUT = Problem("omission", "the translation reached the length limit")
_TUNED: CompilerOptions = QUICK_TO_COMPILE | {"xla_gpu_autotune_level": 4}


@dataclass(frozen=True)
class _Outcome:
    hypotheses: list[Translation]
    is_cut: bool
    is_finite: bool


@dataclass(frozen=True)
class _Task:
    """One search for one part."""

    part: Part
    job: Job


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
        other_ends=target.ids_of(target.chat.other_ends) if target.chat else (),
        line_ends=target.ids_of(target.chat.line_ends) if target.chat else (),
    )


class TextGenerator:
    """With several models, as their ensemble. Each call is given their weights."""

    def __init__(
        self,
        engine: Engine,
        models: Sequence[TranslationModel],
        reader: LineReader,
        token_budget: int,
        tolerates_overflow: bool = False,
    ) -> None:
        self.reader = reader
        self.shapes: set[tuple[Any, ...]] = set()
        self.first_run_seconds = 0.0  # in the first batch of each shape, which compiles it
        self.before_batch: Callable[[], None] = lambda: None
        self.is_compiled_for_gpu = engine.runtime.xla and engine.runtime.device == "gpu"
        self._engine = engine
        self._models = models
        self._tokenizers = reader.tokenizers
        self._token_budget = token_budget
        if (settings := models[0].settings).is_decoder_only:
            self._token_budget = min(token_budget, _MOST_KEY_VALUES // (settings.decoder_layers * settings.key_size))
        self._tolerates_overflow = tolerates_overflow  # with a warning, since an evaluation must not end a run
        self._compiled: dict[Search, set[Sizes]] = defaultdict(set)
        self._searcher = functools.cache(self._compile_search)

    def translate(
        self,
        weights: Sequence[Group],
        texts: Sequence[str],
        settings: DecodingConfig,
        numbers: Sequence[int] | None = None,
        prefixes: Sequence[str] | None = None,
        draws: int = 1,
        glossary: Glossary | None = None,
    ) -> list[list[Translation]]:
        """Each line's hypotheses, best first, or `draws` of them when sampling. Each begins with the line's prefix."""
        numbers, prefixes = numbers or range(1, len(texts) + 1), prefixes or [""] * len(texts)
        draws, long_lines = draws if settings.is_sampling else 1, list[str]()
        told = self._tokenizers.between((settings.source_language, settings.target_language))
        lines, spans, tasks = [], [], list[_Task]()
        for number, text, prefix in zip(numbers, texts, prefixes, strict=True):
            first, line = len(tasks), self.reader.read(text, prefix, number, settings, glossary, long_lines.append)
            tasks += self._tasks(line, number, told, settings, draws)
            lines.append(line)
            spans.append(slice(first, len(tasks)))
        for warning in long_lines[:_LONG_LINES_NAMED]:
            log.warning(warning)
        if (more := len(long_lines) - _LONG_LINES_NAMED) > 0:
            log.warning(f"The same goes for {more:,} more of the lines up to line {numbers[-1]:,}.")
        with self._engine.explaining_memory_errors("Lower --batch_size (`decoding.batch_size`) or --beam_size."):
            outcomes = self._search_twice(weights, [task.job for task in tasks], settings)
            if glossary:
                self._enforce_terms(weights, [task.part for task in tasks], outcomes, settings, glossary)
        by_line = [outcomes[span] for span in spans]
        self._tell_of_trouble(by_line, numbers)
        return [
            _hypotheses(line, found, draws, settings.is_sampling) or [Translation(as_one_line(prefix), 0.0, 0.0)]
            for line, found, prefix in zip(lines, by_line, prefixes, strict=True)
        ]

    def calls(self, texts: Sequence[str], settings: DecodingConfig) -> list[Call]:
        """One of each shape that translating them takes, unless a translation outgrows the usual limit."""
        told = self._tokenizers.between((settings.source_language, settings.target_language))
        lines = (self.reader.read(text, "", 1, settings, None, lambda _: None) for text in texts)
        jobs = [task.job for line in lines for task in self._tasks(line, 1, told, settings, 1)]
        search = search_of(settings, self._tokenizers)
        batches = self._batches(self._within_asked_limit(jobs, settings), search, settings)
        by_shape = {tuple(x.shape for x in batch.arguments): batch.arguments for batch in batches}
        return [(self._searcher(search), arrays) for arrays in by_shape.values()]

    def _tasks(
        self, line: Line, number: int, told: Tokenizers, settings: DecodingConfig, draws: int
    ) -> Iterator[_Task]:
        for place, part in enumerate(line.parts):
            for draw in range(draws if part.source_ids else 0):
                yield _Task(
                    part, self._job(told, part.source_ids, part.prefix_ids, _key(settings, number, place, draw))
                )

    def _job(
        self, told: Tokenizers, source: list[int], prefix: list[int], key: int, terms: tuple[list[int], ...] = ()
    ) -> Job:
        source, prefix = told.finish_source(source), [*told.openings[1], *prefix]
        limit = usual_limit(len(source)) + len(prefix) + sum(map(len, terms))
        return Job(source, prefix, key, min(limit, self.reader.positions), terms)

    def _enforce_terms(
        self,
        weights: Sequence[Group],
        parts: Sequence[Part],
        outcomes: list[_Outcome],
        settings: DecodingConfig,
        glossary: Glossary,
    ) -> None:
        """Where a term is missing, the model is given it in the source. If that fails too, the search must write it."""
        told = self._tokenizers.between((settings.source_language, settings.target_language))
        given: dict[int, set[Term]] = defaultdict(set)
        search = search_of(settings, told)
        for is_constrained in (False, True):
            by_search: dict[Search, dict[int, Job]] = defaultdict(dict)
            for index, (part, outcome) in enumerate(zip(parts, outcomes, strict=True)):
                best = outcome.hypotheses[0].text if part.terms and outcome.hypotheses else ""
                forms = {term: glossary.form_in(best, term) for term in part.terms}
                # Those that it has are kept as the model inflected them.
                ids = {term: self.reader.term_ids(form or term.translations[0]) for term, form in forms.items()}
                missing = {term for term in part.terms if ids[term] and not forms[term]}
                if missing or (
                    self.reader.marks_terms and not is_constrained and best.count(MARK) > part.text.count(MARK)
                ):
                    given[index] |= missing
                    terms = tuple(map(list, dict.fromkeys(map(tuple, filter(None, ids.values()))))) * is_constrained
                    job = self._job(told, self.reader.with_translations(part, given[index]), part.prefix_ids, 0, terms)
                    limit = min(job.limit, self._asked_limit(settings) or job.limit)
                    by_search[_constrained(search, terms) if terms else search][index] = replace(job, limit=limit)
            for each, jobs in by_search.items():
                for index, again in zip(jobs, self._search(weights, list(jobs.values()), each, settings), strict=True):
                    if again.hypotheses:  # or else the terms did not fit the length limit
                        outcomes[index] = replace(again, hypotheses=again.hypotheses[: settings.beam_size])

    def _asked_limit(self, settings: DecodingConfig) -> int | None:
        return settings.max_output_length and settings.max_output_length + 1 + self._tokenizers.opening_length

    def _within_asked_limit(self, jobs: Sequence[Job], settings: DecodingConfig) -> list[Job]:
        asked = self._asked_limit(settings)
        return [replace(job, limit=min(job.limit, asked or job.limit)) for job in jobs]

    def _tell_of_trouble(self, by_line: list[list[_Outcome]], numbers: Sequence[int]) -> None:
        numbered = list(zip(numbers, by_line, strict=True))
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
        asked, search = self._asked_limit(settings), search_of(settings, self._tokenizers)
        longest = min(asked or self.reader.trained_output, self.reader.positions)
        outcomes = self._search(weights, self._within_asked_limit(jobs, settings), search, settings)
        cut = [index for index, job in enumerate(jobs) if outcomes[index].is_cut and job.limit < longest]
        longer = [replace(jobs[index], limit=longest) for index in cut]
        for index, again in zip(cut, self._search(weights, longer, search, settings, is_retry=True), strict=True):
            # One that outgrows all that the model was trained on is a loop, and more of it would be no better.
            if asked or not again.is_cut:
                outcomes[index] = again
        return outcomes

    def _search(
        self,
        weights: Sequence[Group],
        jobs: list[Job],
        search: Search,
        settings: DecodingConfig,
        is_retry: bool = False,
    ) -> list[_Outcome]:
        """A retry has too few jobs to repay compiling a shape of their own."""
        outcomes: dict[int, _Outcome] = {}
        batches = list(self._batches(jobs, search, settings, self._compiled[search] if is_retry else ()))
        if self._engine.compiles_each_shape:
            self._compile_new(weights, batches, search)
        for batch in batches:
            self.before_batch()
            found = self._run(weights, batch.arguments, search)
            self._compiled[search].add(batch.sizes)
            outcomes |= {
                index: self._outcome(Found(*(x[row] for x in found))) for row, index in enumerate(batch.members)
            }
        return [outcomes[index] for index in range(len(jobs))]

    def _batches(
        self, jobs: Sequence[Job], search: Search, settings: DecodingConfig, compiled: Collection[Sizes] = ()
    ) -> Iterator[Batch]:
        limits = settings.batch_size, search.beams, self._token_budget
        return Batcher(*limits, self._engine.compiles_each_shape, search.terms, compiled).batches(jobs)

    def _compile_new(self, weights: Sequence[Group], batches: Sequence[Batch], search: Search) -> None:
        """On zeros, and only two at a time, as each takes its own memory."""
        began, compiled = time.perf_counter(), self._compiled[search]
        new = list({batch.sizes: batch.arguments for batch in batches if batch.sizes not in compiled}.values())
        for pair in zip(new[::2], new[1::2], strict=False):
            self.before_batch()
            zeros = [(list(weights), *self._engine.put(tuple(map(np.zeros_like, arrays)))) for arrays in pair]
            self._engine.load_side_by_side(self._searcher(search), zeros)
        self.first_run_seconds += time.perf_counter() - began

    def _run(self, weights: Sequence[Group], arrays: tuple[np.ndarray, ...], search: Search) -> Found:
        began = time.perf_counter()
        found = self._engine.fetch(self._searcher(search)(list(weights), *self._engine.put(arrays)))
        if (shape := (search, *(x.shape for x in arrays if self._engine.compiles_each_shape))) not in self.shapes:
            self.shapes.add(shape)
            self.first_run_seconds += time.perf_counter() - began
        return Found(*found)

    def _outcome(self, found: Found) -> _Outcome:
        target, hypotheses = self._tokenizers.target, []
        for ids, length, log_probability, score in zip(*(x.tolist() for x in found[:4]), strict=True):
            if length:
                text = target.decode(ids := ids[: length - 1])
                text = as_one_line(re.sub(r"\s*\n\s*", " ", text).strip() if target.chat else text)
                problems = [_UNKNOWN] * (target.unknown_id in ids or "\ufffd" in text) + [_CUT] * bool(found.is_cut)
                hypotheses.append(Translation(text, log_probability, score, tuple(problems)))
        return _Outcome(hypotheses, bool(found.is_cut), bool(found.is_finite))

    def _compile_search(self, search: Search) -> Any:
        def run(weights: list[Group], *arrays: Tensor) -> Found:
            slots, intake = shape_of(arrays[-1])
            predictor = Ensemble(self._models, weights, self.is_compiled_for_gpu)
            return search_all(predictor, Requests(*arrays[:4])._replace(terms=arrays[4:-1]), slots, intake, search)

        # In true fp32, cuBLAS's first choice of kernel leaves much of a GPU idle on so few rows.
        is_tuned = self._engine.runtime.precision == "fp32" and not self._engine.runtime.tf32
        identity = program_identity(self._models, repr(search), self.is_compiled_for_gpu)
        return self._engine.compile_for_any_size(run, _TUNED if is_tuned else QUICK_TO_COMPILE, identity)


def _key(settings: DecodingConfig, *place: int) -> int:
    """A draw depends on the seed and its place in the input alone."""
    return int(np.random.SeedSequence([settings.seed, *place]).generate_state(1)[0] >> 1) if settings.is_sampling else 0


def _constrained(search: Search, terms: Sequence[list[int]]) -> Search:
    """With a beam for each count of the terms' tokens and some to spare, in few sizes, as each is compiled."""

    def rounded(size: int, least: int) -> int:
        return least << (max(0, size - 1) // least).bit_length()

    beams = rounded(max(search.beams, sum(map(len, terms)) + 2), _CONSTRAINED_BEAMS)
    shape = rounded(len(terms), 4), rounded(max(map(len, terms), default=0) + 1, 16)
    # A length penalty would reward padding, which spreads a rare term's cost over more tokens.
    return replace(search, beams=min(beams, max(search.beams, 4 * _CONSTRAINED_BEAMS)), terms=shape, length_penalty=0.0)


def _hypotheses(line: Line, outcomes: list[_Outcome], draws: int, is_sampling: bool) -> list[Translation]:
    """Of the whole line, from the outcomes of its parts."""
    if not (outcomes or any(part.masked for part in line.parts)):
        return []
    remaining, parts = iter(outcomes), []
    for part in line.parts:
        if part.source_ids:
            parts.append([_finished(part, each) for _ in range(draws) for each in next(remaining).hypotheses])
        else:  # codes alone are copied
            parts.append([Translation(part.masked.source if part.masked else "", 0.0, 0.0, part.problems)] * draws)
    if is_sampling:
        return [joined(draw, line.gaps) for draw in zip(*parts, strict=False)]
    return best_joined(parts, line.gaps)


def _finished(part: Part, found: Translation) -> Translation:
    if not (part.masked or part.problems):
        return found
    text, repairs = unmasked(part.masked, found.text) if part.masked else (found.text, [])
    problems = (*(Problem("code", repair) for repair in repairs), *part.problems, *found.problems)
    return replace(found, text=text, problems=problems)
