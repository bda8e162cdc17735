"""Translating, scoring and evaluating files with a trained model."""

import io
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from tfmp.api.output_file import opened_output, refuse_writing_over
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import open_trained
from tfmp.config import Corpus, DataConfig, load_config
from tfmp.data.identity import ensure_present, is_rereadable
from tfmp.data.readers import read_bare_pairs, with_prefix
from tfmp.data.readers.doubts import collecting_doubts
from tfmp.data.readers.lines import line_groups
from tfmp.data.readers.opening import open_bytes
from tfmp.data.readers.records import DROPPED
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


@dataclass(frozen=True)
class PairFiles:
    """Two files, or one with both sides, as the keys of a corpus."""

    source: Path | None
    targets: Sequence[Path]
    settings: Sequence[str] = ()  # other keys of a corpus, as `key=value`

    def corpora(self, model_dir: Path) -> tuple[list[Corpus], DataConfig]:
        """One for each reference, and the run's settings for reading them."""
        data = RunDirectory.existing(model_dir).read_config().data
        shared = data.model_dump(mode="json", include={"source_language", "target_language", "tfds_dir"})
        files: list[dict[str, Any]] = [
            {"source": str(self.source), "target": str(target)} for target in self.targets if self.source
        ]
        overrides = [f"data.eval.{setting}" for setting in self.settings]
        corpora = []
        for keys in files or [{"path": self.source and str(self.source)}]:
            (corpus,) = load_config([{"data": shared | {"eval": keys}}], overrides).data.eval_sets
            if corpus.tfds:
                ensure_present(corpus, data)
            corpora.append(corpus)
        return corpora, data


def score_files(
    model: ModelChoice, files: PairFiles, prefix: str | None, most_tokens: int | None
) -> Iterator[list[float]]:
    """A stretch at a time, with NaN for a dropped row. Files that cannot all be scored are refused at the start."""
    (corpus,), data = files.corpora(model.model_dir)
    are_files = is_rereadable(corpus)
    if are_files:
        with collecting_doubts():
            sum(1 for _ in read_bare_pairs(corpus, data))
    chunks = in_chunks(read_bare_pairs(corpus, data))
    first = list(itertools.islice(chunks, 1))
    loaded = model.load()
    if are_files:
        with collecting_doubts():
            loaded.require_scorable(read_bare_pairs(corpus, data), str(corpus), most_tokens)
    done, prefix = 0, loaded.prefix_for(corpus.source_prefix if prefix is None else prefix)
    for chunk in itertools.chain(first, chunks):
        loaded.require_scorable(chunk, str(corpus), most_tokens, first_pair=done + 1)
        scores = loaded.score([with_prefix(pair, prefix) for pair in chunk])
        yield [math.nan if pair is DROPPED else score for pair, score in zip(chunk, scores, strict=True)]
        done += len(chunk)


def evaluate_files(
    model: ModelChoice, files: PairFiles, search: Mapping[str, Any], language: str | None, most_tokens: int | None
) -> dict[str, Any]:
    corpora, data = files.corpora(model.model_dir)
    pairs, *others = ([pair for pair in read_bare_pairs(corpus, data) if pair is not DROPPED] for corpus in corpora)
    if not pairs:
        raise InputError(f"There are no pairs in {corpora[0]}. Give at least one.")
    # The files can differ in their blank last lines alone.
    references = [[*(target for _, target in each), *[""] * len(pairs)][: len(pairs)] for each in (pairs, *others)]
    loaded = model.load()
    loaded.require_scorable(pairs, str(corpora[0]), most_tokens)
    if (language := language or corpora[0].output_language(data)) is None:
        log.warning("The run states no target language to choose BLEU's tokeniser by. --target_language sets it.")
    settings = loaded.search_settings({"source_prefix": corpora[0].source_prefix, **search})
    prefix = settings.source_prefix or ""
    prefixed = [with_prefix(pair, prefix) for pair in pairs]
    evaluation = EvaluationSet(prefixed, loaded.tokenizers, TextMetrics(language, references[0]), references[1:])
    return evaluation.evaluate(loaded.weights, loaded.scorer, loaded.decoder, settings, prefix)
