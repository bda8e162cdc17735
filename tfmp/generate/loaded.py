"""A trained model, or an ensemble of them, on a device, ready to translate and score."""

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfmp.checkpoints.store import Arrays
from tfmp.checkpoints.trained import Trained
from tfmp.config import DecodingConfig, load_config
from tfmp.data.glossary import Glossary, read_glossary
from tfmp.data.language_codes import Languages, as_trained, is_same_language, language_token
from tfmp.engines import Runtime, open_engine
from tfmp.engines.remedies import cuda_remedy
from tfmp.errors import HardwareError, InputError
from tfmp.generate.reading import LineReader
from tfmp.generate.review import Review
from tfmp.generate.scorer import Scorer, encode_pairs
from tfmp.generate.translation import Translation, not_finite
from tfmp.logs import log

_SCORING_SLOTS = 2048
_MOST_TOKENS_A_CHARACTER = 5  # its four bytes, and the space that is put before a line
# On a CPU, a larger batch loses more by outgrowing the processor's caches than it gains in the matmuls.
SEARCH_BUDGET = {"gpu": 16_384, "cpu": 2048}


class LoadedModel:
    def __init__(self, members: Sequence[Trained], runtime: Runtime, configure: bool = True) -> None:
        """The first member's settings hold for all."""
        try:
            self.engine = open_engine(replace(runtime, replicas=1, shares_gpu=True, keeps_programs=True), configure)
        except HardwareError as error:
            raise HardwareError(f"{error} {cuda_remedy(runtime.backend)} --device cpu needs none.") from error
        from tfmp.generate.generator import TextGenerator
        from tfmp.models.model import build_model

        self._has_told_of_prefixes = False
        self._members = [(member.description, member.config) for member in members]
        self.config, self.tokenizers = members[0].config, members[0].tokenizers
        models = [build_model(member.config.model, self.tokenizers.vocabulary, runtime.precision) for member in members]
        # XLA drops the cast that the model widens these by, and so a large one takes half the memory.
        narrows = runtime.xla and models[0].compute_dtype != "float32"
        self._narrowed = [{f"{name}.kernel" for name in model.dense_layers() if narrows} for model in models]
        self._dtype = models[0].compute_dtype
        self.load([member.weights for member in members])
        self.reader = LineReader([member.config for member in members], self.tokenizers)
        self.tags, self.seconds = self.reader.tags, 0.0  # the time that translating has taken
        self.decoder = TextGenerator(self.engine, models, self.reader, SEARCH_BUDGET[runtime.device])
        self.scorer = Scorer(self.engine, models, self.config.data.max_length, _SCORING_SLOTS)

    def load(self, weights: Sequence[Arrays]) -> None:
        self.weights: list[Any] = []  # first, so that the device never holds the old and the new
        with self.engine.explaining_memory_errors("Free the GPU, or pass --device cpu."):
            self.weights = self.engine.put(
                [
                    own | {name: own[name].astype(self._dtype) for name in narrowed}
                    for own, narrowed in zip(weights, self._narrowed, strict=True)
                ]
            )

    @property
    def takes_languages(self) -> bool:
        return bool(self.tokenizers.told_sides or self.tags.languages)

    def languages_for(self, given: Languages) -> Languages:
        """The run's own, but for those given. A model that cannot be told a language must have been trained on it."""
        for side, name, trained in zip(("source", "target"), given, self.config.trained_languages, strict=True):
            if name is None or side in self.tokenizers.told_sides or (side == "target" and self.tags.languages):
                continue
            if None not in trained and not any(is_same_language(name, str(each)) for each in trained):
                known = " and ".join(sorted(map(str, trained)))
                raise InputError(
                    f"The {side}'s language is {name}, and this model was trained on {known}. "
                    "Use another model, or correct the language."
                )
            if side == "target" and trained != {self.config.languages[1] or ""}:
                log.warning(f"This model cannot be told its target language, so check that what it writes is {name}.")
        source, target = (name or own for name, own in zip(given, self.config.languages, strict=True))
        if self.tokenizers.prompt:
            sides = zip((source, target), self.config.trained_languages, strict=True)
            source, target = (name and as_trained(name, trained) for name, trained in sides)
        self.tokenizers.between((source, target))
        return source, target

    def prefix_for(self, given: str | None, target_language: str | None = None) -> str:
        """What is put before each source. A model that was always trained with one is lost without it."""
        if given is None and target_language and self.tags.languages:
            return f"{language_token(target_language, self.tags.languages)} "
        prefix = self.config.decoding.source_prefix if given is None else given
        for name, config in self._members if given is None else ():
            if (config.decoding.source_prefix or "") != (prefix or ""):
                raise InputError(
                    f"{name} has the source prefix {config.decoding.source_prefix or ''!r}, and the first model has "
                    f"{prefix or ''!r}. Pass the one for all of them as --source_prefix."
                )
        trained = dict.fromkeys(corpus.source_prefix for corpus in self.config.data.train)
        if prefix is None and len(trained) == 1 and all(trained) and not self._has_told_of_prefixes:
            self._has_told_of_prefixes = True
            log.info(
                f"In training, every source began with {next(iter(trained))!r}. If yours do not, pass --source_prefix."
            )
        return prefix or ""

    def glossary_for(self, path: Path | None, settings: DecodingConfig) -> Glossary | None:
        if path is None:
            return None
        if settings.is_sampling:
            raise InputError(
                "--glossary needs a search, to make sure of its terms. Pass --beam_size, and do not sample."
            )
        glossary = read_glossary(path, (settings.source_language, settings.target_language))
        way = "marked for the model" if self.reader.marks_terms else "required of the search"
        log.info(f"The {len(glossary):,} term(s) of {path} are {way}")
        return glossary

    def translate(
        self,
        lines: Sequence[str],
        settings: DecodingConfig,
        review: Review,
        numbers: Sequence[int] | None = None,
        prefixes: Sequence[str] | None = None,
        draws: int = 1,
    ) -> list[list[Translation]]:
        """With all that the review finds in each line's first hypothesis."""
        began = time.perf_counter()
        self.tags.require_choice(lines, settings.source_prefix or "", numbers)
        found = self.decoder.translate(self.weights, lines, settings, numbers, prefixes, draws, review.glossary)
        sources = [self.tags.split(line, settings.source_prefix or "")[1] for line in lines]
        languages = settings.source_language, settings.target_language
        for hypotheses, more in zip(
            found, review.check(sources, [each[0].text for each in found], languages), strict=True
        ):
            if more:
                hypotheses[0] = replace(hypotheses[0], problems=(*hypotheses[0].problems, *more))
        self.seconds += time.perf_counter() - began
        return found

    def score(
        self, pairs: Sequence[tuple[str, str]], prefix: str, languages: Languages, first_pair: int = 1
    ) -> list[float]:
        self.tags.require_choice((source for source, _ in pairs), prefix, itertools.count(first_pair))
        masked = [self.reader.masked_pair(pair, prefix, self.config.decoding) for pair in pairs]
        scores = self.scorer.score(self.weights, encode_pairs(self.tokenizers.between(languages), masked)).tolist()
        for number, score in enumerate(scores, first_pair):
            if not math.isfinite(score):
                raise not_finite(f"pair {number}", self.engine.runtime.precision)
        return list(scores)

    def search_settings(self, changes: Mapping[str, Any]) -> DecodingConfig:
        """The run's own, but for the changes that are not None. Asking for a beam turns the run's sampling off."""
        given = {key: value for key, value in changes.items() if value is not None}
        given["source_prefix"] = self.prefix_for(changes.get("source_prefix"), changes.get("target_language"))
        languages = self.languages_for((changes.get("source_language"), changes.get("target_language")))
        given["source_language"], given["target_language"] = languages
        own = self.config.decoding.model_dump()
        own = {key: value for key, value in own.items() if not (key.startswith("sampling_") and "beam_size" in given)}
        settings = load_config([], flags={"decoding": own | given}).decoding
        if settings.is_sampling and given.get("beam_size", 1) > 1:
            raise InputError(
                "Sampling draws tokens in place of a beam search. Leave out --beam_size; --n_best N gives N draws."
            )
        if "seed" in given and not settings.is_sampling:
            log.warning("--seed has no effect on a search. To sample, pass --sampling_topk or another --sampling flag.")
        return settings

    def require_scorable(
        self, pairs: Iterable[tuple[str, str]], name: str, most_tokens: int | None = None, first_pair: int = 1
    ) -> None:
        """Scoring needs memory by the square of a pair's length, and a host that runs out kills the process."""
        limit = most_tokens or max(self.config.decoding.max_scored_length, self.config.data.max_length)
        positions = min(config.model.position_limit or limit + 1 for _, config in self._members)
        bound, remedy = "--max_scored_length", ", or raise that limit if there is memory for it"
        if positions <= limit:
            limit, bound, remedy = positions, "the model's positions", ""
        signs = 1 + self.tokenizers.opening_length
        for number, pair in enumerate(pairs, first_pair):
            for text, tokenizer in zip(pair, (self.tokenizers.source, self.tokenizers.target), strict=True):
                may_be_long = len(text) + signs >= limit // _MOST_TOKENS_A_CHARACTER
                if may_be_long and (length := len(tokenizer.encode([text])[0]) + signs) > limit:
                    raise InputError(
                        f"Pair {number} of {name} has {length:,} tokens on one side, over {bound} ({limit:,}). "
                        f"Split it into sentences{remedy}."
                    )


def require_n_best(n_best: int, settings: DecodingConfig) -> None:
    if n_best < 1:
        raise InputError(f"--n_best is {n_best}. Make it at least 1.")
    if n_best > settings.beam_size and not settings.is_sampling:
        raise InputError(f"--n_best is {n_best}, more than the beam ({settings.beam_size}). Raise --beam_size.")
