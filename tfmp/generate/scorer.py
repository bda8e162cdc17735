"""Log-probabilities of given translations, in packed rows as wide as each pair needs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfmp.config.families import BUILT_IN
from tfmp.data.dataset import seeded
from tfmp.data.packing import joined_length, pack
from tfmp.data.rows import Plane, empty_rows, rows_from_pairs
from tfmp.data.tokenizer import Tokenizers
from tfmp.engines.base import Engine, Group, Tensor
from tfmp.kernels.interface import tokens_a_chunk

if TYPE_CHECKING:
    from tfmp.generate.precompiling import Call
    from tfmp.models.model import TranslationModel

EncodedPair = tuple[list[int], list[int]]


def encode_pairs(tokenizers: Tokenizers, pairs: Sequence[tuple[str, str]]) -> list[EncodedPair]:
    sources = tokenizers.source.encode([source for source, _ in pairs])
    targets = tokenizers.target.encode([target for _, target in pairs])
    return list(zip(tokenizers.finish_sources(sources), tokenizers.finish_targets(targets), strict=True))


def program_identity(models: Sequence["TranslationModel"], *settings: Any) -> list[Any] | None:
    """For `Engine.compile`. A plugin has none, since it may import code of which tfmp knows nothing."""
    is_known = all(model.settings.type in BUILT_IN for model in models)
    return [[model.get_config() for model in models], *settings] if is_known else None


class Scorer:
    def __init__(self, engine: Engine, models: Sequence["TranslationModel"], width: int, token_budget: int) -> None:
        self.shapes: set[tuple[int, int]] = set()
        self.before_batch: Callable[[], None] = lambda: None
        self._engine = engine
        self._width, self._is_joined = width, models[0].settings.is_decoder_only
        self._token_budget = min(token_budget, tokens_a_chunk(models[0].target_vocab_size, 4) or token_budget)

        def score(weights: list[Group], rows: Tensor) -> list[Tensor]:
            from tfmp.generate.predictor import Ensemble  # imports Keras, so after the engine

            return [Ensemble(models, weights).score(rows)]

        self._score = engine.compile(score, identity=program_identity(models, "score"))

    def score(self, weights: Sequence[Group], pairs: Sequence[EncodedPair]) -> np.ndarray:
        """Each pair's summed log-probability in nats, end token included."""
        by_width = defaultdict(list)
        for index, pair in enumerate(pairs):
            by_width[self.width_for(pair)].append(index)
        scores = np.zeros(len(pairs))
        for width, members in by_width.items():
            remedy = f"It was scoring pairs of up to {width:,} tokens. Shorten them, or lower `train.batch_tokens`."
            with self._engine.explaining_memory_errors(remedy):
                scores[members] = self._score_packed(weights, [pairs[index] for index in members], width)
        return scores

    def calls(self, pairs: Sequence[EncodedPair]) -> "list[Call]":
        """One of each shape that scoring them takes."""
        shapes = map(self._shape, sorted(set(map(self.width_for, pairs))))
        return [(self._score, [empty_rows(*shape)]) for shape in shapes]

    def _shape(self, width: int) -> tuple[int, int]:
        return max(1, self._token_budget // width), width

    def length_of(self, pair: EncodedPair) -> int:
        return joined_length(*map(len, pair)) if self._is_joined else max(map(len, pair))

    def width_for(self, pair: EncodedPair) -> int:
        """The training width, doubled as often as the pair needs."""
        return self._width << ((self.length_of(pair) - 1) // self._width).bit_length()

    def _score_packed(self, weights: Sequence[Group], pairs: list[EncodedPair], width: int) -> np.ndarray:
        lengths = np.array([[len(source), len(target)] for source, target in pairs])
        packing = pack(lengths[:, 0], lengths[:, 1], width, seeded(0), width * self._is_joined)
        self.shapes.add(shape := self._shape(width))
        scores = np.zeros(len(pairs))
        for first in range(0, packing.rows, shape[0]):
            self.before_batch()
            starts = packing.row_starts[first : first + shape[0] + 1]
            chosen = packing.order[starts[0] : starts[-1]]
            sources, targets = zip(*(pairs[index] for index in chosen), strict=True)
            row_of_pair = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            rows = rows_from_pairs(sources, targets, shape, row_of_pair, self._is_joined)
            (by_token,) = self._engine.fetch(self._score(list(weights), self._engine.put(rows)))
            real = by_token[rows[:, Plane.TARGET_SEGMENTS] > 0].astype(np.float64)
            scores[chosen] = np.add.reduceat(real, np.cumsum(lengths[chosen, 1]) - lengths[chosen, 1])
        return scores
