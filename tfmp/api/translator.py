"""Translation from Python."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from tfmp.api.configs import using_plugins
from tfmp.checkpoints.trained import open_ensemble
from tfmp.config import load_config
from tfmp.engines.choosing import choose_inference_runtime
from tfmp.engines.opening import as_guest, loaded_backend
from tfmp.errors import InputError, explaining_system_errors
from tfmp.generate.loaded import LoadedModel, require_n_best
from tfmp.generate.review import Review
from tfmp.generate.translation import Translation
from tfmp.hardware.nvml import query_gpus
from tfmp.logs import log


class SearchOptions(TypedDict, total=False):
    """Each is the run's own `decoding` key unless it is given."""

    beam_size: int | None
    batch_size: int | None
    length_penalty: float | None
    early_stop: bool | None
    source_prefix: str | None
    source_language: str | None
    target_language: str | None
    split_sentences: bool | None
    protect_codes: bool | None
    max_input_length: int | None
    max_output_length: int | None
    sampling_topk: int | None
    sampling_topp: float | None
    sampling_temperature: float | None
    seed: int | None


class Translator:
    """A run directory's model, or the ensemble of several. The arguments are the flags of `tfmp translate`."""

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        checkpoint: str | int | None = None,
        backend: str | None = None,
        device: str = "auto",
        precision: str = "fp32",
        raw_weights: bool = False,
    ) -> None:
        folders = [model_dir] if isinstance(model_dir, str | os.PathLike) else list(model_dir)
        if not folders:
            raise InputError("The list of run directories is empty. Give at least one.")
        wishes = {"backend": backend or loaded_backend(), "device": device, "precision": precision}
        with explaining_system_errors(), as_guest():
            runtime = choose_inference_runtime(load_config([], flags=wishes), False, query_gpus())
            choice = None if checkpoint is None else str(checkpoint)
            with using_plugins(runtime.backend):
                members = open_ensemble(list(map(Path, folders)), choice, raw_weights)
            self._loaded = LoadedModel(members, runtime, configure=False)

    def translate(
        self,
        lines: Iterable[str],
        *,
        target_prefix: Iterable[str] | None = None,
        glossary: str | os.PathLike[str] | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[str]:
        """The best translation of each line. `target_prefix` has, for each line, the text that it must begin with."""
        found, review = self.search(lines, target_prefix=target_prefix, glossary=glossary, **options), Review()
        for line, hypotheses in enumerate(found, 1):
            review.count(line, hypotheses[0].problems)
        if review.flagged:
            log.warning(f"{review.summary()}. `Translator.search` gives each one's `problems`.")
        return [hypotheses[0].text for hypotheses in found]

    def search(
        self,
        lines: Iterable[str],
        *,
        target_prefix: Iterable[str] | None = None,
        glossary: str | os.PathLike[str] | None = None,
        n_best: int | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[list[Translation]]:
        """Up to `n_best` translations of each line, best first. If unset, all of the beam's, or one draw."""
        loaded, sources = self._loaded, _as_list(lines)
        settings = loaded.search_settings(options)
        require_n_best(1 if n_best is None else n_best, settings)
        with explaining_system_errors():
            review = Review(loaded.glossary_for(None if glossary is None else Path(glossary), settings))
        prefixes = None if target_prefix is None else _as_list(target_prefix)
        if prefixes is not None and len(prefixes) != len(sources):
            raise InputError(
                f"There are {len(sources)} lines and {len(prefixes)} target prefixes. Give one for each, or ''."
            )
        with loaded.engine.own_settings():
            found = loaded.translate(sources, settings, review, prefixes=prefixes, draws=n_best or 1)
        return [hypotheses[:n_best] for hypotheses in found]

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        source_prefix: str | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        max_scored_length: int | None = None,
    ) -> list[float]:
        """Each pair's log-probability in nats, end token included."""
        loaded, left, right = self._loaded, _as_list(sources), _as_list(targets)
        if len(left) != len(right):
            raise InputError(f"There are {len(left)} sources and {len(right)} targets. Give one for each.")
        loaded.require_scorable(zip(left, right, strict=True), "those given", max_scored_length)
        with loaded.engine.own_settings():
            prefix = loaded.prefix_for(source_prefix, target_language)
            languages = loaded.languages_for((source_language, target_language))
            return loaded.score(list(zip(left, right, strict=True)), prefix, languages)


def _as_list(lines: Iterable[str]) -> list[str]:
    if isinstance(lines, str):
        raise InputError("Pass a list of sentences, not one string.")
    texts = list(lines)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise InputError(f"Sentence {number} is not Unicode text: {text!r:.60}. Decode it as UTF-8 first.")
    return texts
