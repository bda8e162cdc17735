"""The fused kernels in Triton's interpreter, and how to hold one against its reference."""

import numpy as np
from keras import ops

from tests.kernels import triton_interpreter
from tests.steps import (
    relative_error,
)
from tfmp.kernels.fused import FusedKernels
from tfmp.kernels.interface import (
    Dropout,
)
from tfmp.kernels.reference import ReferenceKernels

DROPOUT = Dropout(0.2, np.array([5, -9], np.int32), "site")
OPERATIONS = ("attention", "norm", "activation", "loss", "adapter")


def fused(*operations):
    return FusedKernels(triton_interpreter.launch, operations or OPERATIONS)


def with_epilogues(launched):
    def launch(description):
        launched.add(description.kernel.__name__)
        return triton_interpreter.launch(description)

    return FusedKernels(launch, OPERATIONS, multiprocessors=4)


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def values_and_gradients(engine, function, inputs):
    def joined(*inputs):
        outputs = function(*inputs)
        return ops.stack(outputs) if isinstance(outputs, tuple) else outputs

    def both(*inputs):
        shape = tuple(joined(*inputs).shape)
        upstream = np.cos(np.arange(np.prod(shape, dtype=int), dtype=np.float32) * 1.7).reshape(shape)
        output, gradients = engine.with_gradients(joined)(ops.convert_to_tensor(upstream), *inputs)
        return [output, *gradients]

    return engine.fetch(engine.compile(both)(*engine.put(list(inputs))))


def assert_matches_reference(engine, function, *inputs, kernels=None):
    ours, theirs = (
        values_and_gradients(engine, lambda *x, k=k: function(k, *x), inputs)
        for k in (kernels or fused(), ReferenceKernels())
    )
    assert max(relative_error(got, wanted) for got, wanted in zip(ours, theirs, strict=True)) < 2e-5
