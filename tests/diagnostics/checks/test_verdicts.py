"""Verdicts on facts recorded from an H100 (fixtures/h100), and on made-up facts for other GPUs."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from tests.diagnostics.benchmarks.made_up import GPU, gpu_query_of, workload
from tests.support import FIXTURES
from tfmp.api.check import check_machine, check_measured_step, quick_checks
from tfmp.diagnostics.benchmarks.measuring import Measurement
from tfmp.diagnostics.checks.check_step import check_observed
from tfmp.diagnostics.checks.kernel_classes import classify, time_shares
from tfmp.diagnostics.checks.probes import OpProbe, Probes
from tfmp.diagnostics.checks.profile import Kernel, Profile, dots_by_kernel, summarize
from tfmp.engines.facts import FrameworkFacts, Gpu, KernelRun, Placement
from tfmp.hardware.nvml import GpuQuery

H100 = FIXTURES / "h100"


def recorded(name, key, kind):
    return TypeAdapter(kind).validate_python(json.loads((H100 / f"{name}.json").read_text())[key])


def machine(gpu_query, probes, needs_tf32=False):
    return {check.name: check for check in check_machine(GPU, gpu_query, probes, ["fp16", "bf16"], needs_tf32)}


def troubles(checks):
    return {name: check.status for name, check in checks.items() if check.status in ("warn", "fail")}


def step(measured):
    checks = check_measured_step(measured, workload().runtime, workload().config, measured.memory_limit)
    return {check.name: check for check in checks}


def test_the_h100_passes():
    checks = machine(recorded("plain", "survey", GpuQuery), recorded("plain", "run_probes", Probes), needs_tf32=True)
    assert troubles(checks) == {}
    assert {checks[name].status for name in ("tf32", "placement fp16", "placement bf16")} == {"pass"}


@pytest.mark.parametrize(("needs_tf32", "status"), [(True, "fail"), (False, "warn")])
def test_the_tf32_override_shows_in_the_rounding_and_in_the_environment(monkeypatch, needs_tf32, status):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    checks = machine(recorded("override", "survey", GpuQuery), recorded("override", "run_probes", Probes), needs_tf32)
    assert troubles(checks) == {"variables": status, "tf32": status}
    assert "unset NVIDIA_TF32_OVERRIDE" in checks["tf32"].remedy


@pytest.mark.parametrize(("slow", "status"), [((), "pass"), ((False,), "pass"), ((False, True), "warn")])
def test_train_s_check_blames_the_gpu_for_slow_matmuls_only_if_they_are_slow_alone(slow, status):
    probes, asked = recorded("plain", "run_probes", Probes), []

    def run(*arguments):
        asked.append(alone := arguments[-1])
        return replace(probes, ops=[replace(op, flops_per_s=1e12) for op in probes.ops]) if alone in slow else probes

    processes = SimpleNamespace(gpu_query=recorded("plain", "survey", GpuQuery), run=run)
    checks = {check.name: check.status for check in quick_checks(replace(GPU, precision="bf16"), processes)}
    assert (checks["placement bf16"], asked) == (status, [False, True] if slow else [False])


def test_tf32_that_cannot_be_turned_off_fails():
    probes = recorded("plain", "run_probes", Probes)
    assert troubles(machine(gpu_query_of("H100", (9, 0)), replace(probes, tf32_off=probes.tf32_on))) == {"tf32": "fail"}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_transformer_big_uses_tensor_cores_in_every_precision_but_fp32(precision):
    measured = recorded(precision, "measure", Measurement)
    shares = time_shares(measured.profile, (9, 0))
    assert troubles(step(measured)) == {}
    assert (shares["tensor cores"] > 0.6, shares["other matmuls"] > 0) == (precision != "fp32", precision == "fp32")
    assert shares["unknown"] < 0.001


def test_fp32_that_ran_on_tensor_cores_fails():
    posing = replace(recorded("tf32", "measure", Measurement), precision="fp32", tf32=False)
    assert troubles(step(posing)) == {"tensor cores observed": "fail"}


def test_bf16_that_missed_them_is_flagged():
    slow = replace(recorded("bf16", "measure", Measurement), profile=recorded("fp32", "measure", Measurement).profile)
    assert troubles(step(slow)) == {"tensor cores observed": "warn"}


def test_one_matmul_on_the_cpu_fails_naming_op_dtype_and_device():
    measured = recorded("fp16", "measure", Measurement)
    placements = [*measured.inspection.placements, Placement("BatchMatMulV2", "float16", "CPU:0")]
    verdict = step(replace(measured, inspection=replace(measured.inspection, placements=placements)))["step placement"]
    assert (verdict.status, verdict.detail) == ("fail", "float16 BatchMatMulV2 runs on CPU:0, not on GPU:0")


def test_our_classes_agree_with_nsight_compute():
    for row in map(json.loads, (H100 / "nsight.jsonl").read_text().splitlines()):
        kind = classify(Kernel(row["name"], 1, 1, row["hlo_dot"]), (9, 0))
        assert kind != "unknown"
        assert (kind == "tensor cores") == (row["tensor_pipe_percent"] > 5), row  # other kernels read up to 1.5


def test_xla_fusions_are_classified_from_their_hlo():
    hlo = (H100 / "tf32_excerpt.hlo").read_text()
    dots = dots_by_kernel(hlo)
    assert (dots["gemm_fusion_dot_18"], dots["input_reduce_fusion_1"]) == ("tf32", "none")
    assert not any(name.startswith("custom_call") for name in dots)
    exact = hlo.replace("lhs_batch_dims", "operand_precision={highest,highest}, lhs_batch_dims")
    assert dots_by_kernel(exact)["gemm_fusion_dot_18"] == "f32"


@pytest.mark.parametrize(
    ("name", "hlo_dot", "kind"),
    [
        ("turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_nn", None, "tensor cores"),
        ("volta_fp16_s884gemm_fp16_256x128_ldg8_f2f_tn", None, "tensor cores"),
        ("volta_sgemm_128x64_nn", None, "other matmuls"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", None, "communication"),
        ("gemm_fusion_dot_3", "f16", "tensor cores"),
        ("gemm_fusion_dot_3", "tf32", "other matmuls"),
        ("gemm_fusion_dot_3", None, "unknown"),
    ],
)
def test_kernels_of_older_gpus(name, hlo_dot, kind):
    assert classify(Kernel(name, 1, 1, hlo_dot), (7, 5)) == kind


def test_idle_time_is_the_gaps_between_kernels_on_each_device():
    runs = [KernelRun("a", "GPU:0", 0, 4e9), KernelRun("b", "GPU:0", 1e9, 1e9), KernelRun("a", "GPU:0", 7e9, 1e9)]
    profile = summarize([*runs, KernelRun("b", "GPU:1", 5e9, 1e9)], "")
    assert profile == Profile([Kernel("a", 5, 2), Kernel("b", 2, 2)], idle_seconds=3)
    assert check_observed(Profile(), (9, 0), True, None).status == "warn"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_fprop_image_first_layer_f16f16_f32_f16_nhwckrsc_nhwc_hmma_k64c4r7s7_stride2x2", "tensor cores"),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchwkcrs_nchw_tilesize256x64x8_g1_ffma", "other matmuls"),
        ("void cudnn::cnn::wgrad_alg1_engine_NHWC<float, float, 128, 5, 5, 3, 3, 3, false, true>", "other matmuls"),
        ("void cudnn::engines_precompiled::nhwcToNchwKernel<float, float, float, true, false>", "memory-bound"),
        ("void LSTM_elementWise_bp1<__half, __half, float>", "memory-bound"),
        ("main_kernel", "unknown"),
    ],
)
def test_cudnn_s_kernels_as_an_h100_names_them(name, kind):
    assert classify(Kernel(name, 1, 1), (9, 0)) == kind


def older_gpu(name="Tesla V100-SXM2-16GB", capability=(7, 0), built_for=("sm_70", "compute_90"), gpu=None, **op):
    probe = replace(OpProbe("batch matmul", "fp16", "GPU:0", ["GPU:0"], 3e-4, 45e12), **op)
    framework = FrameworkFacts({"TensorFlow": "2.22"}, [Gpu(name, capability)], list(built_for))
    return machine(gpu_query_of(name, capability, **gpu or {}), Probes(framework, ops=[probe]))


@pytest.mark.parametrize("gpu", [{}, {"name": "NVIDIA GeForce RTX 2080 Ti", "capability": (7, 5)}])
def test_a_healthy_older_gpu_passes_and_skips_what_it_lacks(gpu, monkeypatch):
    monkeypatch.setenv("NVIDIA_TENSORFLOW_VERSION", "25.02")
    checks = older_gpu(**gpu)
    assert troubles(checks) == {}
    assert (checks["tf32"].status, checks["placement bf16"].status) == ("skipped", "skipped")
    assert "NGC container 25.02" in checks["versions"].detail


@pytest.mark.parametrize(
    ("fault", "name", "status", "evidence"),
    [
        ({"placed_on": ["CPU:0"]}, "placement fp16", "fail", "fp16 batch matmul ran on CPU:0"),
        ({"placed_on": []}, "placement fp16", "fail", "no device"),
        ({"failure": "no kernel"}, "placement fp16", "fail", "no kernel"),
        ({"error": float("nan")}, "placement fp16", "fail", "is wrong"),
        ({"flops_per_s": 3e12}, "placement fp16", "warn", "peak 125"),
        ({"built_for": ["sm_80", "compute_90"]}, "build", "fail", "no code for"),
        ({"built_for": ["sm_60", "compute_60"]}, "build", "warn", "must compile"),
        ({"gpu": {"processes": 2}}, "other processes", "warn", "2 other"),
        ({"gpu": {"throttling": ["thermal"]}}, "throttling", "warn", "thermal"),
        ({"name": "GTX 1080", "capability": (6, 1), "built_for": ["sm_60"]}, "gpu", "warn", "accelerates nothing"),
    ],
)
def test_each_fault_is_caught_alone_with_evidence_and_a_remedy(fault, name, status, evidence):
    checks = older_gpu(**fault)
    assert troubles(checks) == {name: status}
    assert evidence in checks[name].detail
    assert checks[name].remedy


@pytest.mark.parametrize("fault", [{"failure": "no kernel"}, {"placed_on": ["CPU:0"]}, {"built_for": ["sm_80"]}])
def test_a_remedy_names_only_installs_with_code_for_the_gpu(fault):
    def remedies(**gpu):
        return " ".join(check.remedy for check in older_gpu(**gpu, **fault).values() if check.status == "fail")

    assert "NGC" not in remedies()
    assert "nvidia-cudnn-cu12<9.11" in remedies()
    assert "NGC" in remedies(name="NVIDIA GeForce RTX 2080 Ti", capability=(7, 5))


def test_a_name_that_two_programs_use_for_unlike_work_stays_unknown():
    hlo = "HloModule one\n" + (H100 / "tf32_excerpt.hlo").read_text()
    dots = dots_by_kernel(hlo + hlo.replace("lhs_batch_dims", "operand_precision={highest,highest}, lhs_batch_dims"))
    assert ("gemm_fusion_dot_18" in dots, dots["input_reduce_fusion_1"]) == (False, "none")
