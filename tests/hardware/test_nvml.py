import os
import time
from types import SimpleNamespace

import pynvml
import pytest

from tfmp.hardware import monitor
from tfmp.hardware.monitor import GpuMonitor, tokens_per_joule
from tfmp.hardware.nvml import GpuInfo, GpuQuery, query_gpus, visible_gpus
from tfmp.hardware.peaks import peak_flops

GPUS = [GpuInfo(index, f"GPU-{name}", "H100") for index, name in enumerate(["aa11-0", "aa22-0", "bb33-0"])]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("2,0", [2, 0]),
        ("GPU-aa22-0", [1]),
        ("GPU-bb, 1", [2, 1]),
        ("GPU-aa", []),
        ("MIG-aa11-0", []),
        ("", []),
        ("-1", []),
        ("1,-1,2", [1]),
        ("7", []),
        ("1,1", []),
    ],
)
def test_the_right_gpu_or_none_and_never_gpu_0_by_default(setting, indices):
    gpus, problem = visible_gpus(GPUS, {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting})
    assert [gpu.index for gpu in gpus] == indices
    assert bool(problem) == ("MIG" in str(setting))


def test_unlike_gpus_are_not_matched_by_number_unless_cuda_numbers_them_as_nvml_does():
    unlike = [GPUS[0], GpuInfo(1, "GPU-c", "T4")]
    assert visible_gpus(unlike, {})[0] == []
    assert visible_gpus(unlike, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})[0] == unlike


def test_peaks_are_known_by_gpu_and_never_assumed():
    assert peak_flops("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert peak_flops("NVIDIA A100-SXM4-40GB", "tf32") == 156e12
    unknown = [("NVIDIA RTX A4000", "fp16"), ("NVIDIA A100 MIG 1g.5gb", "fp16"), ("Tesla V100-SXM2-16GB", "tf32")]
    assert [peak_flops(*case) for case in unknown] == [None] * 3


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA B200", "fp8", 4500),
        ("NVIDIA GeForce RTX 5090", "bf16", 209.5),
        ("NVIDIA GH200 480GB", "bf16", 989),
        ("NVIDIA RTX A6000", "bf16", 154.8),
        ("NVIDIA L40", "bf16", 181),
        ("NVIDIA L40S", "bf16", 362),
        ("NVIDIA A10G", "bf16", 70),
        ("NVIDIA A10", "bf16", 125),
        ("Tesla V100S-PCIE-32GB", "fp16", 130),
    ],
)
def test_gpus_with_like_names_have_their_own_peaks(name, precision, teraflops):
    assert peak_flops(name, precision) == teraflops * 1e12


@pytest.mark.parametrize(("setting", "indices"), [(None, [1, 2]), ("1", [2])])
def test_a_gpu_that_nvml_may_not_read_hides_no_other(monkeypatch, setting, indices):
    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    for name in dir(pynvml):
        if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            monkeypatch.setattr(pynvml, name, unsupported)
    for name, answer in {"Init": lambda: None, "DeviceGetCount": lambda: 3, "DeviceGetHandleByIndex": handle}.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": setting} if setting else {})
    gpu_query = query_gpus()
    assert ([gpu.index for gpu in gpu_query.gpus], gpu_query.problem) == (indices, None)


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


ANSWERS = {
    "nvmlDeviceGetUtilizationRates": ("utilization", SimpleNamespace(gpu=90)),
    "nvmlDeviceGetMemoryInfo": ("memory_used", SimpleNamespace(used=2**30)),
    "nvmlDeviceGetPowerUsage": ("power_watts", 500_000),
    "nvmlDeviceGetCurrentClocksEventReasons": ("throttling", 0x41),
    "nvmlDeviceGetComputeRunningProcesses": ("other_processes", ["us", "another"]),
}


@pytest.mark.parametrize("broken", [None, *ANSWERS])
def test_one_unsupported_query_gives_one_null_and_one_warning(monkeypatch, capsys, broken):
    asked = set()
    for name, (_, answer) in ANSWERS.items():
        monkeypatch.setattr(pynvml, name, unsupported if name == broken else lambda h, a=answer: asked.add(h) or a)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlGpmQueryDeviceSupport", unsupported)
    monkeypatch.setattr(monitor, "_SAMPLE_SECONDS", 0.001)
    watcher = GpuMonitor(GpuQuery([GPUS[2], GPUS[0]], 3), 1)
    time.sleep(0.02)
    watcher.read()
    (reading,) = watcher.read()
    watcher.close()

    expected = {"utilization": 0.9, "memory_used": 2**30, "power_watts": 500, "throttling": ["thermal"]}
    expected |= {"other_processes": 1, "tensor_activity": None} | ({ANSWERS[broken][0]: None} if broken else {})
    assert {key: getattr(reading, key) for key in expected} == expected
    assert asked == {2}
    assert capsys.readouterr().err.count("warning") == bool(broken)
    assert tokens_per_joule(1000, [reading]) == (2 if reading.power_watts else None)


def test_with_no_nvml_there_is_one_warning_and_no_reading(monkeypatch, capsys):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    watcher = GpuMonitor(query_gpus(), 1)
    assert [watcher.read(), watcher.read()] == [None, None]
    assert capsys.readouterr().err.count("NVML is unavailable") == 1
