"""A trained model on a device, ready to translate and score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfmp.checkpoints.trained import Trained
from tfmp.config import DecodingConfig, load_config
from tfmp.decoding.scorer import Scorer, encode_pairs
from tfmp.engines import Runtime, open_engine
from tfmp.engines.remedies import cuda_remedy
from tfmp.errors import HardwareError, InputError
from tfmp.logs import log

_SCORING_SLOTS = 2048
_MOST_TOKENS_A_CHARACTER = 5  # its four bytes, and the space that is put before a line
# On a CPU, a larger batch loses more to copying its cache than it gains in the matmuls.
_SEARCH_SLOTS = {"gpu": 16_384, "cpu": 512}


class LoadedModel:
    def __init__(self, trained: Trained, runtime: Runtime, configure: bool = True) -> None:
        try:
            self.engine = open_engine(replace(runtime, replicas=1, shares_card=True), configure)
        except HardwareError as error:
            raise HardwareError(f"{error} {cuda_remedy(runtime.backend)} --device cpu needs none.") from error
        from tfmp.decoding.decoder import Decoder
        from tfmp.models.model import build_model

        self._has_told_of_prefixes = False
        self.config, self.tokenizers = trained.config, trained.tokenizers
        self.model = build_model(self.config.model, self.tokenizers.vocabulary, runtime.precision)
        with self.engine.explaining_memory_errors("Free the GPU, or pass --device cpu."):
            self.weights = self.engine.put(trained.weights)
        data = self.config.data
        self.decoder = Decoder(
            self.engine, self.model, self.tokenizers, data.length_limits, _SEARCH_SLOTS[runtime.device]
        )
        self.scorer = Scorer(self.engine, self.model, data.max_length, _SCORING_SLOTS)

    def prefix_for(self, given: str | None) -> str:
        """What is put before each source. A model that was always trained with one is lost without it."""
        prefix = self.config.decoding.source_prefix if given is None else given
        trained = dict.fromkeys(corpus.source_prefix for corpus in self.config.data.train)
        if prefix is None and trained and all(trained) and not self._has_told_of_prefixes:
            self._has_told_of_prefixes = True
            log.info(
                f"In training, every source began with one of {list(trained)}. If yours do not, pass --source_prefix."
            )
        return prefix or ""

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return [float(score) for score in self.scorer.score(self.weights, encode_pairs(self.tokenizers, pairs))]

    def search_settings(self, changes: Mapping[str, Any]) -> DecodingConfig:
        """The run's own, but for the changes that are not None."""
        given = {key: value for key, value in changes.items() if value is not None}
        given["source_prefix"] = self.prefix_for(changes.get("source_prefix"))
        return load_config([], flags={"decoding": self.config.decoding.model_dump() | given}).decoding

    def require_scorable(
        self, pairs: Iterable[tuple[str, str]], name: str, most_tokens: int | None = None, first_pair: int = 1
    ) -> None:
        """Scoring needs memory by the square of a pair's length, and a host that runs out kills the process."""
        limit = most_tokens or max(self.config.decoding.max_scored_length, self.config.data.max_length)
        for number, pair in enumerate(pairs, first_pair):
            for text, tokenizer in zip(pair, (self.tokenizers.source, self.tokenizers.target), strict=True):
                if (
                    len(text) >= limit // _MOST_TOKENS_A_CHARACTER
                    and (length := len(tokenizer.encode([text])[0])) >= limit
                ):
                    raise InputError(
                        f"Pair {number} of {name} has {length + 1:,} tokens on one side, over --max_scored_length "
                        f"({limit:,}). Split it into sentences, or raise that limit if there is memory for it."
                    )
