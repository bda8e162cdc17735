"""Evaluation during training: the best checkpoint, and early stopping."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

from tfmp.checkpoints.manifest import Selection
from tfmp.config import Config, TrainConfig
from tfmp.data.held_out import HeldOut
from tfmp.data.tokenizer import Tokenizers
from tfmp.errors import InputError
from tfmp.generate.evaluation import EvaluationSet, describe_evaluation
from tfmp.generate.generator import TextGenerator
from tfmp.generate.metrics import TextMetrics
from tfmp.generate.scorer import Scorer
from tfmp.generate.source_tags import SourceTags
from tfmp.training.step.program import TrainingStep

_MOST_SCORING_SLOTS = 4096
_SAMPLES = 3


class Validator:
    """Evaluates on the first replica, in shapes no larger than a training micro-batch."""

    def __init__(
        self, config: Config, sets: Sequence[HeldOut], tokenizers: Tokenizers, step: TrainingStep, budget: int
    ) -> None:
        self._config = config
        self._trainer = step.trainer
        self._sets = [(each, self._prepared(each, tokenizers, budget)) for each in sets]
        self.scorer = Scorer(
            step.engine, [step.program.model], config.data.max_length, min(budget, _MOST_SCORING_SLOTS)
        )
        lengths, tags = config.data.length_limits, SourceTags.of(config, tokenizers.source)
        self.decoder = TextGenerator(
            step.engine, [step.program.model], tokenizers, lengths, budget, tolerates_overflow=True, tags=tags
        )

    def _prepared(self, held_out: HeldOut, tokenizers: Tokenizers, budget: int) -> EvaluationSet:
        text_metrics = None
        if self._config.train.eval_metric != "loss":
            language = held_out.corpus.output_language(self._config.data)
            text_metrics = TextMetrics(language, [target for _, target in held_out.pairs], may_substitute=True)
        prepared = EvaluationSet(held_out.pairs, tokenizers, text_metrics)
        for number, pair in enumerate(prepared.encoded, 1):
            if (length := max(map(len, pair))) > budget:
                raise InputError(
                    f"Pair {number} of {held_out.corpus} has {length:,} tokens, more than a whole batch "
                    f"({budget:,}). Split or remove it, or raise `train.batch_tokens`."
                )
        return prepared

    def evaluate(self, abandoned: threading.Event) -> list[dict[str, Any]]:
        """Each set's results. Ends before its next batch once it is abandoned."""

        def go_on() -> None:
            if abandoned.is_set():
                raise CancelledError

        self.scorer.before_batch = self.decoder.before_batch = go_on
        weights = self._trainer.group("ema" if self._config.optimizer.ema_decay else "weights")
        all_results = []
        for held_out, prepared in self._sets:
            results, translations = prepared.evaluate(
                [weights], self.scorer, self.decoder, self._config.decoding, held_out.prefix
            )
            all_results.append(results | ({"samples": _samples(held_out, translations)} if translations else {}))
        return all_results


def _samples(held_out: HeldOut, translations: Sequence[str]) -> list[dict[str, str]]:
    """The same few pairs at every evaluation, spread over the set."""
    places = sorted({len(translations) * part // _SAMPLES for part in range(_SAMPLES)})
    texts = (
        (held_out.pairs[at][0].removeprefix(held_out.prefix), held_out.pairs[at][1], translations[at]) for at in places
    )
    return [dict(zip(("source", "reference", "translation"), each, strict=True)) for each in texts]


def event_fields(sets: Sequence[HeldOut], results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first set's results, and under `sets` those of each one that has a name."""
    named = {each.corpus.name: result for each, result in zip(sets, results, strict=True) if each.corpus.name}
    return results[0] | ({"sets": named} if named else {})


def scores_at_start(sets: Sequence[HeldOut], results: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    return {
        each.digest: {
            key: result[key]
            for key in ("loss", "bleu", "chrf")
            if result[key] is not None and math.isfinite(result[key])
        }
        for each, result in zip(sets, results, strict=True)
    }


def evaluation_lines(
    sets: Sequence[HeldOut], results: Sequence[dict[str, Any]], selection: Selection, step: int
) -> list[str]:
    """One for each set, with the changes since step 0 where that was scored."""
    width = max(len(each.corpus.name or "") for each in sets)
    return [
        f"eval {step} | {f'{each.corpus.name:{width}} | ' if each.corpus.name else ''}"
        + describe_evaluation(result, selection.at_start.get(each.digest, {}) if step else {})
        for each, result in zip(sets, results, strict=True)
    ]


def updated_selection(selection: Selection, results: dict[str, Any], step: int, train: TrainConfig) -> Selection:
    score = results[train.eval_metric] * (-1 if train.eval_metric == "loss" else 1)
    updated = selection.model_copy()
    if math.isfinite(score) and (updated.best_score is None or score > updated.best_score):
        updated.best_step, updated.best_score = step, score
    # An evaluation at an odd last step uses no patience, so a run that is extended stays the same run.
    if step % train.eval_every == 0:
        to_beat = -math.inf if updated.score_to_beat is None else updated.score_to_beat
        if score > to_beat + train.early_stopping.min_improvement:
            updated.score_to_beat, updated.evaluations_without_gain = score, 0
        else:
            updated.evaluations_without_gain += 1
    return updated
