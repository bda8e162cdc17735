"""Saves that come faster than a disk takes them."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from tfmp.checkpoints import writer
from tfmp.errors import InputError


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(is_free=threading.Event(), written=[], fails_at=None, held=[])

    def write(step, *_):
        assert disk.is_free.wait(30)
        if step == disk.fails_at:
            raise InputError("full")
        disk.written.append(step)

    monkeypatch.setattr(writer, "write_checkpoint", write)
    checkpoints = writer.CheckpointWriter(SimpleNamespace(step_folder=int, prune=lambda *_: None), keep=2)

    def read_state():
        disk.held.append(weakref.ref(weight := np.zeros(100)))
        return {"weights": {"w": weight}}

    def save(step, best, is_scheduled=False):
        progress = SimpleNamespace(step=step, selection=SimpleNamespace(best_step=best))
        checkpoints.save(SimpleNamespace(progress=progress, is_scheduled=is_scheduled), read_state, lambda _: None)

    disk.save, disk.wait = save, checkpoints.wait
    yield disk
    disk.is_free.set()
    checkpoints.wait()  # or a write that is left would reach the next test's disk


def test_new_bests_wait_for_no_write_and_the_host_holds_two_at_most(disk):
    for step in range(1, 7):
        disk.save(step, best=step)
        assert sum(state() is not None for state in disk.held) <= 2
    assert disk.written == []
    disk.is_free.set()
    disk.wait()
    assert disk.written == [1, 6]


@pytest.mark.parametrize(("is_scheduled", "best"), [(True, 3), (False, 2)], ids=["scheduled", "still the best"])
def test_a_checkpoint_that_is_to_be_kept_never_gives_way(disk, is_scheduled, best):
    disk.save(1, best=1)
    disk.save(2, best=2, is_scheduled=is_scheduled)
    threading.Timer(0.1, disk.is_free.set).start()
    disk.save(3, best=best)
    assert 1 in disk.written
    disk.wait()
    assert disk.written == [1, 2, 3]


def test_a_large_state_is_never_held_twice(disk, monkeypatch):
    monkeypatch.setattr(writer, "_LARGEST_HELD_TWICE", 100)
    disk.save(1, best=1)
    threading.Timer(0.1, disk.is_free.set).start()
    disk.save(2, best=2)
    assert 1 in disk.written


def test_nothing_is_written_behind_a_failed_write(disk):
    disk.fails_at = 1
    disk.save(1, best=1)
    disk.save(2, best=1, is_scheduled=True)
    disk.is_free.set()
    for _ in range(2):
        with pytest.raises(InputError, match="full"):
            disk.wait()
    assert disk.written == []
