"""Small models and batches for tests that work below the command line."""

import numpy as np

from tests.support import VOCABULARY, tiny_config
from tfmp.data.rows import Plane, dropout_keys, rows_from_pairs
from tfmp.data.stream import BatchShape, Cursor, PackedPairs
from tfmp.engines import Runtime
from tfmp.layers.lora import is_adapter
from tfmp.layers.weights import initial_weights
from tfmp.tasks.seq2seq.task import Seq2SeqTask
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.program import StepMetrics, TrainingProgram
from tfmp.training.step import TrainingStep

WIDTH = 16


def sentences(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(3, VOCABULARY.target_size, length).tolist() for length in lengths]


def some_rows(seed=0, joined=False):
    """Four rows of very unequal fill; the last holds only padding."""
    lengths = ([3, 4, 2, 8, 2], [3, 2, 4, 9, 3]) if joined else ([5, 7, 3, 16, 2], [6, 4, 6, 15, 3])
    sides = sentences(lengths[0], seed), sentences(lengths[1], seed + 1)
    rows = rows_from_pairs(*sides, (4, WIDTH), [0, 0, 0, 1, 2], joined)
    rows[:, Plane.DROPOUT_KEY] = dropout_keys(seed, 0, 4)[:, None]
    return rows


def make_task(runtime, *overrides, kernels=None):
    config = tiny_config(f"data.max_length={WIDTH}", "optimizer.warmup_steps=0", *overrides)
    return Seq2SeqTask(config, runtime, VOCABULARY, None, BatchShape(1, 1, 4, WIDTH), kernels or KernelChoice())


def make_step(engine, *overrides, stored=None, kernels=None):
    return TrainingStep(engine, make_task(engine.runtime, *overrides, kernels=kernels), stored)


def make_program(precision, *overrides, kernels=None):
    runtime = Runtime("tensorflow", precision=precision)
    return TrainingProgram(make_task(runtime, *overrides), runtime, kernels or KernelChoice().build())


def with_trained_adapters(task):
    weights, generator = initial_weights(task.model.weight_specs(), seed=1), np.random.default_rng(0)
    return weights | {
        name: generator.normal(0, 0.1, weights[name].shape).astype(np.float32) for name in filter(is_adapter, weights)
    }


def with_program(step, kind=TrainingProgram, kernels=None):
    step.program = kind(step.task, step.engine.runtime, kernels or step.program.kernels)
    step.trainer = step.engine.trainer(step.program, step.program.initial_state())
    return step


def batch_of(step, rows, micro_batches=1, number=1):
    shaped = rows.reshape(step.engine.runtime.replicas, micro_batches, -1, *rows.shape[1:])
    tokens = (int(np.count_nonzero(rows[:, plane])) for plane in (Plane.SOURCE_SEGMENTS, Plane.TARGET_SEGMENTS))
    return step.task.batch_of(number, PackedPairs(shaped, *tokens, Cursor()))


def flops(step, tokens):
    return step.task.batch_of(1, PackedPairs(None, tokens, tokens, Cursor())).flops


def stage(step, rows, micro_batches=1, number=1):
    return step.stage(batch_of(step, rows, micro_batches, number)).on_device


def run_step(step, rows, micro_batches=1, number=1):
    return StepMetrics(*step.engine.fetch(step.trainer.step(stage(step, rows, micro_batches, number))).tolist())


def flat(arrays):
    return np.concatenate([np.asarray(arrays[name], np.float64).ravel() for name in sorted(arrays)])


def relative_error(ours, theirs):
    ours, theirs = (flat(x) if isinstance(x, dict) else np.asarray(x).astype(np.float64) for x in (ours, theirs))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def first_gradient(step, rows, micro_batches=1):
    """After one step Adam's mean is a tenth of the clipped gradient, which the update itself would hide."""
    metrics = run_step(step, rows, micro_batches)
    return metrics, {name: 10 * mean for name, mean in step.trainer.read_state()["adam_mean"].items()}
