"""Translates lines in a bounded number of compiled shapes."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfmp.config import DecodingConfig
from tfmp.data.tokenizer import Tokenizers
from tfmp.decoding.long_lines import join_parts, split_line
from tfmp.decoding.search import Search, beam_search
from tfmp.decoding.translation import Translation
from tfmp.engines.base import Engine, Group, Tensor
from tfmp.logs import log
from tfmp.models import TranslationModel

_NARROWEST = 16
_FEW_SENTENCES = 4  # a shape of its own, so that one typed line does not pay for a full batch
_BLANK = Translation("", 0.0, 0.0)


@dataclass(frozen=True)
class _Found:
    hypotheses: list[Translation]
    is_cut: bool


def _usual_limit(source_length: int) -> int:
    """Nearly every translation ends within this, and a search costs more the more room it has."""
    return 2 * source_length + 10


class Decoder:
    def __init__(
        self,
        engine: Engine,
        model: TranslationModel,
        tokenizers: Tokenizers,
        trained_lengths: tuple[int, int],
        token_budget: int,
    ) -> None:
        self.shapes: set[tuple[Any, ...]] = set()
        self.first_run_seconds = 0.0  # in the first batch of each shape, which compiles it
        self.before_batch: Callable[[], None] = lambda: None
        self._engine = engine
        self._model = model
        self._tokenizers = tokenizers
        self._trained_input, self._trained_output = trained_lengths
        self._token_budget = token_budget
        self._has_warned_of_unknown = False
        self._searcher = functools.cache(self._compile_search)

    def translate(
        self, weights: Group, lines: Sequence[str], settings: DecodingConfig, first_line: int = 1
    ) -> list[list[Translation]]:
        """Each line's hypotheses, best first."""
        parts: list[list[int]] = []
        parts_of_line = []
        encoded = self._tokenizers.source.encode(
            [line.strip() and (settings.source_prefix or "") + line for line in lines]
        )
        for number, (line, ids) in enumerate(zip(lines, encoded, strict=True), first_line):
            pieces = self._parts_of(line, ids, number, settings)
            parts_of_line.append(range(len(parts), len(parts) + len(pieces)))
            parts += [self._tokenizers.finish_source(piece) for piece in pieces]
        with self._engine.explaining_memory_errors("Lower --batch_size (`decoding.batch_size`) or --beam_size."):
            found = self._search_parts(weights, parts, settings)
        cut = [number for number, span in enumerate(parts_of_line, first_line) if any(found[i].is_cut for i in span)]
        if cut:
            log.warning(
                f"The translation of line {cut[0]}{f' and of {len(cut) - 1:,} more' * (len(cut) > 1)} reached the "
                "length limit, and may be cut short. Unless it is repeating itself, raise --max_output_length "
                "(`decoding.max_output_length`)."
            )
        return [_join([found[part].hypotheses for part in span]) for span in parts_of_line]

    def _parts_of(self, line: str, ids: list[int], number: int, settings: DecodingConfig) -> list[list[int]]:
        tokenizer, length = self._tokenizers.source, len(ids) + self._tokenizers.source_end_token
        if not self._has_warned_of_unknown and tokenizer.unknown_id in ids:
            self._has_warned_of_unknown = True
            log.warning(
                f"Line {number} has text that this model's tokenizer does not know, so the model cannot see it. "
                "Later lines may too."
            )
        limit = settings.max_input_length or self._trained_input
        if length <= limit:
            if length > self._trained_input:
                log.warning(
                    f"Line {number} has {len(ids):,} tokens, more than the model was trained on "
                    f"({self._trained_input}), so some of it may go untranslated. "
                    f"--max_input_length {self._trained_input} translates it in parts."
                )
            return [ids] if ids else []
        parts = split_line(
            line, tokenizer, max(1, limit - self._tokenizers.source_end_token), settings.source_prefix or ""
        )
        log.warning(
            f"Line {number} has {len(ids):,} tokens, over --max_input_length (`decoding.max_input_length`, {limit}), "
            f"and is translated in {len(parts)} parts. One sentence a line translates better."
        )
        return parts

    def _search_parts(self, weights: Group, parts: list[list[int]], settings: DecodingConfig) -> dict[int, _Found]:
        """First within the usual limit, and then once more, with all the room allowed, where that was too little."""
        asked = settings.max_output_length and settings.max_output_length + 1
        longest = asked or self._trained_output
        most_rows = min(settings.batch_size, _FEW_SENTENCES) if len(parts) <= _FEW_SENTENCES else settings.batch_size

        def search(limits: dict[int, int]) -> Iterator[tuple[int, _Found]]:
            for members, source_ids, room in self._batches(parts, limits, most_rows, settings.beam_size):
                self.before_batch()
                row_limits = np.zeros(len(source_ids), np.int32)
                row_limits[: len(members)] = [limits[index] for index in members]
                yield from zip(members, self._search(weights, source_ids, row_limits, room, settings), strict=False)

        usual = {index: _usual_limit(len(part)) for index, part in enumerate(parts)}
        found = dict(search({index: min(limit, asked or limit) for index, limit in usual.items()}))
        for index, again in search({i: longest for i, limit in usual.items() if found[i].is_cut and limit < longest}):
            # One that outgrows all that the model was trained on is a loop, and more of it would be no better.
            if asked or not again.is_cut:
                found[index] = again
        return found

    def _batches(
        self, parts: list[list[int]], limits: dict[int, int], most_rows: int, beams: int
    ) -> Iterator[tuple[list[int], np.ndarray, int]]:
        """Which parts each batch holds, their ids, and the room for their translations."""
        waiting = sorted(limits, key=lambda index: -len(parts[index]))
        while waiting:
            width = max(_NARROWEST, 1 << (len(parts[waiting[0]]) - 1).bit_length())
            room = max(_usual_limit(width), limits[waiting[0]])
            rows = max(1, min(most_rows, 4 * self._token_budget // ((room - 10) // 2 * max(4, beams))))
            members, waiting = waiting[:rows], waiting[rows:]
            source_ids = np.full((rows, width), -1, np.int32)
            for row, index in enumerate(members):
                source_ids[row, : len(parts[index])] = parts[index]
            yield members, source_ids, room

    def _search(
        self, weights: Group, source_ids: np.ndarray, limits: np.ndarray, room: int, settings: DecodingConfig
    ) -> list[_Found]:
        options = (settings.beam_size, settings.length_penalty, settings.early_stop, room)
        began = time.perf_counter()
        ended = self._engine.fetch(self._searcher(*options)(weights, *self._engine.put((source_ids, limits))))
        if (shape := (*source_ids.shape, *options)) not in self.shapes:
            self.shapes.add(shape)
            self.first_run_seconds += time.perf_counter() - began
        columns = (ended[key].tolist() for key in ("ids", "lengths", "log_probabilities", "scores"))
        hypotheses = [
            [
                Translation(_as_one_line(self._tokenizers.target.decode(ids[: length - 1])), log_probability, score)
                for ids, length, log_probability, score in zip(*sentence, strict=True)
                if length
            ]
            for sentence in zip(*columns, strict=True)
        ]
        return list(map(_Found, hypotheses, ended["is_cut"].tolist()))

    def _compile_search(self, beams: int, length_penalty: float, early_stop: bool, length: int) -> Any:
        model, target = self._model, self._tokenizers.target

        def search(weights: Group, source_ids: Tensor, limits: Tensor) -> Group:
            with model.using(weights):
                first = model.start_decoding(source_ids, beams, length)

                def next_token(ids: Tensor, state: Group, position: Tensor) -> tuple[Tensor, Group]:
                    return model.decode_step(ids, replace(first, position=position, state=state), length)

                options = Search(beams, length, target.start_id, target.end_id, length_penalty, early_stop)
                return beam_search(next_token, first.state, limits, options)

        return self._engine.compile(search)


def _as_one_line(text: str) -> str:
    """Whatever bytes the model picks: anything that some reader takes for a line break, or for binary data."""
    return " ".join(text.splitlines()).replace("\0", "\ufffd")


def _join(parts: list[list[Translation]]) -> list[Translation]:
    if len(parts) < 2:
        return parts[0] if parts else [_BLANK]
    return [
        Translation(
            join_parts([part.text for part in same_rank]),
            sum(part.log_probability for part in same_rank),
            sum(part.score for part in same_rank) / len(same_rank),
        )
        for same_rank in zip(*parts, strict=False)
    ]
