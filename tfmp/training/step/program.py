"""Builds the training step. `train`, `check` and `benchmark` all come through here."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from tfmp.checkpoints.store import Arrays
from tfmp.config import Config
from tfmp.data.rows import empty_rows
from tfmp.data.stream import Batch, BatchShape, RowStream
from tfmp.data.tokenizer import Vocabulary
from tfmp.engines.base import WORKING_COPIES, CompilerOptions, Engine, Group, State, Tensor
from tfmp.engines.buckets import Buckets
from tfmp.kernels.fp8 import OUTPUT_LAYER, AmaxHistory
from tfmp.kernels.fp8.history import initial_history, next_history
from tfmp.kernels.interface import Kernels
from tfmp.layers.weights import initial_weights
from tfmp.models.model import build_model
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.optimizers import complete_state, update
from tfmp.training.step.freezing import frozen_weights
from tfmp.training.step.known_sums import TrialSum
from tfmp.training.step.loss_scale import choose_scaler
from tfmp.training.step.schedule import learning_rate
from tfmp.training.step.working_copies import initial_copies, next_copies, with_values_of

_RATE, _TOKEN_WEIGHT = range(2)  # the step's scalars
_RANGES = "fp8.ranges"
_SMALL_BATCH = 4096
_STAGED_AT_ONCE = 16


class TrainingProgram:
    def __init__(self, config: Config, vocabulary: Vocabulary, precision: str, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self._precision = precision
        self.model = build_model(config.model, vocabulary, precision)
        self.frozen = frozen_weights(config.train, self.model.weight_shapes())
        self.scaler = choose_scaler(precision, config.optimizer.loss_scale)
        self._fp8_layers = []
        if precision == "fp8":
            self._fp8_layers = self.model.dense_layers() + [OUTPUT_LAYER] * config.train.fp8_output_layer
        # fp16's range is safe only under a loss scale: a sum that overflows skips the step, and lowers the scale.
        self.sum_dtype = "float32"
        if config.train.reduce_in_16_bits:
            self.sum_dtype = "float16" if precision == "fp16" else "bfloat16"

    def compiler_options(self, batch_tokens: int) -> CompilerOptions:
        # XLA's own matmul kernels are slow to compile, and gain only on tensor cores with passes to absorb.
        if self.kernels.leans_on_xla_fusion:
            return {"xla_gpu_enable_triton_gemm": False} if self._precision == "fp32" else {}
        # Left alone, as they gain under 1% on an H100: XLA's concurrent regions and programmatic dependent launch.
        # CUDA graphs with concurrent kernels are worse: the host holds them up, and they take 60% more memory.
        options: CompilerOptions = {
            "xla_gpu_enable_triton_gemm": False,
            "xla_gpu_dot_merger_threshold_mb": 0,  # joining matmuls costs copies of their parts
        }
        if self._precision != "fp8" and batch_tokens <= _SMALL_BATCH:
            # Tuning times each matmul alone, and so picks some that leave a gap before them. Here that is a net loss.
            options["xla_gpu_autotune_level"] = 0
        return options

    def initial_state(self, stored: dict[str, Arrays] | None = None) -> State:
        stored = stored or {"weights": initial_weights(self.model.weight_specs(), self.config.seed)}
        state = complete_state(stored, self.model.weight_specs(), self.config.optimizer, self.scaler, self.frozen)
        if self._fp8_layers:
            state["fp8"] = initial_history(len(self._fp8_layers), stored.get("fp8"))
        elif self.model.compute_dtype != "float32":
            state[WORKING_COPIES] = initial_copies(state["weights"], self.model.compute_dtype)
        return state

    def differentiated(self, state: State) -> Group:
        ranges = {_RANGES: state["fp8"]["ranges"]} if self._fp8_layers else {}
        return ranges | {name: state["weights"][name] for name in self.model.weight_shapes() if name not in self.frozen}

    def summed_in(self, name: str) -> str:
        return "float32" if name == _RANGES else self.sum_dtype

    def scalars(self, step: int, target_tokens: int) -> np.ndarray:
        """The host knows the whole update's tokens, so no part is ever averaged on its own."""
        rate = learning_rate(self.config.optimizer, self.config.train.max_steps, step)
        return np.array([rate, 1 / max(1, target_tokens)], np.float32)

    def token_weight(self, step: int, target_tokens: int) -> float:
        return float(self.scalars(step, target_tokens)[_TOKEN_WEIGHT])

    def loss(self, weights: Group, state: State, rows: Tensor, scalars: Tensor) -> Tensor:
        token_weight = scalars[_TOKEN_WEIGHT] * self.scaler.scale(state["scalars"])
        kernels = self.kernels
        if self._fp8_layers:
            kernels = kernels.in_fp8(AmaxHistory(weights[_RANGES], self._fp8_layers, self.model.norm_neighbours()))
        with self.model.using(with_values_of(state.get(WORKING_COPIES, {}), state["weights"] | weights)):
            train = self.config.train
            return self.model.loss_of(
                rows, token_weight, train.label_smoothing, kernels, train.recompute, train.rdrop_weight
            )

    def update(self, state: State, gradients: Group, loss: Tensor, scalars: Tensor) -> tuple[State, Tensor]:
        gradients, fp8 = dict(gradients), {}
        if self._fp8_layers:
            fp8["fp8"] = next_history(state["fp8"], gradients.pop(_RANGES))
            # The first step ran on guessed ranges, so it only measures them.
            loss = ops.where(state["fp8"]["measured"] > 0, loss, np.nan)
        specs, optimizer, dtype = self.model.weight_specs(), self.config.optimizer, self.model.compute_dtype
        new, metrics = update(state, gradients, loss, scalars[_RATE], specs, optimizer, self.scaler, dtype)
        if WORKING_COPIES in state:
            new[WORKING_COPIES] = next_copies(state[WORKING_COPIES], new["weights"], self.frozen)
        return new | fp8, ops.stack(list(metrics))


