from dataclasses import replace

import pytest

from tests.steps import make_step
from tests.support import TINY, tiny_arguments
from tfmp.cli.main import build_parser
from tfmp.cli.options import config_from
from tfmp.config import load_config
from tfmp.engines import choosing
from tfmp.engines.choosing import choose_runtime
from tfmp.errors import TfmpError
from tfmp.hardware import nvml
from tfmp.hardware.nvml import GpuInfo, GpuQuery
from tfmp.training.metrics.summary import describe_step

pytestmark = pytest.mark.framework
V100, H100 = (
    GpuQuery([GpuInfo(0, "GPU-a", name, version)], 1) for name, version in (("V100", (7, 0)), ("H100", (9, 0)))
)
NONE = GpuQuery()


def choose(gpu_query, mixed=False, **flags):
    return choose_runtime(load_config([], flags=flags), mixed, gpu_query)[0]


@pytest.mark.parametrize(
    ("gpu_query", "mixed", "flags", "expected"),
    [
        (H100, False, {}, ("gpu", "fp32", False, True)),
        (H100, False, {"tf32": True}, ("gpu", "tf32", True, True)),
        (H100, True, {}, ("gpu", "bf16", True, True)),
        (H100, True, {"precision": "fp16", "tf32": False}, ("gpu", "fp16", False, True)),
        (H100, True, {"precision": "fp8"}, ("gpu", "fp8", True, True)),
        (V100, True, {}, ("gpu", "fp16", True, True)),
        (NONE, False, {}, ("cpu", "fp32", False, False)),
        (NONE, True, {"device": "cpu"}, ("cpu", "bf16", True, False)),
    ],
)
def test_what_is_chosen(gpu_query, mixed, flags, expected):
    runtime = choose(gpu_query, mixed, **flags)
    assert (runtime.device, runtime.precision, runtime.tf32, runtime.xla) == expected


@pytest.mark.parametrize(("xla", "expected"), [(None, (True, False)), (False, (False, False)), (True, (True, True))])
def test_on_a_cpu_xla_is_for_training_alone_unless_set(xla, expected):
    runtime = choose_runtime(load_config([]).model_copy(update={"xla": xla}), False, NONE)[0]
    assert (runtime.trains_with_xla, runtime.xla) == expected


@pytest.mark.parametrize(
    ("gpu_query", "flags", "code", "reason"),
    [
        (NONE, {"precision": "tf32"}, 3, "--device cpu"),
        (NONE, {"num_gpus": 2}, 3, "--device cpu"),
        (NONE, {"num_gpus": "all"}, 3, "--num_gpus all needs a GPU"),
        (GpuQuery(installed=4), {"device": "gpu"}, 3, "hides all 4"),
        (V100, {"precision": "bf16"}, 3, "compute capability 8.0"),
        (V100, {"precision": "fp8", "backend": "jax"}, 3, "compute capability 8.9"),
        (H100, {"precision": "fp8", "device": "cpu"}, 2, "--precision bf16"),
        (H100, {"num_gpus": 2}, 3, "1 GPU(s) are visible"),
    ],
)
def test_nothing_falls_back(gpu_query, flags, code, reason):
    with pytest.raises(TfmpError) as refusal:
        choose(gpu_query, **flags)
    assert (refusal.value.exit_code, reason in str(refusal.value)) == (code, True)


def test_all_takes_every_visible_gpu_and_the_precision_of_the_oldest():
    runtime = choose(GpuQuery(H100.gpus * 2 + V100.gpus, 8), mixed=True, num_gpus="all")
    assert (runtime.replicas, runtime.precision) == (3, "fp16")
    assert choose(H100, device="cpu", num_gpus="all").replicas == 1
    assert (
        config_from(build_parser().parse_args(["train", "--config", str(TINY), "--num_gpus", "all"])).num_gpus == "all"
    )


@pytest.mark.parametrize(
    ("replicas", "lines"), [(1, ["Idle:      3 of the 4 visible GPUs; --num_gpus all uses them"]), (4, [])]
)
def test_one_line_names_the_gpus_left_idle(engine, monkeypatch, replicas, lines):
    step = make_step(engine)
    monkeypatch.setattr(engine, "runtime", replace(engine.runtime, device="gpu", replicas=replicas))
    assert [line for line in describe_step(step, GpuQuery(H100.gpus * 4, 8), "") if "num_gpus" in line] == lines


def test_cuda_is_asked_where_nvml_cannot_say(monkeypatch):
    monkeypatch.setattr(choosing, "cuda_capabilities", lambda: [(8, 0)])
    assert choose(GpuQuery(problem="MIG"), mixed=True).device == "gpu"


def test_mixed_precision_with_no_gpu_exits_3_before_any_data_is_touched(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(nvml, "query_gpus", GpuQuery)
    arguments = tiny_arguments(tmp_path / "run", "device=auto", "data.train=[{source: absent, target: absent}]")
    assert "--device cpu" in cli.refused("train", *arguments, "--mixed_precision", code=3)
    assert not (tmp_path / "run").exists()


def test_mixed_precision_conflicts_with_an_explicit_fp32(cli):
    assert "conflicts" in cli.refused("train", "--config", TINY, "--mixed_precision", "--precision", "fp32")


def test_a_gpu_that_the_framework_lacks_exits_3_and_blames_cuda(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(nvml, "query_gpus", lambda: H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = tiny_arguments(tmp_path / "run", "device=auto", "data.train=[{source: absent, target: absent}]")
    message = cli.refused("train", *arguments, code=3)
    assert "NVML sees H100" in message
    assert "CUDA libraries" in message


def test_translating_in_fp8_says_that_it_runs_in_bf16(cli, trained_run, tmp_path):
    (tmp_path / "in").write_text("We will buy two books.\n")
    log = cli.ok(
        "translate", "--model_dir", trained_run, "--input", tmp_path / "in", "--precision", "fp8", "--device", "cpu"
    ).err
    assert "fp8 is for training only" in log
    assert ", in bf16 with" in log
