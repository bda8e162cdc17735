"""Evaluation during training: the best checkpoint, and early stopping."""

import math
import threading
from concurrent.futures import CancelledError
from typing import Any

from tfmp.checkpoints.manifest import Selection
from tfmp.config import Config, TrainConfig
from tfmp.data.tokenizer import Tokenizers
from tfmp.decoding.decoder import Decoder
from tfmp.decoding.evaluation import EvaluationSet
from tfmp.decoding.metrics import TextMetrics
from tfmp.decoding.scorer import Scorer
from tfmp.errors import InputError
from tfmp.training.step.program import TrainingStep

_MOST_SCORING_SLOTS = 4096


class Validator:
    """Evaluates on the first replica, in shapes no larger than a training micro-batch."""

    def __init__(
        self,
        config: Config,
        pairs: list[tuple[str, str]],
        tokenizers: Tokenizers,
        step: TrainingStep,
        budget: int,
    ) -> None:
        self._config = config
        self._trainer = step.trainer
        self._prefix = (config.data.eval and config.data.eval.source_prefix) or ""
        language = config.data.eval.output_language(config.data) if config.data.eval else None
        metric = config.train.eval_metric
        self._set = EvaluationSet(
            pairs,
            tokenizers,
            None if metric == "loss" else TextMetrics(language, [target for _, target in pairs], may_substitute=True),
        )
        self.scorer = Scorer(step.engine, step.program.model, config.data.max_length, min(budget, _MOST_SCORING_SLOTS))
        self.decoder = Decoder(step.engine, step.program.model, tokenizers, config.data.length_limits, budget)
        for number, pair in enumerate(self._set.encoded, 1):
            if (length := max(map(len, pair))) > budget:
                raise InputError(
                    f"Pair {number} of {config.data.eval} has {length:,} tokens, more than a whole batch "
                    f"({budget:,}). Split or remove it, or raise `train.batch_tokens`."
                )

    def evaluate(self, abandoned: threading.Event) -> dict[str, Any]:
        """Ends before its next batch once it is abandoned."""

        def go_on() -> None:
            if abandoned.is_set():
                raise CancelledError

        self.scorer.before_batch = self.decoder.before_batch = go_on
        weights = self._trainer.group("ema" if self._config.optimizer.ema_decay else "weights")
        return self._set.evaluate(weights, self.scorer, self.decoder, self._config.decoding, self._prefix)


def judge(selection: Selection, results: dict[str, Any], step: int, train: TrainConfig) -> Selection:
    score = results[train.eval_metric] * (-1 if train.eval_metric == "loss" else 1)
    judged = selection.model_copy()
    if math.isfinite(score) and (judged.best_score is None or score > judged.best_score):
        judged.best_step, judged.best_score = step, score
    # An evaluation at an odd last step uses no patience, so a run that is extended stays the same run.
    if step % train.eval_every == 0:
        to_beat = -math.inf if judged.score_to_beat is None else judged.score_to_beat
        if score > to_beat + train.early_stopping.min_improvement:
            judged.score_to_beat, judged.evaluations_without_gain = score, 0
        else:
            judged.evaluations_without_gain += 1
    return judged
