"""Loss, perplexity, BLEU and chrF of one set of pairs."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfmp.config import Config, DecodingConfig
from tfmp.data.held_out import HeldOut
from tfmp.engines.base import Group
from tfmp.generate.metrics import TextMetrics
from tfmp.generate.reading import LineReader
from tfmp.generate.scorer import Scorer, encode_pairs

if TYPE_CHECKING:
    from tfmp.generate.generator import TextGenerator
    from tfmp.generate.precompiling import Call


class EvaluationSet:
    """Every pair counts once, blank and long ones too. BLEU and chrF also use any further references."""

    def __init__(
        self,
        pairs: Sequence[tuple[str, str]],
        reader: LineReader,
        settings: DecodingConfig,
        text_metrics: TextMetrics | None,
        more_references: Sequence[Sequence[str]] = (),
    ) -> None:
        """`settings` have the set's languages and its prefix, with which the sources may begin already."""
        self.pairs, self._settings = pairs, settings
        self._text_metrics, self._more_references = text_metrics, more_references
        masked = [reader.masked_pair(pair, settings.source_prefix or "", settings) for pair in pairs]
        told = reader.tokenizers.between((settings.source_language, settings.target_language))
        self.encoded = encode_pairs(told, masked)

    @classmethod
    def of(cls, held_out: HeldOut, config: Config, reader: LineReader) -> "EvaluationSet":
        """As training evaluates it."""
        source, target = held_out.corpus.direction(config.data)
        own = {"source_prefix": held_out.prefix, "source_language": source, "target_language": target}
        text_metrics = None
        if config.train.eval_metric != "loss":
            text_metrics = TextMetrics(target, [text for _, text in held_out.pairs], may_substitute=True)
        return cls(held_out.pairs, reader, config.decoding.model_copy(update=own), text_metrics)

    def loss(self, weights: Sequence[Group], scorer: Scorer) -> dict[str, Any]:
        """In nats a target token, with no label smoothing."""
        loss = -float(scorer.score(weights, self.encoded).sum()) / sum(len(target) for _, target in self.encoded)
        return {"pairs": len(self.pairs), "loss": loss, "perplexity": math.exp(min(loss, 700))}

    def measure(self, translations: Sequence[str]) -> dict[str, Any]:
        assert self._text_metrics is not None
        return self._text_metrics.measure(translations, [text for _, text in self.pairs], *self._more_references)

    def calls(self, scorer: Scorer, decoder: "TextGenerator") -> "list[Call]":
        """The programs that `evaluate` runs."""
        searches = decoder.calls([source for source, _ in self.pairs], self._settings) if self._text_metrics else []
        return scorer.calls(self.encoded) + searches

    def evaluate(
        self, weights: Sequence[Group], scorer: Scorer, decoder: "TextGenerator"
    ) -> tuple[dict[str, Any], list[str]]:
        """The results and any translations."""
        if self._text_metrics is None:
            return self.loss(weights, scorer) | {"bleu": None, "chrf": None}, []
        results, sources = self.loss(weights, scorer), [source for source, _ in self.pairs]
        best = [hypotheses[0].text for hypotheses in decoder.translate(weights, sources, self._settings)]
        return results | self.measure(best), best


def describe_evaluation(results: dict[str, Any], before: Mapping[str, float]) -> str:
    def score(key: str, digits: int) -> str:
        change = f" ({results[key] - before[key]:+.{digits}f})" if key in before else ""
        return f"{results[key]:.{digits}f}{change}"

    text = f"loss {score('loss', 4)} | perplexity {results['perplexity']:.2f}"
    if results["bleu"] is not None:
        text += f" | BLEU {score('bleu', 2)} | chrF {score('chrf', 2)}"
    return text
