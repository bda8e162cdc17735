"""Loss, perplexity, BLEU and chrF of one set of pairs."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfmp.config import DecodingConfig
from tfmp.data.language_codes import Languages
from tfmp.data.tokenizer import Tokenizers
from tfmp.engines.base import Group
from tfmp.generate.metrics import TextMetrics
from tfmp.generate.scorer import Scorer, encode_pairs

if TYPE_CHECKING:
    from tfmp.generate.generator import TextGenerator


class EvaluationSet:
    """Every pair counts once, blank and long ones too. BLEU and chrF also use any further references."""

    def __init__(
        self,
        pairs: Sequence[tuple[str, str]],
        tokenizers: Tokenizers,
        text_metrics: TextMetrics | None,
        languages: Languages,
        more_references: Sequence[Sequence[str]] = (),
    ) -> None:
        self._more_references, self._languages = more_references, languages
        self.pairs = pairs
        self.encoded = encode_pairs(tokenizers.between(languages), pairs)
        self._text_metrics = text_metrics

    def evaluate(
        self,
        weights: Sequence[Group],
        scorer: Scorer,
        decoder: "TextGenerator",
        settings: DecodingConfig,
        prefix: str = "",
    ) -> tuple[dict[str, Any], list[str]]:
        """The results and any translations. The sources already begin with `prefix`.

        The loss is in nats a target token, with no label smoothing.
        """
        loss = -float(scorer.score(weights, self.encoded).sum()) / sum(len(target) for _, target in self.encoded)
        results = {"pairs": len(self.pairs), "loss": loss, "perplexity": math.exp(min(loss, 700))}
        if self._text_metrics is None:
            return results | {"bleu": None, "chrf": None}, []
        sources, references = zip(*self.pairs, strict=True)
        bare, (source, target) = [text.removeprefix(prefix) for text in sources], self._languages
        own = {"source_prefix": prefix, "source_language": source, "target_language": target}
        settings = settings.model_copy(update=own)
        best = [hypotheses[0].text for hypotheses in decoder.translate(weights, bare, settings)]
        return results | self._text_metrics.measure(best, references, *self._more_references), best


def describe_evaluation(results: dict[str, Any], before: Mapping[str, float]) -> str:
    def score(key: str, digits: int) -> str:
        change = f" ({results[key] - before[key]:+.{digits}f})" if key in before else ""
        return f"{results[key]:.{digits}f}{change}"

    text = f"loss {score('loss', 4)} | perplexity {results['perplexity']:.2f}"
    if results["bleu"] is not None:
        text += f" | BLEU {score('bleu', 2)} | chrF {score('chrf', 2)}"
    return text