@dataclass(frozen=True)
class StagedBatch:
    batch: Batch
    on_device: Any


class TrainingStep:
    """The program, and its state on the devices."""

    def __init__(
        self,
        engine: Engine,
        config: Config,
        vocabulary: Vocabulary,
        kernels: KernelChoice,
        stored: dict[str, Arrays] | None = None,
    ) -> None:
        self.engine, self.kernel_choice = engine, kernels
        self.program = TrainingProgram(config, vocabulary, engine.runtime.precision, kernels.build())
        state = self.program.initial_state(stored)
        self.trainer = engine.trainer(self.program, state)
        self._bucket_layout = Buckets(self.program, self.program.differentiated(state)).layout()
        self._flops_a_token = self.program.model.training_flops(config.data.max_length, self.program.frozen)

    def staged_batches(self, stream: RowStream, shape: BatchShape, steps: range) -> Iterator[StagedBatch]:
        peers = self.engine.runtime.peers
        batches = stream.batches(shape, peers.index, len(peers.addresses)) if peers else stream.batches(shape)
        numbered = zip(steps, batches, strict=False)

        def pack(count: int) -> list[tuple[int, Batch]]:
            return list(itertools.islice(numbered, count))

        # A copy waits for the steps that are queued. With the next group already packed, its copy gets in line
        # before this group's steps do, and the device still has those to run when it ends.
        with ThreadPoolExecutor(1, "tfmp-packing") as packer:
            upcoming = packer.submit(pack, 1)  # so that the first step waits for no other's batch
            while group := upcoming.result():
                upcoming = packer.submit(pack, min(2 * len(group), _STAGED_AT_ONCE))
                inputs = [(batch.rows, self.program.scalars(step, batch.target_tokens)) for step, batch in group]
                yield from map(StagedBatch, (batch for _, batch in group), self.trainer.stage(inputs))

    def prepare(self, shape: BatchShape) -> None:
        """Starts on compiling the step for that shape, without running it."""
        rows = empty_rows(self.engine.runtime.replicas * shape.micro_batches * shape.rows, shape.width)
        rows = rows.reshape(-1, shape.micro_batches, shape.rows, *rows.shape[1:])
        with self.engine.explaining_memory_errors(shape.memory_remedy):
            self.trainer.prepare(*self.trainer.stage([(rows, self.program.scalars(1, 1))]))

    def trial_sum(self) -> TrialSum | None:
        """None for a single replica."""
        timeout = self.program.config.train.step_timeout
        return TrialSum(self.engine, self._bucket_layout, timeout) if self.engine.runtime.all_replicas > 1 else None

    def flops(self, source_tokens: float, target_tokens: float) -> float:
        """The model's own matmul FLOPs for these real tokens."""
        return self._flops_a_token[0] * source_tokens + self._flops_a_token[1] * target_tokens
