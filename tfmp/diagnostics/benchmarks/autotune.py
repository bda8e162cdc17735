"""`batch_tokens: auto`: the fastest micro-batch that fits with a margin, for the same update."""

import json
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from tfmp.config.model import DEFAULT_FAMILY
from tfmp.data.stream import BatchShape
from tfmp.diagnostics.benchmarks.fingerprint import step_fingerprint
from tfmp.diagnostics.benchmarks.measuring import Measurement, Request, measure_in_child, sizes_that_may_fit
from tfmp.diagnostics.benchmarks.memory import predicted_peak
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.diagnostics.checks.check_step import MEMORY_MARGIN
from tfmp.errors import OutOfMemoryError
from tfmp.files import digest_of, write_atomically
from tfmp.logs import format_gib, log
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide

_FORMAT = 1
_REQUEST = Request(steps=2, windows=3, window_seconds=0.5)
_NOISE = 0.01


class Tuning:
    """Starts the search, unless the batch is set or `memo` has the choice for this kind of machine."""

    def __init__(self, workload: Workload, processes: SideBySide, memo: Path | None = None) -> None:
        self.likeliest = workload
        self._memo, self._choices = memo, dict[str, dict[str, int]]()
        self._search: Future[tuple[Workload, bool]] | None = None
        if workload.config.train.batch_tokens != "auto":
            return
        # A choice for a GPU that others hold a part of is no choice for the whole GPU, nor the other way round.
        room = [processes.found_free, round((processes.free_memory or 0) / 2**30)]
        self._key = digest_of([step_fingerprint(workload, processes.gpu_query), room])
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._choices = dict(json.loads(memo.read_text())["choices"]) if memo else {}
            self.likeliest = replace(workload, shape=BatchShape(**self._choices[self._key]))
            return
        if needs_no_trial(whole := workload.auto_sizes()[0], processes):
            log.info(
                f"Taking each update in one micro-batch, which needs about {format_gib(predicted_peak(whole))} of the "
                f"{format_gib(processes.free_memory or 0)} that are free"
            )
            self.likeliest = whole
            return
        note = f"; {memo} will remember it" if memo else ""
        log.info(f"Finding the fastest `train.batch_tokens` in {workload.runtime.precision}{note}")
        candidates = _candidates(workload, processes)
        self.likeliest = candidates[0]
        self._search = in_background(lambda: search(candidates, processes))

    def result(self) -> Workload:
        if self._search is None:
            return self.likeliest
        best, was_disturbed = self._search.result()
        if self._memo and not was_disturbed:
            choices = self._choices | {self._key: asdict(best.shape)}
            write_atomically(self._memo, json.dumps({"format": _FORMAT, "choices": choices}))
        return best


def needs_no_trial(largest: Workload, processes: SideBySide) -> bool:
    """Dividing an update only adds work. The prediction has been held against a GPU for the fused Transformer alone."""
    is_predictable = largest.config.model.type == DEFAULT_FAMILY and "attention" in largest.kernels.fused
    return is_predictable and largest.shape.micro_batches == 1 and processes.is_roomy_for(predicted_peak(largest))


def _candidates(workload: Workload, processes: SideBySide) -> list[Workload]:
    largest = workload.auto_sizes()[0]
    sizes = sizes_that_may_fit(largest, processes, MEMORY_MARGIN)
    if sizes[0].shape != largest.shape:
        log.info(
            f"  over {sizes[0].shape.batch_tokens:,}: predicted not to fit in the "
            f"{format_gib(processes.free_memory or 0)} that are free"
        )
    return sizes


def search(candidates: list[Workload], processes: SideBySide) -> tuple[Workload, bool]:
    """Goes down until one fits, and on while smaller is faster. Also says whether another program came meanwhile.

    The first two compile side by side. Where a GPU has no room for that, the largest that fits is taken.
    """

    def start(candidate: Workload) -> Future[Measurement]:
        return in_background(lambda: measure_in_child(candidate, _REQUEST, processes))

    is_roomy = processes.fit_together(*map(predicted_peak, candidates[:2]))
    trials = [start(candidate) for candidate in candidates[: 2 if is_roomy else 1]]
    best: tuple[Workload, float] | None = None
    was_disturbed = False
    for index, candidate in enumerate(candidates):
        tokens = candidate.shape.batch_tokens
        try:
            measured = (trials[index] if index < len(trials) else start(candidate)).result()
        except OutOfMemoryError:  # any other failure is not about size, and ends the search
            log.info(f"  {tokens:,}: out of memory")
            continue
        was_disturbed |= processes.found_free and not measured.was_alone
        peak, limit = measured.peak_memory, processes.memory_limit(measured.memory_limit)
        is_tight = bool(peak and limit and peak > MEMORY_MARGIN * limit)
        memory = f", {format_gib(peak)}{', too little to spare' if is_tight else ''}" if peak else ""
        log.info(f"  {tokens:,}: {measured.tokens_per_s:,.0f} tokens/s{memory}")
        if best and measured.tokens_per_s < best[1] * (1 + _NOISE):
            break
        if not is_tight:
            best = candidate, measured.tokens_per_s
            if not is_roomy and candidate.runtime.device == "gpu":
                break
    if best is None:
        raise OutOfMemoryError(
            "Not even one row fits in memory with room to spare. Lower `data.max_length` or the model's size, "
            "or free the GPU."
        )
    return best[0], was_disturbed
