"""The encoder-decoder that every architecture fills with its blocks."""

import importlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
from keras import ops

from tfmp.config import ModelConfig
from tfmp.data.rows import Plane
from tfmp.data.tokenizer import Vocabulary
from tfmp.kernels.interface import Kernels, OutputWeights, Tensor
from tfmp.kernels.reference.dropout import drop
from tfmp.kernels.reference.loss import log_probabilities
from tfmp.kernels.tensors import to_float32
from tfmp.models.context import INFERENCE, Pass, Rows, Step
from tfmp.models.layers import Embedding, padded_vocabulary, position_table
from tfmp.models.stack import Stack
from tfmp.precisions import PRECISIONS


@keras.saving.register_keras_serializable(package="tfmp")
class TranslationModel(keras.Model):
    def __init__(
        self,
        settings: ModelConfig,
        source_vocab_size: int,
        target_vocab_size: int,
        start_id: int,
        policy: str = "float32",
    ) -> None:
        super().__init__(name=settings.type, dtype=policy)
        self.settings = settings
        self.source_vocab_size, self.target_vocab_size = source_vocab_size, target_vocab_size
        self.start_id = start_id
        size, tied = settings.hidden_size, settings.tie_embeddings
        self.target_embedding = Embedding("target_embedding", policy, target_vocab_size, size)
        self.source_embedding = (
            None if tied == "all" else Embedding("source_embedding", policy, source_vocab_size, size)
        )
        self.output_embedding = Embedding("output", policy, target_vocab_size, size) if tied == "none" else None
        self.output_bias = None
        if settings.output_bias:
            shape = (padded_vocabulary(target_vocab_size),)
            self.output_bias = self.add_weight(shape, "zeros", name="output.bias", autocast=False)

        architecture = importlib.import_module(f"tfmp.models.architectures.{settings.type}")
        self.uses_positions = architecture.USES_POSITIONS

        def stack(name: str, layer: Any, depth: int) -> Stack:
            blocks = [block for index in range(depth) for block in layer(f"{name}.{index}", policy, settings)]
            return Stack(name, policy, settings, blocks)

        self.encoder = stack("encoder", architecture.encoder_layer, settings.encoder_layers)
        self.decoder = stack("decoder", architecture.decoder_layer, settings.decoder_layers)
        self.built = True

    def using(self, weights: Mapping[str, Tensor]) -> keras.StatelessScope:
        """Within this scope the model computes with `weights`, as a pure function of them."""
        return keras.StatelessScope([(w, weights[w.name]) for w in self.weights], initialize_variables=False)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {weight.name: tuple(weight.shape) for weight in self.weights}

    def dense_layers(self) -> list[str]:
        shapes = self.weight_shapes()
        return sorted(
            name.removesuffix(".kernel") for name in shapes if name.endswith(".kernel") and len(shapes[name]) == 2
        )

    def loss_of(
        self, rows: Tensor, token_weight: Tensor, smoothing: float, kernels: Kernels, recompute: bool
    ) -> Tensor:
        """The training loss of packed rows, dropout on, with each real target token weighted alike."""
        hidden = self._hidden(rows, Pass(kernels, rows[:, int(Plane.DROPOUT_KEY), 0], recompute))
        weights = to_float32(_plane(rows, Plane.TARGET_SEGMENTS) > 0) * token_weight
        return kernels.loss(hidden, self.output_layer(), _plane(rows, Plane.TARGET_IDS), weights, smoothing)

    def score(self, rows: Tensor) -> Tensor:
        """Each target token's log-probability [rows, width], and 0 for padding."""
        labels = _plane(rows, Plane.TARGET_IDS)
        everything = log_probabilities(self._hidden(rows, INFERENCE), self.output_layer())
        chosen = ops.take_along_axis(everything, ops.reshape(labels, (-1, 1)), axis=1)
        return ops.where(_plane(rows, Plane.TARGET_SEGMENTS) > 0, ops.reshape(chosen, tuple(labels.shape)), 0.0)

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Log-probabilities [sentences, length, vocabulary] of each target token, given those before it.

        `source_ids` and `target_ids` hold one sentence a row, end token included, padded with -1.
        """
        source, target = (unpacked(inputs[key]) for key in ("source_ids", "target_ids"))
        hidden = self._decode(target, self.encode(source, INFERENCE), source[1], INFERENCE)
        everything = log_probabilities(hidden, self.output_layer())[:, : self.target_vocab_size]
        return ops.reshape(everything, (*hidden.shape[:2], self.target_vocab_size))

    def encode(self, source: tuple[Tensor, ...], run: Pass) -> Tensor:
        ids, segments, positions = source
        embedding = self.target_embedding if self.source_embedding is None else self.source_embedding
        x = self._embed(embedding(ids), positions, ids.shape[1], run, "source")
        return self.encoder(x, rows=Rows(run, segments, positions))

    def start_decoding(self, source_ids: Tensor, beams: int, length: int) -> Step:
        source = unpacked(source_ids)
        memory = self.encode(source, INFERENCE)
        step = Step(position=None, memory_segments=source[1], fixed={}, state={})
        for block in self.decoder.blocks:
            block.start(step, memory, beams, length)
        return step

    def decode_step(self, ids: Tensor, step: Step, length: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Log-probabilities [hypotheses, padded vocabulary] of what follows `ids`, and the new state."""
        step = replace(step, state=dict(step.state))
        x = self._embed(self.target_embedding(ids), step.position, length, INFERENCE, "target")
        return log_probabilities(self.decoder.decode(x, step), self.output_layer()), step.state

    def output_layer(self) -> OutputWeights:
        embedding = self.target_embedding if self.output_embedding is None else self.output_embedding
        bias = None if self.output_bias is None else self.output_bias.value
        return OutputWeights(embedding.table.value, bias, self.target_vocab_size)

    def training_flops(self, width: int) -> tuple[float, float]:
        """Matmul FLOPs, forward and backward, for a source token and for a target token."""
        flops = {"encoder": 0, "decoder": 2 * self.target_vocab_size * self.settings.hidden_size}
        for name, shape in self.weight_shapes().items():
            if name.endswith(".kernel"):
                flops["encoder" if ".key_value." in name else name.split(".")[0]] += 2 * math.prod(shape)
        for stack in (self.encoder, self.decoder):
            flops[stack.name] += sum(block.attention_flops(width) for block in stack.blocks)
        return 3.0 * flops["encoder"], 3.0 * flops["decoder"]

    def get_config(self) -> dict[str, Any]:
        return {
            "settings": self.settings.model_dump(),
            "source_vocab_size": self.source_vocab_size,
            "target_vocab_size": self.target_vocab_size,
            "start_id": self.start_id,
            "policy": self.dtype_policy.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TranslationModel":
        arguments = dict(config)
        return cls(ModelConfig(**arguments.pop("settings")), **arguments)

    def _hidden(self, rows: Tensor, run: Pass) -> Tensor:
        source, target = (
            tuple(_plane(rows, first + offset) for offset in range(3)) for first in (Plane.SOURCE_IDS, Plane.TARGET_IDS)
        )
        return self._decode(target, self.encode(source, run), source[1], run)

    def _decode(self, target: tuple[Tensor, ...], memory: Tensor, memory_segments: Tensor, run: Pass) -> Tensor:
        labels, segments, positions = target
        ids = ops.where(positions > 0, ops.roll(labels, 1, axis=1), self.start_id)
        x = self._embed(self.target_embedding(ids), positions, ids.shape[1], run, "target")
        return self.decoder(x, rows=Rows(run, segments, positions, memory, memory_segments))

    def _embed(self, x: Tensor, positions: Tensor, length: int, run: Pass, site: str) -> Tensor:
        if self.uses_positions:
            table = position_table(length, self.settings.hidden_size, self.settings.positions)
            x = x + ops.take(ops.convert_to_tensor(table), positions, axis=0)
        return ops.cast(drop(x, run.dropout(self.settings.dropout, site)), self.compute_dtype)


def unpacked(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, segments and positions of rows that hold one sentence each, padded with -1."""
    ids = ops.cast(ids, "int32")
    segments = ops.cast(ids >= 0, "int32")
    return ids * segments, segments, ops.arange(ids.shape[1], dtype="int32")[None, :] * segments


def _plane(rows: Tensor, plane: int) -> Tensor:
    return rows[:, int(plane)]


def build_model(settings: ModelConfig, vocabulary: Vocabulary, precision: str) -> TranslationModel:
    """A model whose variables hold no memory. Give it values with `using`."""
    with keras.StatelessScope(initialize_variables=False):
        return TranslationModel(
            settings, vocabulary.source_size, vocabulary.target_size, vocabulary.start_id, PRECISIONS[precision].policy
        )
