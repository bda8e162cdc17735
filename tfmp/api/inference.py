"""Translating and scoring files with a trained model."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import Trained, open_ensemble, run_folder
from tfmp.config import Corpus, DataConfig, load_config
from tfmp.data.identity import ensure_present, is_rereadable
from tfmp.data.language_codes import Languages
from tfmp.data.readers import read_bare_pairs
from tfmp.data.readers.records import DROPPED
from tfmp.data.readers.warnings import collecting_warnings
from tfmp.data.token_cache import in_chunks
from tfmp.engines.choosing import choose_inference_runtime
from tfmp.engines.opening import load_framework
from tfmp.engines.runtime import ENGINE_NAMES, Runtime
from tfmp.generate.loaded import LoadedModel
from tfmp.hardware.driver import start_first_gpu
from tfmp.hardware.nvml import query_gpus
from tfmp.logs import log
from tfmp.processes.background import in_background


@dataclass(frozen=True)
class ModelChoice:
    """Precision and device come from `settings` alone, however the model was trained."""

    model_dirs: Sequence[Path]  # several make an ensemble
    checkpoint: str | None = None
    raw_weights: bool = False
    mixed_precision: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # top-level config keys

    def runtime(self) -> Runtime:
        return choose_inference_runtime(load_config([], flags=self.settings), self.mixed_precision, query_gpus())

    def members(self) -> list[Trained]:
        return open_ensemble(self.model_dirs, self.checkpoint, self.raw_weights)

    def load(self) -> LoadedModel:
        runtime = self.runtime()
        if runtime.device == "gpu":
            in_background(start_first_gpu)
        members = self.members()
        log.info(
            f"Using {'the ensemble of ' * (len(members) > 1)}{' and '.join(each.description for each in members)}, "
            f"in {runtime.precision} with {ENGINE_NAMES[runtime.backend]} on the {runtime.device.upper()}"
        )
        load_framework(runtime.backend)
        return LoadedModel(members, runtime)


@dataclass(frozen=True)
class PairFiles:
    """Two files, or one with both sides, as the keys of a corpus."""

    source: Path | None
    targets: Sequence[Path]
    settings: Sequence[str] = ()  # other keys of a corpus, as `key=value`
    languages: Languages = (None, None)  # that the model is to read and write

    def corpora(self, model_dir: Path) -> tuple[list[Corpus], DataConfig]:
        """One for each reference, and the run's settings for reading them."""
        run = RunDirectory.existing(run_folder(model_dir))
        data = run.read_config().data
        shared = data.model_dump(mode="json", include={"source_language", "target_language", "tfds_dir"})
        files: list[dict[str, Any]] = [
            {"source": str(self.source), "target": str(target)} for target in self.targets if self.source
        ]
        overrides = [f"data.eval.{setting}" for setting in self.settings]
        corpora = []
        for keys in files or [{"path": self.source and str(self.source)}]:
            (corpus,) = load_config([{"data": shared | {"eval": keys}}], overrides).data.eval_sets
            if any(self.languages) and run.read_tokenizers(data.source_end_token).prompted(data.prompt).told_sides:
                stored = self.languages[:: -1 if corpus.reverse else 1]  # they also pick the sides of a memory
                asked = dict(zip(("source_language", "target_language"), stored, strict=True))
                corpus = corpus.model_copy(update={key: getattr(corpus, key) or name for key, name in asked.items()})
            if corpus.tfds:
                ensure_present(corpus, data)
            corpora.append(corpus)
        return corpora, data

    def languages_of(self, corpus: Corpus, data: DataConfig, loaded: LoadedModel) -> Languages:
        """Those that were asked for, by a flag or by the corpus's own keys."""
        is_own = loaded.tokenizers.told_sides and (corpus.reverse or corpus.source_language or corpus.target_language)
        source, target = corpus.direction(data) if is_own else (None, None)
        return self.languages[0] or source, self.languages[1] or target


def score_files(
    model: ModelChoice, files: PairFiles, prefix: str | None, most_tokens: int | None
) -> Iterator[list[float]]:
    """A stretch at a time, with NaN for a dropped row. Files that cannot all be scored are refused at the start."""
    (corpus,), data = files.corpora(model.model_dirs[0])
    are_files = is_rereadable(corpus)
    if are_files:
        with collecting_warnings():
            sum(1 for _ in read_bare_pairs(corpus, data))
    chunks = in_chunks(read_bare_pairs(corpus, data))
    first = list(itertools.islice(chunks, 1))
    loaded = model.load()
    if are_files:
        with collecting_warnings():
            loaded.require_scorable(read_bare_pairs(corpus, data), str(corpus), most_tokens)
    asked = files.languages_of(corpus, data, loaded)
    done, prefix = 0, loaded.prefix_for(corpus.source_prefix if prefix is None else prefix, asked[1])
    languages = loaded.languages_for(asked)
    for chunk in itertools.chain(first, chunks):
        loaded.require_scorable(chunk, str(corpus), most_tokens, first_pair=done + 1)
        scores = loaded.score(chunk, prefix, languages, first_pair=done + 1)
        yield [math.nan if pair is DROPPED else score for pair, score in zip(chunk, scores, strict=True)]
        done += len(chunk)
