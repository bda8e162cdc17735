"""A decoder alone, which reads a prompt and goes on with its translation."""

import functools

from keras import ops

from tfmp.data.rows import Plane
from tfmp.kernels.interface import Tensor
from tfmp.kernels.tensors import MASKED, shape_of
from tfmp.layers.context import INFERENCE, DecodeSizes, DecodeState, Pass, Rows
from tfmp.models.causal_lm.blocks import PROMPT_LENGTH
from tfmp.models.model import SOURCE_BIAS, TranslationModel, side_of, unpacked

_LAST_ID = "last_id"  # in `DecodeState.source`


class LanguageModel(TranslationModel):
    """Its rows are joined ones, as `fill_rows` lays them out."""

    def start_decoding(self, sizes: DecodeSizes) -> DecodeState:
        state = super().start_decoding(sizes)
        state.source.update({name: ops.zeros((sizes.sentences,), "int32") for name in (PROMPT_LENGTH, _LAST_ID)})
        return state

    def read_sources(self, source_ids: Tensor) -> dict[str, Tensor]:
        ids, segments, positions = unpacked(source_ids)
        lengths, columns = ops.max(positions, axis=1), ops.arange(shape_of(ids)[1], dtype="int32")
        entries = self.decoder.read_prompts(
            self._input(ids, positions, INFERENCE), Rows(INFERENCE, segments, positions)
        )
        return entries | {
            SOURCE_BIAS: ops.where(columns < lengths[:, None], 0.0, MASKED),
            PROMPT_LENGTH: lengths,
            _LAST_ID: ops.sum(ops.where(ops.equal(columns, lengths[:, None]), ids, 0), axis=1),
        }

    def decode_step(
        self, ids: Tensor, positions: Tensor, state: DecodeState, sizes: DecodeSizes, gathers: bool = False
    ) -> tuple[Tensor, DecodeState]:
        """It never gathers, which would copy a head of keys for each head of queries that shares it."""
        ids = ops.where(positions[:, None] > 0, ids, state.source[_LAST_ID][:, None])
        return super().decode_step(ids, positions, state, sizes)

    def _input(self, ids: Tensor, positions: Tensor, run: Pass) -> Tensor:
        return self.decoder.input_from(self.target_embedding(ids), positions, shape_of(ids)[1], run, "target")

    def _hidden(self, rows: Tensor, target: tuple[Tensor, ...], run: Pass) -> Tensor:
        """Only where a target's token is predicted. A matmul picks those, since a gather's gradient is slow."""
        ids, segments, positions = side_of(rows, Plane.SOURCE_IDS)
        is_picked = ops.equal(target[2][..., None], ops.arange(ids.shape[1], dtype="int32"))
        x = self._input(ids, positions, run)
        pick = functools.partial(ops.matmul, ops.cast(is_picked, x.dtype))
        return self._scaled(self.decoder(x, rows=Rows(run, segments, positions), pick=pick))
