"""`train.shard_optimizer`, on two replicas of one process. tests/training/test_distributed.py has two workers."""

import numpy as np
import pytest

from tests.steps import make_step, relative_error, run_step, some_rows
from tfmp.engines.base import SHARDED

pytestmark = pytest.mark.engine
SHARDS = "train.shard_optimizer=true"
ODD = ("model.hidden_size=6", "model.ffn_size=7", "model.activation=gelu")  # so that a bias does not halve
MUON = ("optimizer.name=muon", "optimizer.ema_decay=0.9", "optimizer.weight_decay=0.1")


def three_steps(step, first=1):
    return [run_step(step, some_rows(number), number=number).loss for number in range(first, first + 3)]


@pytest.mark.parametrize("settings", [(), pytest.param(MUON, marks=pytest.mark.slow)], ids=["adamw", "muon"])
def test_the_losses_and_the_checkpoint_are_the_same_and_each_replica_holds_half(make_engine, settings):
    plain, sharded = (make_step(make_engine(replicas=2), *ODD, *settings, *more) for more in ((), (SHARDS,)))
    assert three_steps(sharded) == pytest.approx(three_steps(plain), rel=1e-6)
    ours, theirs = sharded.read_state(), plain.read_state()
    assert ours.keys() == theirs.keys()
    assert all(relative_error(ours[group], theirs[group]) < 1e-4 for group in theirs)
    moments = [x for group in theirs.keys() - {"weights", "ema", "scalars"} for x in theirs[group].values()]
    held = [sharded.trainer.group(SHARDED, replica) for replica in range(2)]
    for shards in held:
        assert sum(np.size(x) for x in shards.values()) == 1 + sum(-(-x.size // 2) for x in moments)
    assert relative_error(*held) > 0.1
    with pytest.raises(KeyError):
        sharded.trainer.group("adam_mean")


@pytest.mark.slow
def test_a_checkpoint_goes_on_with_another_number_of_replicas(make_engine):
    two = make_step(make_engine(replicas=2), *ODD, SHARDS)
    three_steps(two)
    one = make_step(make_engine(), *ODD, SHARDS, stored=two.read_state())
    assert three_steps(one, 4) == pytest.approx(three_steps(two, 4), rel=1e-5)
    again = make_step(make_engine(replicas=2), *ODD, SHARDS, stored=one.read_state())
    assert three_steps(again, 7) == pytest.approx(three_steps(two, 7), rel=1e-5)


@pytest.mark.slow
def test_an_overflow_changes_no_share(make_engine):
    step = make_step(make_engine("fp16", replicas=2, xla=True), SHARDS, "optimizer.loss_scale=1e9")
    before = step.read_state()
    assert not run_step(step, some_rows()).is_finite
    np.testing.assert_equal(step.read_state(), before)
