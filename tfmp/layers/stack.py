"""An encoder or decoder: blocks joined by residual connections and layer norms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import ops

from tfmp.config.model import BlockSize, ModelConfig
from tfmp.config.schema import LoraConfig
from tfmp.kernels.fp8 import Neighbours
from tfmp.kernels.interface import Tensor
from tfmp.kernels.reference import normalize
from tfmp.kernels.sinusoids import SINUSOIDS
from tfmp.kernels.tensors import drop, shape_of
from tfmp.layers.context import INFERENCE, DecodeSizes, DecodeState, Pass, Rows, Step
from tfmp.layers.core import Dense, NamedLayer, Norm
from tfmp.layers.positions import LearnedPositions, sinusoids


class Block(NamedLayer):
    """A residual branch, less the bias of its `last` layer: the stack adds that, with dropout and the norm."""

    kind = ""  # by which `train.lora.targets` may name it, beside the last part of its name
    # Of the one dense layer that reads the block's input. Stating it promises that nothing else reads that, and that
    # the result is `last`'s as it is. In fp8, the norms then hand those two layers their tensors already scaled.
    input_role: str | None = None
    source_role: str | None = None  # of the dense layer that reads the encoded source, if one does
    mixes_positions = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "call" in vars(cls) and "input_role" not in vars(cls):  # the promise was about another `call`
            cls.input_role, cls.mixes_positions = None, True

    def __init__(self, name: str, policy: str, config: ModelConfig, inner_size: int) -> None:
        super().__init__(name, policy)
        self.settings = config
        self.norm = Norm(f"{name}.norm", policy, config)
        self.last = self.new_dense("output", inner_size, config.hidden_size)

    def new_dense(self, role: str, inputs: int, outputs: int | Sequence[int]) -> Dense:
        return Dense(f"{self.name}.{role}", self.dtype_policy.name, inputs, outputs, self.settings.bias)

    def dense_layers(self) -> list[Dense]:
        return [layer for layer in self._flatten_layers() if isinstance(layer, Dense)]

    def add_adapters(self, lora: LoraConfig) -> None:
        for layer in self.dense_layers():
            layer.add_adapter(lora)
        self.input_role = None  # they read the input too, and add to the result

    def call(self, x: Tensor, rows: Rows) -> Tensor:
        raise NotImplementedError

    def start(self, state: DecodeState, sizes: DecodeSizes) -> None:
        """Adds this block's entries to `state`, as zeros."""

    def read_source(self, memory: Tensor) -> dict[str, Tensor]:
        """This block's entries of `DecodeState.source`."""
        return {}

    def read_prompt(self, x: Tensor, rows: Rows, entries: dict[str, Tensor]) -> Tensor:
        """As `call`, in a model that has no encoder. It adds this block's `entries` of `DecodeState.source`."""
        return self(x, rows=rows)

    def decode(self, x: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def attention_flops(self, width: int) -> int:
        """Forward FLOPs a token in matmuls that involve no weight."""
        return 0

    def size(self) -> BlockSize:
        """It takes the block to save its input, the residual sum, each dense layer's output, and `last`'s input."""
        specs = [weight.spec for weight in self.weights if len(weight.shape) > 1]
        dense, (inner, hidden) = [spec.shape for spec in specs if spec.is_dense_matrix], self.last.kernel.shape
        return BlockSize(
            weights=sum(spec.size for spec in specs),
            saved=hidden + sum(outputs for _, outputs in dense) + inner,
            attends=self.attention_flops(1) > 0,
            dense_widths=tuple(width for shape in dense for width in shape),
            names=(self.name.split(".", 2)[-1], self.kind),
            weights_a_rank=sum(each.kernel.shape[0] + part for each in self.dense_layers() for part in each.parts),
        )


class Stack(NamedLayer):
    def __init__(self, name: str, policy: str, config: ModelConfig, blocks: Sequence[Block]) -> None:
        super().__init__(name, policy)
        self.position_bias = config.position_bias(f"{name}.position_bias", policy, looks_ahead=name == "encoder")
        self.positions = self.embedding_norm = None
        if config.position_limit:
            self.positions = LearnedPositions(f"{name}.positions", policy, config.position_limit, config.hidden_size)
        if config.embedding_norm:
            self.embedding_norm = Norm(f"{name}.embedding.norm", policy, config)
        self.blocks = list(blocks)
        self.settings = config
        self.final_norm = None
        if config.is_pre_norm:
            self.final_norm = Norm(f"{name}.norm", policy, config)

    def input_from(self, x: Tensor, positions: Tensor, length: Any, run: Pass, site: str) -> Tensor:
        """From float32 embeddings, at positions below `length`."""
        if (kind := self.settings.position_encoding) in SINUSOIDS:
            x = x + sinusoids(positions, length, self.settings.hidden_size, str(kind))
        if self.positions is not None:
            x = x + self.positions(positions)
        if self.embedding_norm is not None:
            x = normalize(x, self.embedding_norm.values())
        return ops.cast(drop(x, run.dropout(self.settings.dropout, site)), self.compute_dtype)

    def call(self, x: Tensor, rows: Rows, pick: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`pick` takes the positions that are wanted, which saves a last block that mixes none from the others."""
        if self.position_bias is not None:
            rows = replace(rows, position_bias=self.position_bias.for_rows(shape_of(x)[1]))
        if rows.run.recompute:
            return self._run(x, rows.run, lambda block, inputs: _recomputed(block, inputs, rows), pick)
        return self._run(x, rows.run, lambda block, inputs: block(inputs, rows=rows), pick)

    def decode(self, x: Tensor, step: Step) -> Tensor:
        return self._run(x, INFERENCE, lambda block, inputs: block.decode(inputs, step))

    def read_prompts(self, x: Tensor, rows: Rows) -> dict[str, Tensor]:
        entries: dict[str, Tensor] = {}
        self._run(x, INFERENCE, lambda block, inputs: block.read_prompt(inputs, rows, entries))
        return entries

    def norm_neighbours(self) -> dict[str, Neighbours]:
        lasts = [block.last.name if block.input_role else None for block in self.blocks]
        if self.final_norm is None:  # a norm's output is then the next residual too, which needs its 16 bits
            return {block.norm.name: Neighbours(last, None) for block, last in zip(self.blocks, lasts, strict=True)}
        norms = [*(block.norm.name for block in self.blocks), self.final_norm.name]
        firsts = [f"{block.name}.{block.input_role}" if block.input_role else None for block in self.blocks]
        return dict(zip(norms, map(Neighbours, [None, *lasts], [*firsts, None]), strict=True))

    def _run(
        self,
        x: Tensor,
        run: Pass,
        apply: Callable[[Block, Tensor], Tensor],
        pick: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        norms = [block.norm.values() for block in self.blocks]
        residual = x
        if self.final_norm is not None:
            # With pre-norm, each sum is followed by the next block's norm, so one kernel does both.
            first, *norms = (*norms, self.final_norm.values())
            residual, x = run.kernels.first_norm(x, first)
        for block, norm in zip(self.blocks, norms, strict=True):
            if pick and block is self.blocks[-1] and not block.mixes_positions:
                residual, x, pick = pick(residual), pick(x), None
            branch = apply(block, x)
            dropout, bias = run.dropout(self.settings.dropout, block.last.name), block.last.values().bias
            if run.kernels.adds_in_matmuls and block.input_role and dropout is None and bias is None:
                total, x = run.kernels.first_norm(residual + branch, norm)  # XLA makes the sum the matmul's epilogue
            else:
                total, x = run.kernels.add_norm(residual, branch, bias, dropout, norm)
            residual = x if self.final_norm is None else total
        return pick(x) if pick else x


def _recomputed(block: Block, x: Tensor, rows: Rows) -> Tensor:
    """Everything that needs a gradient is an argument, since TensorFlow gives none to what a closure holds."""
    shared = {name: tensor for name in ("memory", "position_bias") if (tensor := getattr(rows, name)) is not None}
    ranges = rows.run.kernels.amax_history
    if ranges is not None:
        shared["ranges"] = ranges.values

    def branch(x: Tensor, *others: Tensor) -> Tensor:
        given, run = dict(zip(shared, others, strict=False)), rows.run
        if ranges is not None:
            run = replace(run, kernels=run.kernels.in_fp8(replace(ranges, values=given.pop("ranges"))))
        values = zip(block.weights, others[len(shared) :], strict=True)
        with keras.StatelessScope(list(values), initialize_variables=False):
            return block(x, rows=replace(rows, run=run, **given))

    return keras.remat(branch)(x, *shared.values(), *(weight.value for weight in block.weights))
