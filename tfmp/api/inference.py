"""Translating, scoring and evaluating files with a trained model."""

import io
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from tfmp.api.output_file import opened_output, refuse_writing_over
from tfmp.checkpoints.trained import open_trained
from tfmp.config import load_config
from tfmp.data.readers.lines import line_groups, open_bytes, read_parallel_text
from tfmp.data.token_cache import in_chunks
from tfmp.decoding.evaluation import EvaluationSet
from tfmp.decoding.loaded import LoadedModel
from tfmp.decoding.metrics import TextMetrics
from tfmp.decoding.translation import Translation
from tfmp.engines.choosing import choose_inference_runtime
from tfmp.engines.runtime import ENGINE_NAMES
from tfmp.errors import InputError
from tfmp.hardware.cards import survey_cards
from tfmp.logs import format_duration, log


@dataclass(frozen=True)
class ModelChoice:
    """Precision and device come from `settings` alone, however the model was trained."""

    model_dir: Path
    checkpoint: str | None = None
    raw_weights: bool = False
    mixed_precision: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # top-level config keys

    def load(self) -> LoadedModel:
        runtime = choose_inference_runtime(load_config([], flags=self.settings), self.mixed_precision, survey_cards())
        trained = open_trained(self.model_dir, self.checkpoint, self.raw_weights)
        log.info(
            f"Using {trained.description}, in {runtime.precision} with {ENGINE_NAMES[runtime.backend]} "
            f"on the {runtime.device.upper()}"
        )
        return LoadedModel(trained, runtime)


def translate_file(
    model: ModelChoice,
    source: Path | None,
    output: Path | None,
    search: Mapping[str, Any],
    n_best: int,
    as_line: Callable[[list[Translation]], str],
) -> None:
    """From stdin and to stdout where there is no path. Lines are answered as they arrive."""
    with ExitStack() as files:
        stream = files.enter_context(open_bytes(source)) if source else sys.stdin.buffer
        refuse_writing_over(cast(IO[bytes], stream), output)
        loaded = model.load()
        settings = loaded.search_settings(search)
        if n_best > settings.beam_size:
            raise InputError(f"--n_best is {n_best}, more than the beam ({settings.beam_size}). Raise --beam_size.")
        write = files.enter_context(opened_output(output))
        done, seconds = 0, 0.0
        for lines in line_groups(cast(io.BufferedIOBase, stream), str(source or "stdin")):
            began = time.perf_counter()
            results = loaded.decoder.translate(loaded.weights, lines, settings, first_line=done + 1)
            done, seconds = done + len(lines), seconds + time.perf_counter() - began
            write("".join(as_line(found) + "\n" for found in results))
    log.info(
        f"Translated {done:,} line(s) in {format_duration(seconds)}, of which the first batch of each of "
        f"{len(loaded.decoder.shapes)} shape(s), compiling, took {format_duration(loaded.decoder.first_run_seconds)}"
    )


def score_files(model: ModelChoice, source: Path, target: Path, most_tokens: int | None) -> Iterator[list[float]]:
    """The scores, a stretch of pairs at a time. Files that cannot all be scored are refused before any is."""
    are_files, name = source.is_file() and target.is_file(), f"{source} and {target}"
    if are_files:
        sum(1 for _ in read_parallel_text(source, target))
    chunks = in_chunks(read_parallel_text(source, target))
    first = list(itertools.islice(chunks, 1))
    loaded = model.load()
    if are_files:
        loaded.require_scorable(read_parallel_text(source, target), name, most_tokens)
    done = 0
    for chunk in itertools.chain(first, chunks):
        loaded.require_scorable(chunk, name, most_tokens, first_pair=done + 1)
        yield loaded.score(chunk)
        done += len(chunk)


def evaluate_files(
    model: ModelChoice,
    source: Path,
    targets: Sequence[Path],
    search: Mapping[str, Any],
    language: str | None,
    most_tokens: int | None,
) -> dict[str, Any]:
    pairs, *others = (list(read_parallel_text(source, target)) for target in targets)
    if not pairs:
        raise InputError(f"{source} and {targets[0]} are empty. Give at least one pair.")
    # The files can differ in their blank last lines alone.
    references = [[*(target for _, target in each), *[""] * len(pairs)][: len(pairs)] for each in (pairs, *others)]
    loaded = model.load()
    loaded.require_scorable(pairs, f"{source} and {targets[0]}", most_tokens)
    if (language := language or loaded.config.data.target_language) is None:
        log.warning("The run states no target language to choose BLEU's tokeniser by. --target_language sets it.")
    evaluation = EvaluationSet(pairs, loaded.tokenizers, TextMetrics(language, references[0]), references[1:])
    return evaluation.evaluate(loaded.weights, loaded.scorer, loaded.decoder, loaded.search_settings(search))
