"""What both engines must do with a training step."""

import numpy as np
import pytest
from keras import ops

from tests.steps import (
    VOCABULARY,
    batch_of,
    first_gradient,
    flat,
    flops,
    make_program,
    make_step,
    relative_error,
    run_step,
    some_rows,
    stage,
    with_program,
)
from tests.support import LSTM
from tfmp.engines.base import WORKING_COPIES
from tfmp.errors import OutOfMemoryError
from tfmp.kernels.reference import ReferenceKernels
from tfmp.training.program import TrainingProgram

pytestmark = pytest.mark.engine
CLIPPED = "optimizer.clip_norm=0.01"


@pytest.fixture(scope="module")
def whole(engine):
    return first_gradient(make_step(engine, CLIPPED), some_rows())


@pytest.mark.parametrize(
    ("replicas", "micro_batches", "xla"), [(1, 4, False), (2, 1, False), (2, 2, False), (2, 2, True)], ids=str
)
def test_any_split_gives_the_same_loss_and_clipped_update(make_engine, whole, replicas, micro_batches, xla):
    """The parts hold 16, 15, 3 and no tokens, and dropout is on."""
    step = make_step(make_engine(replicas=replicas, xla=xla), CLIPPED)
    metrics, gradient = first_gradient(step, some_rows(), micro_batches)
    assert metrics.loss == pytest.approx(whole[0].loss, rel=1e-5)
    assert metrics.grad_norm == pytest.approx(whole[0].grad_norm, rel=1e-5)
    assert relative_error(gradient, whole[1]) < 1e-5
    assert np.linalg.norm(flat(gradient)) == pytest.approx(0.01, rel=1e-4)
    weights = [flat(step.engine.fetch(step.trainer.group("weights", replica))) for replica in range(replicas)]
    assert np.array_equal(weights[0], weights[-1])


@pytest.mark.parametrize(
    ("precision", "scale", "replicas"), [("fp16", 1, 1), ("fp16", 1024, 2), ("bf16", 1, 1)], ids=str
)
def test_16_bit_gradients_agree_with_fp32_at_any_scale(make_engine, whole, precision, scale, replicas):
    step = make_step(make_engine(precision, replicas), CLIPPED, f"optimizer.loss_scale={scale}")
    metrics, gradient = first_gradient(step, some_rows())
    assert metrics.is_finite
    assert metrics.loss_scale == scale
    assert metrics.loss == pytest.approx(whole[0].loss, rel=0.01)
    assert metrics.grad_norm == pytest.approx(whole[0].grad_norm, rel=0.02)
    assert 1e-5 < relative_error(gradient, whole[1]) < (0.04 if precision == "fp16" else 0.1)
    assert all(array.dtype == np.float32 for array in step.trainer.read_state()["weights"].values())


def test_working_copies_follow_the_weights_and_are_rebuilt_rather_than_stored(make_engine):
    step = make_step(make_engine("fp16"))
    run_step(step, some_rows())
    stored = step.trainer.read_state()
    assert WORKING_COPIES not in stored
    wanted = {name: weight.astype(np.float16) for name, weight in stored["weights"].items() if weight.ndim > 1}
    for trainer in (step.trainer, make_step(step.engine, stored=stored).trainer):
        assert np.array_equal(flat(step.engine.fetch(trainer.group(WORKING_COPIES))), flat(wanted))


class OverflowsOnMarkedRows(TrainingProgram):
    def loss(self, weights, state, rows, scalars):
        return super().loss(weights, state, rows, scalars)[0] * ops.where(rows[0, 6, 0] == 7, np.inf, 1.0), {}


def test_an_overflow_on_one_replica_skips_the_step_on_all(make_engine):
    """Muon leaves some weights to AdamW, so this covers both."""
    step = make_step(make_engine("fp16", replicas=2), "optimizer.ema_decay=0.9", "optimizer.name=muon")
    with_program(step, OverflowsOnMarkedRows)
    only_padding_on_replica_1 = some_rows()
    only_padding_on_replica_1[2:] = 0
    assert run_step(step, only_padding_on_replica_1).is_finite
    before = step.trainer.read_state()

    marked = some_rows()
    marked[2, 6] = 7
    assert not run_step(step, marked).is_finite
    for replica in range(2):
        for group in ("weights", "adam_mean", "adam_square", "muon_momentum", "ema"):
            assert np.array_equal(flat(step.engine.fetch(step.trainer.group(group, replica))), flat(before[group]))
        scalars = step.engine.fetch(step.trainer.group("scalars", replica))
        assert (scalars["backoff.scale"], scalars["updates"]) == (2**13, 1)
    assert step.trainer.compilations() == 1


