"""Evaluation during training: each set's loss, and its BLEU and chrF."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from typing import Any

from tfmp.data.held_out import HeldOut
from tfmp.data.tokenizer import Tokenizers
from tfmp.engines.base import Group
from tfmp.errors import InputError
from tfmp.generate.evaluation import EvaluationSet, describe_evaluation
from tfmp.generate.generator import TextGenerator
from tfmp.generate.precompiling import Call, precompiling
from tfmp.generate.reading import LineReader
from tfmp.generate.scorer import Scorer
from tfmp.training.step import TrainingStep
from tfmp.training.task import Evaluation

_MOST_SCORING_SLOTS = 4096
_SAMPLES = 3
_POLL_SECONDS = 0.1


class Validator:
    """Evaluates on the first replica, in shapes no larger than a training micro-batch."""

    def __init__(
        self, sets: Sequence[HeldOut], tokenizers: Tokenizers, step: TrainingStep, model: Any, precompiles: bool = False
    ) -> None:
        self._precompiles = precompiles
        self._precompiled: Future[None] | None = None
        self._config = config = step.task.config
        self._step, budget = step, step.task.shape.batch_tokens
        reader = LineReader([config], tokenizers)
        self.scorer = Scorer(step.engine, [model], config.data.max_length, min(budget, _MOST_SCORING_SLOTS))
        self._sets = [(each, self._prepared(each, reader, budget)) for each in sets]
        self.decoder = TextGenerator(step.engine, [model], reader, budget, tolerates_overflow=True)

    def _prepared(self, held_out: HeldOut, reader: LineReader, budget: int) -> EvaluationSet:
        prepared = EvaluationSet.of(held_out, self._config, reader)
        for number, pair in enumerate(prepared.encoded, 1):
            if (length := self.scorer.length_of(pair)) > (limit := self._config.model.position_limit or length):
                raise InputError(
                    f"Pair {number} of {held_out.corpus} has {length:,} tokens, and the model has {limit:,} positions. "
                    "Split or remove it."
                )
            if length > budget:
                raise InputError(
                    f"Pair {number} of {held_out.corpus} has {length:,} tokens, more than a whole batch "
                    f"({budget:,}). Split or remove it, or raise `train.batch_tokens`."
                )
        return prepared

    @contextmanager
    def precompiling(self, may_use_gpu: threading.Event) -> Iterator[None]:
        if not self._precompiles or self.scorer.shapes:  # an evaluation before training has compiled them
            yield
            return

        def calls() -> list[Call]:
            return [call for _, prepared in self._sets for call in prepared.calls(self.scorer, self.decoder)]

        self._step.prepare()  # or two threads would trace at once, and delay the first step
        with precompiling(self._step.engine, self._weights(), calls, may_use_gpu) as self._precompiled:
            yield

    def _weights(self) -> Group:
        return self._step.weights("ema" if self._config.optimizer.ema_decay else "weights")

    def evaluate(self, before: Mapping[str, Mapping[str, float]], abandoned: threading.Event) -> Evaluation:
        def go_on() -> None:
            if abandoned.is_set():
                raise CancelledError

        self.scorer.before_batch = self.decoder.before_batch = go_on
        while self._precompiled and wait([self._precompiled], _POLL_SECONDS).not_done:
            go_on()
        weights = self._weights()
        by_set: list[tuple[HeldOut, dict[str, Any]]] = []
        for held_out, prepared in self._sets:
            results, translations = prepared.evaluate([weights], self.scorer, self.decoder)
            samples = {"samples": _samples(held_out, translations)} if translations else {}
            by_set.append((held_out, results | samples))
        first, metric = by_set[0][1], self._config.train.eval_metric
        named = {each.corpus.name: results for each, results in by_set if each.corpus.name}
        width = max(map(len, named), default=0)
        return Evaluation(
            score=-first[metric] if metric == "loss" else first[metric],
            fields=first | ({"sets": named} if named else {}),
            lines=[
                (f"{each.corpus.name:{width}} | " if each.corpus.name else "")
                + describe_evaluation(results, before.get(each.digest, {}))
                for each, results in by_set
            ],
            by_set={each.digest: _finite_scores(results) for each, results in by_set},
        )


def _finite_scores(results: Mapping[str, Any]) -> dict[str, float]:
    scores = {key: results[key] for key in ("loss", "bleu", "chrf")}
    return {key: score for key, score in scores.items() if score is not None and math.isfinite(score)}


def _samples(held_out: HeldOut, translations: Sequence[str]) -> list[dict[str, str]]:
    """The same few pairs at every evaluation, spread over the set."""
    places = sorted({len(translations) * part // _SAMPLES for part in range(_SAMPLES)})
    texts = (
        (held_out.pairs[at][0].removeprefix(held_out.prefix), held_out.pairs[at][1], translations[at]) for at in places
    )
    return [dict(zip(("source", "reference", "translation"), each, strict=True)) for each in texts]
