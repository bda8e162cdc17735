"""What a search and a scorer ask for probabilities: one model, or several as an ensemble."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from keras import ops

from tfmp.engines.base import Group, Tensor
from tfmp.layers.context import DecodeSizes, DecodeState
from tfmp.models.model import TranslationModel

States = list[DecodeState]  # one for each model


class Predictor(Protocol):
    def start(self, sizes: DecodeSizes) -> States: ...

    def read_sources(self, source_ids: Tensor) -> list[Group]:
        """Each model's rows of `DecodeState.source`."""

    def next_token(self, ids: Tensor, positions: Tensor, states: States, sizes: DecodeSizes) -> tuple[Tensor, States]:
        """Log-probabilities [sentences * beams, vocabulary] of what follows `ids` [sentences, beams]."""


class Ensemble:
    """The mean of the models' probabilities. Of one model, it is that model."""

    def __init__(self, models: Sequence[TranslationModel], weights: Sequence[Group], for_gpu: bool = False) -> None:
        """`for_gpu` gives the same answers in the form that is quickest once XLA has compiled it for a GPU."""
        self._members = [
            (model, model.with_matrices_cast(own) if for_gpu else own)
            for model, own in zip(models, weights, strict=True)
        ]
        self._gathers = for_gpu

    def start(self, sizes: DecodeSizes) -> States:
        return [model.start_decoding(sizes) for model, _ in self._members]

    def read_sources(self, source_ids: Tensor) -> list[Group]:
        return self._ask(lambda model, _: model.read_sources(source_ids))

    def next_token(self, ids: Tensor, positions: Tensor, states: States, sizes: DecodeSizes) -> tuple[Tensor, States]:
        answers = self._ask(
            lambda model, number: model.decode_step(ids, positions, states[number], sizes, self._gathers)
        )
        return _log_of_mean([answer[0] for answer in answers]), [answer[1] for answer in answers]

    def score(self, rows: Tensor) -> Tensor:
        return _log_of_mean(self._ask(lambda model, _: model.score(rows)))

    def _ask(self, question: Callable[[TranslationModel, int], Any]) -> list[Any]:
        answers = []
        for number, (model, weights) in enumerate(self._members):
            with model.using(weights):
                answers.append(question(model, number))
        return answers


def _log_of_mean(logs: Sequence[Tensor]) -> Tensor:
    """Exactly their value where all agree."""
    if len(logs) == 1:
        return logs[0]
    largest = functools.reduce(ops.maximum, logs)
    return largest + ops.log(sum(ops.exp(each - largest) for each in logs) / len(logs))