def test_an_embedding_s_gradient_is_dense_before_it_is_summed(make_engine, backend, monkeypatch):
    """A sparse one would grow with every replica, and summing it makes it dense, so look before the sum."""
    if backend == "jax":
        pytest.skip("JAX has no sparse gradients")
    from tfmp.engines.tensorflow.trainer import TensorFlowTrainer

    kinds, differentiate = set(), TensorFlowTrainer._sums

    def watched(self, *arguments):
        gradients = differentiate(self, *arguments)
        kinds.update(type(gradient).__name__ for gradient in gradients.values())
        return gradients

    monkeypatch.setattr(TensorFlowTrainer, "_sums", watched)
    run_step(make_step(make_engine(), "model.tie_embeddings=none"), some_rows())
    assert kinds and "IndexedSlices" not in kinds


@pytest.mark.slow
def test_the_lstm_trains_through_xla_with_accumulation_and_recomputing(make_engine, engine):
    _, expected = first_gradient(make_step(engine, *LSTM), some_rows())
    _, gradient = first_gradient(
        make_step(make_engine("bf16", xla=True), *LSTM, "train.recompute=true"), some_rows(), micro_batches=2
    )
    assert relative_error(gradient, expected) < 0.05


@pytest.mark.parametrize(("replicas", "micro_batches", "xla"), [(1, 2, True), (2, 1, False)], ids=str)
def test_inspection_finds_every_matmul_and_its_device(make_engine, replicas, micro_batches, xla):
    step = make_step(make_engine("bf16", replicas, xla))
    rows = some_rows()
    inspection = step.trainer.inspect(stage(step, rows, micro_batches))
    assert {placement.device for placement in inspection.placements} == {f"CPU:{n}" for n in range(replicas)}
    assert {matmul.dtype for matmul in inspection.matmuls} == {"bfloat16"}
    slots = rows.shape[0] * rows.shape[2]
    vocabulary_padding = 3 * 2 * 32 * (128 - VOCABULARY.target_size) * slots
    assert sum(matmul.flops for matmul in inspection.matmuls) == flops(step, slots) + vocabulary_padding


def test_only_running_out_of_memory_is_called_so(engine):
    with pytest.raises(OutOfMemoryError, match="Lower it"), engine.explaining_memory_errors("Lower it."):
        engine.fetch(engine.compile(lambda x: ops.repeat(x, 2**22, axis=1) + x)(engine.put(np.ones((2**24, 1), "f"))))
    with pytest.raises(ZeroDivisionError), engine.explaining_memory_errors("Lower it."):
        engine.compile(lambda x: x * (1 // 0))(engine.put(np.ones(1, "f")))


@pytest.mark.slow("tensorflow")
def test_recomputing_gives_the_same_gradient_for_more_matmuls(engine, whole):
    step = make_step(engine, CLIPPED, "train.recompute=true")
    assert relative_error(first_gradient(step, some_rows())[1], whole[1]) < 1e-5
    inspection = step.trainer.inspect(stage(step, some_rows()))
    assert sum(matmul.flops for matmul in inspection.matmuls) > 1.1 * flops(step, 64)


@pytest.mark.parametrize(("tokens", "is_tuned"), [(4096, False), (8192, True)])
def test_the_shape_decides_the_compiler_options_even_when_the_batch_is_auto(tokens, is_tuned):
    kernels = ReferenceKernels()
    kernels.leans_on_xla_fusion = False
    program = make_program("bf16", "train.batch_tokens=auto", "train.effective_batch_tokens=8192", kernels=kernels)
    options = program.compiler_options([(1, tokens // 16, 7, 16)])
    assert ("xla_gpu_autotune_level" not in options) == is_tuned


def test_the_hlo_of_several_replicas_has_the_gradient_and_the_update(make_engine):
    step = make_step(make_engine("bf16", replicas=2, xla=True), "train.reduce_in_16_bits=true")
    hlo = step.trainer.optimized_hlo(stage(step, some_rows()))
    assert " dot(" in hlo
    assert " is-finite(" in hlo


@pytest.mark.slow("jax")
def test_xla_knows_how_many_micro_batches_there_are_so_the_host_need_not_ask(make_engine):
    step = make_step(make_engine(xla=True))
    assert '"known_trip_count":{"n":"4"}' in step.trainer.optimized_hlo(stage(step, some_rows(), micro_batches=4))


@pytest.mark.slow("jax")
def test_batches_that_are_staged_together_each_give_their_own_step(make_engine):
    together, singly = (make_step(make_engine(replicas=2)) for _ in range(2))
    batches = [some_rows(seed) for seed in range(3)]
    made = [batch_of(together, rows, number=number) for number, rows in enumerate(batches, 1)]
    send = together.trainer.pack([(batch.stacks, batch.scalars) for batch in made])
    losses = [together.engine.fetch(together.trainer.step(staged))[0] for staged in send()]
    assert losses == [run_step(singly, rows, number=number).loss for number, rows in enumerate(batches, 1)]
