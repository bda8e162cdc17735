import os
import shlex
from pathlib import Path

import pytest
from google.protobuf import wrappers_pb2

from tfmp.engines.tensorflow.program_cache import keep_programs

ENTRY = wrappers_pb2.BytesValue(value=b"program" * 100).SerializeToString()


@pytest.fixture
def folder_for(monkeypatch, tmp_path):
    def choose(*made_by, flags="", cache=tmp_path / "a cache"):
        monkeypatch.setenv("TFMP_CACHE_DIR", str(cache))
        monkeypatch.setenv("TF_XLA_FLAGS", flags)
        keep_programs(made_by)
        chosen = dict(flag.split("=") for flag in shlex.split(os.environ["TF_XLA_FLAGS"]))
        return chosen and Path(chosen["--tf_xla_persistent_cache_directory"])

    return choose


def test_another_gpu_or_other_compiler_flags_get_another_folder(folder_for, monkeypatch):
    first = folder_for("H100")
    assert first.is_dir() and first == folder_for("H100") != folder_for("A100")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert folder_for("H100") != first


def test_the_users_own_folder_is_used(folder_for):
    assert folder_for(flags="--tf_xla_persistent_cache_directory=/theirs") == Path("/theirs")


def test_damaged_programs_and_all_but_the_newest_are_removed(folder_for):
    folder = folder_for()
    for age in range(70):
        (entry := folder / f"{age}.pb").write_bytes({0: b"", 1: ENTRY[:50]}.get(age, ENTRY))
        os.utime(entry, (1000 - age, 1000 - age))
    assert {int(entry.stem) for entry in folder_for().iterdir()} == set(range(2, 64))


def test_a_cache_that_cannot_be_written_is_left_out(folder_for, tmp_path):
    (tmp_path / "file").touch()
    assert not folder_for(cache=tmp_path / "file")
