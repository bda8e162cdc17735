"""A registered model, packed pairs, and label-smoothed cross-entropy."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tfmp.checkpoints.store import Arrays
from tfmp.config import Config
from tfmp.data.dataset import Dataset
from tfmp.data.rows import empty_rows
from tfmp.data.stream import BatchShape, Cursor, PackedPairs, RowStream
from tfmp.data.tokenizer import Vocabulary, padded_vocabulary
from tfmp.engines.base import FROZEN, CompilerOptions, Engine, Group, Shape, State, Tensor, Trainer
from tfmp.engines.facts import ValueRanges
from tfmp.engines.runtime import Runtime
from tfmp.engines.value_ranges import measure_ranges
from tfmp.kernels.fp8 import OUTPUT_LAYER
from tfmp.kernels.interface import Kernels
from tfmp.kernels.reference import ReferenceKernels
from tfmp.layers.lora import is_adapter
from tfmp.layers.weights import initial_weights
from tfmp.models.blocks import adapted_blocks
from tfmp.models.model import TranslationModel, build_model
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.optimizers import Optimizer
from tfmp.training.task import Batch, Remedies, Task, frozen_weights

_RATE, _TOKEN_WEIGHT = range(2)  # the step's scalars
_SMALL_BATCH = 4096
_MUON_DRIFT = 0.1  # its matmuls are in 16 bits


class Seq2SeqTask(Task):
    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        vocabulary: Vocabulary,
        dataset: Dataset,
        shape: BatchShape,
        kernel_choice: KernelChoice,
    ) -> None:
        self.model = model = build_model(config.model, vocabulary, runtime.precision)
        if config.train.lora:
            model.add_adapters(config.train)
        model.target_capacity = dataset.target_capacity if dataset else None
        self._sides = 2 - config.model.is_decoder_only
        self._specs = specs = model.weight_specs()
        self._frozen = frozen_weights(config.train, specs)
        if config.train.lora:
            self._frozen = frozenset(name for name in specs if not is_adapter(name))
        model.freeze(self._frozen)
        trained = {name: spec.shape for name, spec in specs.items() if name not in self._frozen}
        super().__init__(config, shape, kernel_choice, model.dtype_policy, trained)
        self.copied = [name for name, spec in specs.items() if len(spec.shape) > 1 and not is_adapter(name)]
        if runtime.precision == "fp8":
            self.fp8_layers = model.dense_layers() + [OUTPUT_LAYER] * config.train.fp8_output_layer
            self.fp8_neighbours = model.norm_neighbours()
        self._runtime, self._dataset = runtime, dataset
        self._optimizer = Optimizer(config.optimizer, specs, model.compute_dtype)
        self._flops_a_token = model.training_flops(config.data.max_length)

    def initial_state(self, stored: dict[str, Arrays] | None) -> State:
        """A base model brings no adapters."""
        given = stored["weights"] if stored else {}
        new = {
            name: spec for name, spec in self._specs.items() if not given or (is_adapter(name) and name not in given)
        }
        weights = given | initial_weights(new, self.config.seed)
        self.base = {name: weight for name, weight in weights.items() if name in self._frozen}
        state = self._optimizer.initial_state({name: weights[name] for name in self.gradient_shapes}, stored or {})
        return state | ({FROZEN: self.base} if self.base else {})

    def batches(self, cursor: Cursor, steps: range) -> Iterator[Batch]:
        stream, peers = (
            RowStream(self._dataset, self.config.seed, cursor, self.config.train.max_epochs),
            self._runtime.peers,
        )
        packed = stream.batches(self.shape, peers.index, len(peers.addresses)) if peers else stream.batches(self.shape)
        return map(self.batch_of, steps, packed)

    def batch_of(self, step: int, pairs: PackedPairs) -> Batch:
        """The host knows the whole update's tokens, so no part is ever averaged on its own."""
        source, target = pairs.source_tokens, pairs.target_tokens
        rate = self.config.optimizer.rate_at(step, self.config.train.max_steps)
        return Batch(
            [pairs.rows],
            np.array([rate, 1 / max(1, target)], np.float32),
            pairs.cursor,
            counts={"source_tokens": source, "target_tokens": target, "tokens": source + target},
            loss_weight=target,
            flops=self._flops_a_token[0] * source + self._flops_a_token[1] * target,
            padding=1 - (source + target) / (self._sides * self.shape.total_tokens),
        )

    def example_batch(self) -> Batch:
        """To compile the step with."""
        shape = self.shape
        rows = empty_rows(self._runtime.replicas * shape.micro_batches * shape.rows, shape.width)
        rows = rows.reshape(-1, shape.micro_batches, shape.rows, *rows.shape[1:])
        return self.batch_of(1, PackedPairs(rows, 0, 0, Cursor()))

    def loss(
        self, state: State, rows: Tensor, scalars: Tensor, scale: Tensor, kernels: Kernels
    ) -> tuple[Tensor, Group]:
        train, token_weight = self.config.train, scalars[_TOKEN_WEIGHT] * scale
        with self.model.using(state["weights"]):
            loss = self.model.loss_of(
                rows, token_weight, train.label_smoothing, kernels, train.recompute, train.rdrop_weight
            )
        return loss, {}

    def update(self, state: State, gradients: Group, norm: Tensor, tallies: Group, scalars: Tensor) -> State:
        moments, steps = self.moments_and_steps(state, gradients, norm, scalars)
        return moments | self.take_steps(state, steps, scalars)

    def moments_and_steps(self, state: State, gradients: Group, norm: Tensor, scalars: Tensor) -> tuple[State, Group]:
        return self._optimizer.moments_and_steps(state, gradients, norm, scalars[_RATE])

    def take_steps(self, state: State, steps: Group, scalars: Tensor) -> State:
        return self._optimizer.take_steps(state, steps, scalars[_RATE])

    def compiler_options(self, shapes: Sequence[Shape], kernels: Kernels) -> CompilerOptions:
        # XLA's own matmul kernels are slow to compile, and gain only on tensor cores with passes to absorb.
        if kernels.leans_on_xla_fusion:
            return {"xla_gpu_enable_triton_gemm": False} if self._runtime.precision == "fp32" else {}
        # Left alone, as they gain under 1% on an H100: XLA's concurrent regions and programmatic dependent launch.
        # CUDA graphs with concurrent kernels are worse: the host holds them up, and they take 60% more memory.
        options: CompilerOptions = {
            "xla_gpu_enable_triton_gemm": False,
            "xla_gpu_dot_merger_threshold_mb": 0,  # joining matmuls costs copies of their parts
        }
        *_, rows, _, width = shapes[0]
        if self._runtime.precision != "fp8" and rows * width <= _SMALL_BATCH:
            # Tuning times each matmul alone, and so picks some that leave a gap before them. Here that is a net loss.
            options["xla_gpu_autotune_level"] = 0
        return options

    def logged(self, trainer: Trainer, step: int) -> dict[str, Any]:
        return {"learning_rate": self.config.optimizer.rate_at(step, self.config.train.max_steps)}

    def describe(self) -> Iterator[str]:
        settings, train, vocab_size = self.config.model, self.config.train, self.model.target_vocab_size
        padding = f" (padded to {padded:,})" if (padded := padded_vocabulary(vocab_size)) != vocab_size else ""
        encoder = "" if settings.is_decoder_only else f"{settings.encoder_layers}+"
        yield (
            f"Model:     {settings.type}, {encoder}{settings.decoder_layers} layers of "
            f"{settings.hidden_size}, {sum(spec.size for spec in self._specs.values()):,} weights, "
            f"{vocab_size:,} target tokens{padding}"
        )
        if train.shard_optimizer:
            count = self._runtime.all_replicas
            yield f"Optimizer: each replica holds {f'1/{count}' if count > 1 else 'all'} of its moments"
        if train.rdrop_weight:
            yield f"R-Drop:    weight {train.rdrop_weight:g}; each batch runs twice, and tokens/s and MFU count it once"
        count = sum(self._specs[name].size for name in self._frozen)
        if lora := train.lora:
            blocks = dict.fromkeys(size.names[0] for size in adapted_blocks(settings, train).values())
            trained = sum(self._specs[name].size for name in self.gradient_shapes)
            rows = f", and for {lora.new_tokens:,} new token(s)" if lora.new_tokens else ""
            yield (
                f"LoRA:      rank {lora.rank}, alpha {lora.alpha:g}, in {', '.join(blocks)}{rows}; "
                f"{trained:,} weights train, and {count:,} are frozen"
            )
        elif self._frozen:
            yield f"Frozen:    {count:,} of those weights, in {', '.join(train.freeze)}"
        logits = f", with logits at {capacity} positions of each" if (capacity := self.model.target_capacity) else ""
        yield f"Batch:     {self.shape.describe(settings.is_decoder_only)}{logits}"

    def start_fields(self) -> dict[str, Any]:
        return {"batch": asdict(self.shape) | {"tokens": self.shape.total_tokens}}

    def steps_to_last_epoch(self, cursor: Cursor) -> float | None:
        if not (epochs := self.config.train.max_epochs):
            return None
        return max(0.0, (epochs * self._dataset.estimated_rows_an_epoch() - cursor.rows_taken) / self.shape.total_rows)

    def value_ranges(
        self, engine: Engine, weights: Group, rows: Any, scalars: np.ndarray, loss_scale: float
    ) -> ValueRanges:
        return ranges_on_rows(engine, self.model, weights, rows, scalars[_TOKEN_WEIGHT], self.config, loss_scale)

    def remedies(self) -> Remedies:
        return Remedies(
            out_of_memory=self.shape.memory_remedy,
            diverged="`optimizer.learning_rate`, or raise `optimizer.warmup_steps`",
            slow_input="Put the token cache on a local disk (TFMP_CACHE_DIR)",
            batch_key="`train.batch_tokens`",
            update_key="`train.effective_batch_tokens`",
            learning_rate="`optimizer.learning_rate`",
            check_command="tfmp check --config ...",
        )

    def drift_tolerance(self, name: str) -> float:
        return _MUON_DRIFT if self._optimizer.uses_muon(name) else super().drift_tolerance(name)


def ranges_on_rows(
    engine: Engine,
    model: TranslationModel,
    weights: Arrays,
    rows: np.ndarray,
    token_weight: float,
    config: Config,
    loss_scale: float | None = None,
) -> ValueRanges:
    """With the reference kernels. Dropout stays on, since its masks are the same in every precision."""

    def loss_of(batch: list[Tensor]) -> Tensor:
        smoothing, rdrop_weight = config.train.label_smoothing, config.train.rdrop_weight
        return model.loss_of(batch[0], batch[1], smoothing, ReferenceKernels(), False, rdrop_weight)

    values = [weights[weight.name] for weight in model.trainable_weights]
    return measure_ranges(engine, model, values, loss_of, [rows, np.float32(token_weight)], loss_scale)
