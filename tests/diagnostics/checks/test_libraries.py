"""A driver or a cuDNN that cannot work with the GPU fails `build` before any framework meets it."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.diagnostics.benchmarks.made_up import GPU, gpu_query_of
from tests.support import tiny_config
from tfmp.api import check as checking
from tfmp.api.startup import TrainOptions
from tfmp.api.train_seq2seq import Seq2SeqStartup
from tfmp.distributed.process_group import ProcessGroup
from tfmp.errors import CrashError, HardwareError
from tfmp.hardware import driver, nvml
from tfmp.hardware.cudnn import Cudnn, installed_cudnn

V100, P100, T4, A100, H100 = (7, 0), (6, 0), (7, 5), (8, 0), (9, 0)
NEW_CUDNN = Cudnn((9, 29), "libcudnn.so.9", True)


@pytest.fixture
def faults(monkeypatch):
    def find(capability, backend="tensorflow", cudnn=NEW_CUDNN, driver_cuda="12.5", loaded_driver=None):
        monkeypatch.setattr(checking, "installed_cudnn", lambda _: cudnn)
        monkeypatch.setattr(driver, "cuda_driver_version", lambda: loaded_driver)
        gpu_query = replace(gpu_query_of("GPU", capability), driver_cuda=driver_cuda)
        return checking.library_faults(replace(GPU, backend=backend), gpu_query)

    return find


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
@pytest.mark.parametrize("gpu", [V100, P100])
def test_an_old_gpu_with_a_new_cudnn_fails_with_the_command_that_mends_it(faults, backend, gpu):
    (verdict,) = faults(gpu, backend, replace(NEW_CUDNN, release=(9, 11)))
    assert (verdict.name, verdict.status, "cuDNN 9.11" in verdict.detail) == ("build", "fail", True)
    assert verdict.remedy == f"Run `{sys.executable} -m pip install 'nvidia-cudnn-cu12<9.11'`."
    assert faults(gpu, backend, replace(NEW_CUDNN, release=(9, 10))) == faults(T4, backend) == []


def test_a_cudnn_that_pip_cannot_replace_has_to_go(faults):
    (verdict,) = faults(V100, "jax", replace(NEW_CUDNN, is_pips_for_cuda_12=False))
    assert "LD_LIBRARY_PATH" in verdict.remedy and "'.[jax-cuda]' 'nvidia-cudnn-cu12<9.11'" in verdict.remedy


@pytest.mark.parametrize(
    ("gpu", "backend", "driver_cuda", "remedy"),
    [
        (H100, "tensorflow", "12.4", "Upgrade the NVIDIA driver to 555 or newer, or use --backend jax"),
        (H100, "tensorflow", "11.8", "Upgrade the NVIDIA driver to 555 or newer."),
        (A100, "jax", "11.8", "Upgrade the NVIDIA driver to 525 or newer."),
        (H100, "tensorflow", "12.5", None),
        (H100, "tensorflow", None, None),
        (H100, "jax", "12.2", None),
        (A100, "tensorflow", "12.2", None),
    ],
)
def test_a_driver_fails_only_where_it_is_too_old(faults, gpu, backend, driver_cuda, remedy):
    found = faults(gpu, backend, driver_cuda=driver_cuda)
    assert [verdict.remedy.startswith(remedy) for verdict in found] == [True] * bool(remedy)


def test_a_containers_compatibility_driver_counts(faults):
    assert faults(H100, driver_cuda="12.2", loaded_driver=(12, 5)) == []


def crashing(gpu_query, error):
    def run(*_):
        raise error

    return SimpleNamespace(gpu_query=gpu_query, run=run)


def test_check_and_train_give_that_verdict_without_starting_a_framework(monkeypatch):
    monkeypatch.setattr(checking, "installed_cudnn", lambda _: NEW_CUDNN)
    monkeypatch.setattr(nvml, "query_gpus", lambda: gpu_query_of("V100", V100))
    monkeypatch.setattr(checking.SideBySide, "run", lambda *_: pytest.fail("a process was started"))
    report = checking.check_config(tiny_config("device=gpu"), True, True)
    assert [(check.name, check.status) for check in report.checks] == [("build", "fail")]
    with pytest.raises(HardwareError, match="nvidia-cudnn-cu12<9"):
        Seq2SeqStartup(
            tiny_config(), TrainOptions(), GPU, crashing(nvml.query_gpus(), AssertionError()), ProcessGroup()
        )


@pytest.mark.parametrize("kind", [CrashError, RuntimeError])
def test_probes_that_crash_are_a_verdict_with_a_remedy(kind):
    processes = crashing(gpu_query_of("T4", T4), kind("It ended.\nnoise\nno kernel image"))
    for (verdict,) in (checking.quick_checks(GPU, processes), checking.machine_checks(GPU, processes, False)):
        assert verdict.status == "fail" and verdict.detail.endswith("It ended. no kernel image")
        assert "pip install" in verdict.remedy


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_cudnn_is_the_one_that_each_engine_would_load(tmp_path, monkeypatch):
    for folder, number in (("site/nvidia/cudnn/lib", 91002), ("system", 92900)):
        (tmp_path / folder).mkdir(parents=True)
        command = ["cc", "-shared", "-xc", "-o", tmp_path / folder / "libcudnn.so.9", "-"]
        subprocess.run(command, input=f"long cudnnGetVersion(void) {{ return {number}; }}", text=True, check=True)
    (tmp_path / "site/nvidia_cudnn_cu12-9.10.2.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path / 'system'}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    found = [installed_cudnn(backend) for backend in ("jax", "tensorflow")]
    assert [(cudnn.release, cudnn.is_pips_for_cuda_12) for cudnn in found] == [((9, 10), True), ((9, 29), False)]
