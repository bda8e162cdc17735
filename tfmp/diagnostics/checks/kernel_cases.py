"""Runs each operation both ways, fused and as its reference, at a model's own widths and on a few rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from keras import ops

from tfmp.config import Config
from tfmp.config.model import FeedForwardConfig
from tfmp.data.tokenizer import padded_vocabulary
from tfmp.engines.base import Engine, Tensor
from tfmp.engines.runtime import ENGINE_NAMES
from tfmp.errors import OutOfMemoryError
from tfmp.kernels.fp8 import OUTPUT_LAYER, AmaxHistory, Neighbours
from tfmp.kernels.fused import FusedKernels
from tfmp.kernels.interface import (
    LARGEST_MERGED_RANK,
    RELU,
    Activation,
    Adapter,
    AttentionMask,
    AttentionOptions,
    DenseWeights,
    Dropout,
    Kernels,
    LossTerms,
    NormWeights,
    OutputWeights,
    Rotary,
)
from tfmp.kernels.reference import ReferenceKernels
from tfmp.kernels.tensors import to_float32
from tfmp.kernels.triton.relu_matmul import fits_epilogue, tokens_a_round
from tfmp.training.kernel_choice import FP8_CASTS, rows_compared, with_heads_compared

# Relative errors. Rounding alone stays under half of these, and one wrong row or mask is far over them.
_TOLERANCE, _FP8_TOLERANCE, _FP8_CHAIN_TOLERANCE = 0.03, 0.2, 0.35
_LOSS_TOKENS = 64
_NORM_ELEMENTS = 2**21  # enough for the norm's gradient to loop, as it does in a real step
_FP8_MATMUL = "matmul$f8"


@dataclass(frozen=True)
class Case:
    function: Callable[..., Tensor]  # of the kernels and the float32 inputs
    inputs: Sequence[np.ndarray]
    output_shape: tuple[int, ...]
    tolerance: float = _TOLERANCE


def faults_of(engine: Engine, config: Config, fused: Kernels, operations: Sequence[str]) -> dict[str, str]:
    dtype = "float16" if engine.runtime.precision == "fp16" else "bfloat16"
    cases, faults = Cases(config, dtype, fused.multiprocessors), {}
    for operation in operations:
        try:
            with engine.explaining_memory_errors("Free the GPU."):
                found = (_fault(engine, fused, case, operation == FP8_CASTS) for case in cases.of(operation))
                fault = next(filter(None, found), None)
        except OutOfMemoryError:
            raise
        except Exception as error:  # whatever the framework or Triton raises here is the finding
            fault = f"its fused kernel does not run on this GPU ({' '.join(str(error).split())[:200]})"
        if fault:
            faults[operation] = fault
    return faults


def _fault(engine: Engine, fused: Kernels, case: Case, in_fp8: bool) -> str | None:
    upstream = np.random.default_rng(1).standard_normal(case.output_shape, np.float32)
    arguments, results = engine.put([upstream, *case.inputs]), []
    for kernels in (fused, ReferenceKernels()):
        compiled = engine.compile(engine.with_gradients(functools.partial(case.function, kernels)))
        output, gradients = engine.fetch(compiled(*arguments))
        results.append([output, *gradients])
        is_on_gpu = engine.runtime.device == "gpu"
        if in_fp8 and kernels is fused and is_on_gpu and _FP8_MATMUL not in engine.optimized_hlo(compiled, arguments):
            return f"{ENGINE_NAMES[engine.runtime.backend]} would multiply in bf16 on this GPU"
    error = np.max(
        [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in zip(*results, strict=True)]
    )
    if error < case.tolerance:
        return None
    return f"its fused kernel disagrees with the reference on this GPU (relative error {error:.1e})"


def _in_fp8(
    kernels: Kernels, amax: np.ndarray, layers: list[str], neighbours: dict[str, Neighbours] | None = None
) -> Kernels:
    """The reference stays as it is."""
    if not isinstance(kernels, FusedKernels):
        return kernels
    return kernels.in_fp8(AmaxHistory(ops.convert_to_tensor(amax), layers, neighbours or {}))


class Cases:
    def __init__(self, config: Config, dtype: str, multiprocessors: int | None = None) -> None:
        self._config, self._dtype, self._multiprocessors = config, dtype, multiprocessors
        self._model, self._width = config.model, config.data.max_length
        self._generator = np.random.default_rng(0)

    def of(self, operation: str) -> list[Case]:
        if operation == FP8_CASTS:
            turned = [self._rotary_in_fp8()] if self._model.rotary_theta else []
            return [self._feed_forward(in_fp8=True), self._handovers(), *turned]
        if operation == "adapter" and (lora := self._config.train.lora):
            return [self._adapter(parts * lora.rank) for parts in (1, 2, 3) if parts * lora.rank <= LARGEST_MERGED_RANK]
        builders = {"attention": self._attention, "norm": self._norm, "activation": self._feed_forward}
        if operation == "attention" and (window := getattr(self._model, "window", None)) and window < self._width:
            return [self._attention(), self._attention(window)]
        return [builders.get(operation, self._loss)()]

    def _normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return self._generator.standard_normal(shape, np.float32) * np.float32(scale)

    def _narrow(self, x: Tensor) -> Tensor:
        return ops.cast(x, self._dtype)

    @staticmethod
    def _dropout(rate: float, rows: int) -> Dropout | None:
        return Dropout(rate, ops.arange(rows, dtype="int32") * 7919, "case") if rate else None

    def _rotary_of(self, gammas: Sequence[Tensor]) -> Rotary:
        frequencies = np.geomspace(1, 1e-3, self._model.head_width // 2, dtype=np.float32)
        return Rotary(frequencies, tuple(NormWeights(gamma, None, self._model.norm_epsilon) for gamma in gammas))

    def _gammas(self) -> list[np.ndarray]:
        model = self._model
        return [1 + self._normal(model.head_width, scale=0.3) for _ in range(2 * getattr(model, "qk_norm", False))]

    def _rotary_in_fp8(self) -> Case:
        """Attention turns its gradient back, and hands it to the dense layer before it."""
        model, ids = with_heads_compared(self._model, self._width), np.arange(self._width, dtype=np.int32)[None]
        options = AttentionOptions(model.heads, model.key_value_heads, model.head_width**-0.5)

        def function(kernels: Kernels, x: Tensor, kernel: Tensor, *gammas: Tensor) -> Tensor:
            kernels, positions = _in_fp8(kernels, np.array([8, 1, 32], np.float32), ["qkv"]), ops.convert_to_tensor(ids)
            layer, segments = DenseWeights("qkv", kernel, None), positions // 8 + 1
            qkv = kernels.project_rotated(self._narrow(x), layer, positions, self._rotary_of(gammas), options)
            return to_float32(kernels.attention(qkv, options, AttentionMask(segments, segments, True), None))

        inputs = self._normal(*ids.shape, 64), self._normal(64, model.attention_size + 2 * model.key_size, scale=1 / 8)
        return Case(function, [*inputs, *self._gammas()], (*ids.shape, model.attention_size), _FP8_CHAIN_TOLERANCE)

    def _adapter(self, rank: int) -> Case:
        """The adapters of up to three layers that lie side by side are one. A few inputs are enough."""
        outputs = self._model.attention_size + 2 * self._model.key_size
        shape, kernel = (1, 2048, 64), self._normal(64, outputs, scale=1 / 8)

        def function(kernels: Kernels, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
            layer = DenseWeights("", ops.convert_to_tensor(kernel), None, Adapter(down, up))
            return to_float32(kernels.dense(self._narrow(x), layer))

        factors = self._normal(64, rank, scale=1 / 8), self._normal(rank, outputs, scale=rank**-0.5)
        return Case(function, (self._normal(*shape), *factors), (*shape[:2], outputs))

    def _attention(self, window: int | None = None) -> Case:
        """Causal self-attention, whose result is then the query of cross-attention if the model has that."""
        model = with_heads_compared(self._model, self._width)
        hidden, width = model.attention_size, self._width
        options = AttentionOptions(model.heads, model.key_value_heads, model.attention_scale)
        all_three = hidden + 2 * model.key_size
        # Two rows, since the reference's memory grows with the square of the width: mixed lengths, and one sentence.
        mixed = np.repeat(np.arange(width) + 1, np.resize([3, 23, 1, 70], width))[:width]
        segments, rows = np.stack([mixed, np.ones(width)]).astype(np.int32), 2
        positions = self._generator.integers(width, size=segments.shape, dtype=np.int32)

        def function(
            kernels: Kernels, x: Tensor, memory: Tensor, kernel: Tensor, bias: Tensor, last: Tensor, *more: Tensor
        ) -> Tensor:
            x, memory, ids = self._narrow(x), self._narrow(memory), ops.convert_to_tensor(segments)
            dropout, output = self._dropout(self._model.attention_dropout, rows), DenseWeights("", last, None)
            whole, query, key_value = (
                DenseWeights("", kernel[:, part], bias[part])
                for part in (slice(None), slice(hidden), slice(hidden, None))
            )
            biased = replace(options, position_bias=more[0] if model.position_encoding == "relative" else None)
            if model.rotary_theta:
                qkv = kernels.project_rotated(
                    x, whole, ops.convert_to_tensor(positions), self._rotary_of(more), options
                )
            else:
                qkv = kernels.project_qkv([(x, whole)], options)
            x = kernels.projection(
                kernels.attention(qkv, biased, AttentionMask(ids, ids, True, window), dropout), output
            )
            if model.is_decoder_only:
                return to_float32(x) + to_float32(memory) / 64  # each input needs a gradient to compare
            qkv = kernels.project_qkv([(x, query), (memory, key_value)], options)
            return to_float32(
                kernels.projection(kernels.attention(qkv, options, AttentionMask(ids, ids), dropout), output)
            )

        shape, scale = (rows, width, hidden), hidden**-0.5
        # Unscaled scores of inputs this large would be so sharp that rounding swamps the comparison.
        softening = 1.0 if model.scale_attention else model.head_width**-0.25
        weights = (self._normal(hidden, all_three, scale=scale * softening), self._normal(all_three, scale=0.1))
        inputs = [self._normal(*shape), self._normal(*shape), *weights, self._normal(hidden, hidden, scale=scale)]
        if model.position_encoding != "relative":
            return Case(function, [*inputs, *self._gammas()], shape)
        # The position bias's gradient is a small sum of terms that nearly cancel, so rounding weighs more in it.
        return Case(function, [*inputs, self._normal(model.heads, 2 * width)], shape, 2 * _TOLERANCE)

    def _norm(self) -> Case:
        hidden, width = self._model.hidden_size, self._width
        rows = max(1, _NORM_ELEMENTS // (width * hidden))

        def function(
            kernels: Kernels, x: Tensor, branch: Tensor, bias: Tensor, gamma: Tensor, beta: Tensor | None = None
        ) -> Tensor:
            norm, dropout = NormWeights(gamma, beta, self._model.norm_epsilon), self._dropout(self._model.dropout, rows)
            _, x = kernels.first_norm(self._narrow(x), norm)
            return to_float32(ops.stack(kernels.add_norm(x, self._narrow(branch), bias, dropout, norm)))

        shape, vectors = (rows, width, hidden), 2 + (self._model.norm_type == "layer")
        return Case(function, [self._normal(*size) for size in (shape, shape, *[(hidden,)] * vectors)], (2, *shape))

    def _feed_forward(self, in_fp8: bool = False) -> Case:
        """The first layer's sums are exact and never zero, or rounding would flip some ReLUs and swamp the error."""
        model, rows, count = self._model, rows_compared(self._width), self._multiprocessors
        ffn = model.feed_forward or FeedForwardConfig(4 * model.hidden_size)  # fp8's casts are compared on one anyway
        activation = Activation(ffn.activation, ffn.is_gated)
        if count and activation == RELU and fits_epilogue(model.hidden_size, ffn.size, count):
            rows = tokens_a_round(ffn.size, count) // self._width + rows  # so that a program goes on to a second band
        shape, wide = (rows, self._width, model.hidden_size), ffn.size * (1 + activation.is_gated)
        x, inner = (np.rint(self._normal(*size, scale=0.5)) for size in (shape, (model.hidden_size, wide)))
        bias = np.rint(self._normal(wide)) + np.float32(0.5)
        if activation != RELU:  # by a power of two, into the range where the curves differ from a ReLU
            shrink = np.float32(2.0 ** (2 - model.hidden_size.bit_length() // 2))
            inner *= shrink
            bias *= shrink
        outer = self._normal(ffn.size, model.hidden_size, scale=ffn.size**-0.5)
        amax = np.array([4, 4, 16, 256, 1, 16], np.float32)

        def function(kernels: Kernels, x: Tensor, inner: Tensor, outer: Tensor, bias: Tensor | None = None) -> Tensor:
            kernels = _in_fp8(kernels, amax, ["inner", "outer"]) if in_fp8 else kernels
            layers = DenseWeights("inner", inner, bias), DenseWeights("outer", outer, None)
            dropout = self._dropout(ffn.dropout, shape[0])
            return to_float32(kernels.feed_forward(self._narrow(x), *layers, activation, dropout))

        biases = [bias] * (model.bias or activation == RELU)  # a plain ReLU's kernels always add one
        return Case(function, (x, inner, outer, *biases), shape, _FP8_TOLERANCE if in_fp8 else _TOLERANCE)

    def _handovers(self) -> Case:
        """A norm, cross-attention, a norm and the loss: every kernel that hands fp8 to a layer."""
        model = with_heads_compared(self._model, self._width)
        hidden, size = model.hidden_size, model.attention_size
        terms = LossTerms(0.1, self._config.train.rdrop_weight)
        shape, vocab_size = (1 + bool(terms.rdrop_weight), self._width, hidden), 1000
        labels = self._generator.integers(vocab_size, size=shape[:2], dtype=np.int32)
        segments = np.tile(np.arange(self._width, dtype=np.int32) // 8 + 1, (shape[0], 1))
        amax = np.array([8, 1, 1, 16, 2, 4, 8, 1, 16, 16, 2, 1], np.float32)
        layers = ["query", "key_value", "last", *[OUTPUT_LAYER] * self._config.train.fp8_output_layer]
        neighbours = {"first": Neighbours(None, "query"), "second": Neighbours("last", None)}

        def function(
            kernels: Kernels, x: Tensor, memory: Tensor, kernel: Tensor, last: Tensor, table: Tensor
        ) -> Tensor:
            kernels, ids = _in_fp8(kernels, amax, layers, neighbours), ops.convert_to_tensor(segments)
            first, second = (NormWeights(ops.ones(hidden), None, model.norm_epsilon, name) for name in neighbours)
            _, x = kernels.first_norm(self._narrow(x), first)
            inputs = [
                (x, DenseWeights("query", kernel[:, :size], None)),
                (self._narrow(memory), DenseWeights("key_value", kernel[:, size:], None)),
            ]
            options = AttentionOptions(model.heads, model.key_value_heads, model.head_width**-0.5)
            context = kernels.attention(kernels.project_qkv(inputs, options), options, AttentionMask(ids, ids), None)
            branch = kernels.projection(context, DenseWeights("last", last, None))
            # Beside a residual of ones, the branch's size tells in the result, though that is normalised.
            _, x = kernels.add_norm(ops.ones(shape, self._dtype), branch, None, None, second)
            output = OutputWeights(table, None, vocab_size)
            return kernels.loss(x, output, ops.convert_to_tensor(labels), ops.ones(shape[:2]), terms)

        sizes = ((hidden, size + 2 * model.key_size), (size, hidden), (padded_vocabulary(vocab_size), hidden))
        weights = [self._normal(*each, scale=hidden**-0.5) for each in sizes]
        return Case(function, (self._normal(*shape), self._normal(*shape), *weights), (), _FP8_CHAIN_TOLERANCE)

    def _loss(self) -> Case:
        train, vocab_size, hidden = self._config.train, self._config.data.vocab_size, 64
        shape, terms = (2, min(self._width, _LOSS_TOKENS)), LossTerms(train.label_smoothing, train.rdrop_weight)
        labels = self._generator.integers(vocab_size, size=shape, dtype=np.int32)
        # Large, as a loss scale would make them for fp16, and the same for R-Drop's twins.
        weights = np.tile(self._generator.random(shape[1], np.float32), (2, 1)) * 1024

        def function(kernels: Kernels, x: Tensor, table: Tensor) -> Tensor:
            ids, token_weights = map(ops.convert_to_tensor, (labels, weights))
            output = OutputWeights(table, None, vocab_size)
            return kernels.loss(self._narrow(x), output, ids, token_weights, terms)

        table = self._normal(padded_vocabulary(vocab_size), hidden, scale=hidden**-0.5)
        return Case(function, (self._normal(*shape, hidden), table), ())
