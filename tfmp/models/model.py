"""The encoder-decoder that every family fills with its blocks."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import keras
from keras import ops

from tfmp.config.families import stored_model
from tfmp.config.model import ModelConfig
from tfmp.config.schema import TrainConfig
from tfmp.data.rows import Plane
from tfmp.data.tokenizer import Vocabulary
from tfmp.kernels.fp8 import Neighbours
from tfmp.kernels.interface import Kernels, LossTerms, OutputWeights, Tensor
from tfmp.kernels.output_layer import log_probabilities
from tfmp.kernels.tensors import MASKED, shape_of, to_float32
from tfmp.layers.attention import cache_rows, past_rows
from tfmp.layers.context import INFERENCE, DecodeSizes, DecodeState, Pass, Rows, Step
from tfmp.layers.core import Embedding, add_weight
from tfmp.layers.stack import Stack
from tfmp.layers.weights import WeightSpec, vocabulary_specs
from tfmp.models import rdrop
from tfmp.models.blocks import adapted_blocks, build_layers
from tfmp.precisions import PRECISIONS

# In `DecodeState.hypotheses`: for each position, the beam whose slot of the cache this hypothesis descends from,
# counted from 1. Reordering these numbers takes the place of reordering the cache.
_ANCESTORS = "ancestors"
SOURCE_BIAS = "bias"  # in `DecodeState.source`


@keras.saving.register_keras_serializable(package="tfmp")
class TranslationModel(keras.Model):
    target_capacity: int | None = None  # if the targets fill no more of any training row, the rest gets no logits

    def __init__(
        self,
        settings: ModelConfig,
        source_vocab_size: int,
        target_vocab_size: int,
        start_id: int,
        policy: str = "float32",
    ) -> None:
        super().__init__(name=re.sub(r"\W", "_", settings.type), dtype=policy)
        self.settings = settings
        self.source_vocab_size, self.target_vocab_size = source_vocab_size, target_vocab_size
        self.start_id = start_id
        specs = vocabulary_specs(settings, source_vocab_size, target_vocab_size)

        def embedding(name: str) -> Any:
            return Embedding(name, policy, spec, settings) if (spec := specs.get(f"{name}.table")) else None

        self.target_embedding = embedding("target_embedding")
        self.source_embedding, self.output_embedding = embedding("source_embedding"), embedding("output")
        self.output_bias = add_weight(self, "output.bias", specs["output.bias"]) if settings.output_bias else None

        def stack(name: str) -> Stack:
            layers = build_layers(settings, name, policy).values()
            return Stack(name, policy, settings, [block for layer in layers for block in layer])

        self.encoder: Any = None if settings.is_decoder_only else stack("encoder")
        self.decoder = stack("decoder")
        self.built = True

    @property
    def stacks(self) -> list[Stack]:
        return [stack for stack in (self.encoder, self.decoder) if stack is not None]

    def add_adapters(self, train: TrainConfig) -> None:
        assert train.lora is not None
        chosen = adapted_blocks(self.settings, train)
        for block in (block for stack in self.stacks for block in stack.blocks):
            if block.name in chosen:
                block.add_adapters(train.lora)
        tables = (self.source_embedding, self.target_embedding, self.output_embedding)
        for table in filter(None, tables) if train.lora.new_tokens else ():
            size = self.source_vocab_size if table is self.source_embedding else self.target_vocab_size
            table.add_adapter(range(max(0, size - (train.lora.new_tokens or 0)), size))

    def freeze(self, names: Collection[str]) -> None:
        for weight in self.weights:
            weight.is_frozen = weight.name in names

    def using(self, weights: Mapping[str, Tensor]) -> keras.StatelessScope:
        """Within this scope the model computes with `weights`, as a pure function of them."""
        return keras.StatelessScope([(w, weights[w.name]) for w in self.weights], initialize_variables=False)

    def with_matrices_cast(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For a compiled loop, in which XLA would cast each matrix again at every turn."""
        specs = self.weight_specs()
        return {
            name: ops.cast(x, self.compute_dtype) if specs[name].is_dense_matrix else x for name, x in weights.items()
        }

    def weight_specs(self) -> dict[str, WeightSpec]:
        return {weight.name: weight.spec for weight in self.weights}

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.weight_specs().items()}

    def dense_layers(self) -> list[str]:
        """Sorted, which is the order of their fp8 ranges in a checkpoint."""
        return sorted(name.rpartition(".")[0] for name, spec in self.weight_specs().items() if spec.is_dense_matrix)

    def norm_neighbours(self) -> dict[str, Neighbours]:
        return {name: pair for stack in self.stacks for name, pair in stack.norm_neighbours().items()}

    def loss_of(
        self,
        rows: Tensor,
        token_weight: Tensor,
        smoothing: float,
        kernels: Kernels,
        recompute: bool,
        rdrop_weight: float = 0,
    ) -> Tensor:
        """The training loss of packed rows, dropout on, with each real target token weighted alike."""
        dropout_keys = rows[:, int(Plane.DROPOUT_KEY), 0]
        if rdrop_weight:
            rows, dropout_keys = rdrop.both_passes(rows, dropout_keys)
            token_weight = token_weight / 2
        kernels = kernels.with_row_keys(dropout_keys)
        labels, segments, _ = target = tuple(
            each[:, : self.target_capacity] for each in side_of(rows, Plane.TARGET_IDS)
        )
        hidden, output = self._hidden(rows, target, Pass(kernels, dropout_keys, recompute)), self.output_layer()
        weights = to_float32(segments > 0) * token_weight
        return kernels.loss(hidden, output, labels, weights, LossTerms(smoothing, rdrop_weight))

    def score(self, rows: Tensor) -> Tensor:
        """Each target token's log-probability [rows, width], and 0 for padding."""
        labels, segments, _ = target = side_of(rows, Plane.TARGET_IDS)
        everything = log_probabilities(self._hidden(rows, target, INFERENCE), self.output_layer())
        chosen = ops.take_along_axis(everything, ops.reshape(labels, (-1, 1)), axis=1)
        return ops.where(segments > 0, ops.reshape(chosen, tuple(labels.shape)), 0.0)

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Log-probabilities [sentences, length, vocabulary] of each target token, given those before it.

        `source_ids` and `target_ids` hold one sentence a row, end token included, padded with -1.
        """
        source, target = (unpacked(inputs[key]) for key in ("source_ids", "target_ids"))
        hidden = self._decode(target, self.encode(source, INFERENCE), source[1], INFERENCE)
        everything = log_probabilities(hidden, self.output_layer())[:, : self.target_vocab_size]
        return ops.reshape(everything, (*shape_of(hidden)[:2], self.target_vocab_size))

    def encode(self, source: tuple[Tensor, ...], run: Pass) -> Tensor:
        ids, segments, positions = source
        embedding = self.target_embedding if self.source_embedding is None else self.source_embedding
        x = self.encoder.input_from(embedding(ids), positions, shape_of(ids)[1], run, "source")
        return self.encoder(x, rows=Rows(run, segments, positions))

    def start_decoding(self, sizes: DecodeSizes) -> DecodeState:
        """All zeros, until `read_sources` fills a sentence's rows."""
        state = DecodeState(
            source={SOURCE_BIAS: ops.zeros((sizes.sentences, sizes.width), "float32")},
            cache={},
            hypotheses={_ANCESTORS: ops.zeros((sizes.sentences, sizes.beams, sizes.capacity), "int32")},
        )
        for block in self.decoder.blocks:
            block.start(state, sizes)
        return state

    def read_sources(self, source_ids: Tensor) -> dict[str, Tensor]:
        """Rows of `DecodeState.source`, for sentences that are padded with -1."""
        source = unpacked(source_ids)
        memory, entries = self.encode(source, INFERENCE), {SOURCE_BIAS: ops.where(source[1] > 0, 0.0, MASKED)}
        for block in self.decoder.blocks:
            entries |= block.read_source(memory)
        return entries

    def decode_step(
        self, ids: Tensor, positions: Tensor, state: DecodeState, sizes: DecodeSizes, gathers: bool = False
    ) -> tuple[Tensor, DecodeState]:
        """Log-probabilities [sentences * beams, padded vocabulary] of what follows `ids`, and the new state.

        With `gathers`, each beam reads only its own past. That is quicker only where the compiler makes no copy of it.
        """
        state, heads, kv_heads = DecodeState(*map(dict, state)), self.settings.heads, self.settings.key_value_heads
        offsets = ops.arange(sizes.capacity, dtype="int32")[None, :] - positions[:, None]
        beams = ops.arange(1, sizes.beams + 1, dtype="int32")
        ancestors = ops.where(ops.equal(offsets, 0)[:, None, :], beams[None, :, None], state.hypotheses[_ANCESTORS])
        state.hypotheses[_ANCESTORS] = ancestors
        by_position = ancestors[:, None, :, :, None]
        bias = ops.where(by_position > 0 if gathers else ops.equal(by_position, beams), 0.0, MASKED)
        if self.decoder.position_bias is not None:
            bias += ops.transpose(self.decoder.position_bias.at(offsets), (0, 2, 1))[:, :, None, :, None]
        step = Step(
            sizes,
            state,
            positions,
            source_bias=state.source[SOURCE_BIAS][:, None, None, :],
            cache_rows=cache_rows(positions, sizes, kv_heads),
            cache_bias=ops.reshape(bias, (*shape_of(bias)[:3], sizes.capacity * bias.shape[-1])),
            past_rows=past_rows(ancestors, sizes, heads, kv_heads) if gathers else None,
        )
        x = self.decoder.input_from(self.target_embedding(ids), positions[:, None], sizes.capacity, INFERENCE, "target")
        return log_probabilities(self._scaled(self.decoder.decode(x, step)), self.output_layer()), state

    def output_layer(self) -> OutputWeights:
        embedding = self.target_embedding if self.output_embedding is None else self.output_embedding
        bias = None if self.output_bias is None else self.output_bias.value
        is_frozen = all(weight.is_frozen for weight in (*embedding.weights, self.output_bias) if weight is not None)
        return OutputWeights(embedding.values(), bias, self.target_vocab_size, is_frozen)

    def training_flops(self, width: int) -> tuple[float, float]:
        """Matmul FLOPs, forward and backward, for a source token and for a target token.

        A frozen matrix gets no gradient, and nothing is differentiated below the first weight that is trained.
        """

        def trains(layer: Any) -> bool:
            return layer is not None and not all(weight.is_frozen for weight in layer.weights)

        flops = {"encoder": 0, "decoder": 0}
        is_trained_below: dict[str, bool] = {}
        for stack in self.stacks:
            embedding = self.source_embedding if stack is self.encoder else None
            table = self.target_embedding if embedding is None else embedding
            is_reached = any(map(trains, (table, stack.position_bias, stack.positions, stack.embedding_norm)))
            for block in stack.blocks:
                before_block = flops[stack.name]
                on_source = {w.name for w in getattr(block, block.source_role).weights} if block.source_role else set()
                is_reached = is_reached or trains(block) or (bool(on_source) and is_trained_below["encoder"])
                flops[stack.name] += block.attention_flops(width) * (1 + 2 * is_reached)
                for weight in (weight for weight in block.weights if len(weight.shape) > 1):
                    side = "encoder" if weight.name in on_source else stack.name
                    passes = 1 + (not weight.is_frozen) + is_trained_below.get(side, is_reached)
                    flops[side] += 2 * weight.spec.size * passes
            is_trained_below[stack.name] = is_reached or trains(stack.final_norm)
        output = self.target_embedding if self.output_embedding is None else self.output_embedding
        passes = 1 + trains(output) + is_trained_below["decoder"]
        if self.encoder is None:
            flops["encoder"] = flops["decoder"] if block.mixes_positions else before_block  # a prompt skips it
        flops["decoder"] += 2 * self.target_vocab_size * self.settings.hidden_size * passes
        return float(flops["encoder"]), float(flops["decoder"])

    def get_config(self) -> dict[str, Any]:
        return {
            "settings": self.settings.model_dump(mode="json"),
            "source_vocab_size": self.source_vocab_size,
            "target_vocab_size": self.target_vocab_size,
            "start_id": self.start_id,
            "policy": self.dtype_policy.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TranslationModel":
        arguments = dict(config)
        return cls(stored_model(arguments.pop("settings")), **arguments)

    def _hidden(self, rows: Tensor, target: tuple[Tensor, ...], run: Pass) -> Tensor:
        source = side_of(rows, Plane.SOURCE_IDS)
        return self._decode(target, self.encode(source, run), source[1], run)

    def _decode(self, target: tuple[Tensor, ...], memory: Tensor, memory_segments: Tensor, run: Pass) -> Tensor:
        labels, segments, positions = target
        ids = ops.where(positions > 0, ops.roll(labels, 1, axis=1), self.start_id)
        x = self.decoder.input_from(self.target_embedding(ids), positions, shape_of(ids)[1], run, "target")
        return self._scaled(self.decoder(x, rows=Rows(run, segments, positions, memory, memory_segments)))

    def _scaled(self, hidden: Tensor) -> Tensor:
        if not self.settings.scale_output:
            return hidden
        return ops.cast(to_float32(hidden) * self.settings.hidden_size**-0.5, hidden.dtype)


def unpacked(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, segments and positions of rows that hold one sentence each, padded with -1."""
    ids = ops.cast(ids, "int32")
    segments = ops.cast(ids >= 0, "int32")
    return ids * segments, segments, ops.arange(shape_of(ids)[1], dtype="int32")[None, :] * segments


def side_of(rows: Tensor, first: Plane) -> tuple[Tensor, ...]:
    """Its ids, segments and positions."""
    return tuple(rows[:, int(first) + offset] for offset in range(3))


def build_model(settings: ModelConfig, vocabulary: Vocabulary, precision: str) -> TranslationModel:
    """A model whose variables hold no memory. Give it values with `using`."""
    from tfmp.models.causal_lm.model import LanguageModel  # which builds on this module

    with keras.StatelessScope(initialize_variables=False):
        return (LanguageModel if settings.is_decoder_only else TranslationModel)(
            settings, vocabulary.source_size, vocabulary.target_size, vocabulary.start_id, PRECISIONS[precision].policy
        )
