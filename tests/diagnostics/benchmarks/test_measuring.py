"""The baseline, autotune and the benchmark's advice, on made-up measurements."""

import os
from dataclasses import replace

import pytest

from tests.diagnostics.benchmarks.made_up import GIB, GPU, big_workload, gpu_query_of, measurement, workload
from tfmp.config import load_config
from tfmp.data.stream import BatchShape
from tfmp.data.tokenizer import Vocabulary
from tfmp.diagnostics.benchmarks.autotune import Tuning
from tfmp.diagnostics.benchmarks.baseline import Baseline
from tfmp.diagnostics.benchmarks.memory import predicted_peak
from tfmp.diagnostics.benchmarks.precisions import compare, tuned_alike
from tfmp.diagnostics.benchmarks.recommending import recommend
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.errors import HardwareError, OutOfMemoryError
from tfmp.processes import side_by_side
from tfmp.processes.side_by_side import SideBySide

SMALL_GPU = gpu_query_of("RTX 2080 Ti", (7, 5))
LARGE_GPU = gpu_query_of("H100", (9, 0), memory=79 * GIB)
AUTO = ("train.batch_tokens=auto", "train.effective_batch_tokens=32768")


@pytest.fixture
def child(monkeypatch, tmp_path):
    """Stands in for the measuring process, and lists the workloads that it was given."""
    monkeypatch.setenv("TFMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))

    def answer_with(answer):
        asked = []
        monkeypatch.setattr(
            side_by_side, "run_in_child", lambda _, work, *__, **___: asked.append(work) or answer(work)
        )
        return asked

    return answer_with


def fp32_baseline(work, gpu_query):
    with SideBySide(GPU, gpu_query) as processes:
        return Baseline(work, processes).result(work.shape)


def tuned(work, gpu_query, memo=None):
    with SideBySide(GPU, gpu_query) as processes:
        return Tuning(work, processes, memo).result()


def sizes_of(asked):
    return sorted({work.shape.batch_tokens for work in asked}, reverse=True)


def test_the_baseline_is_true_fp32_and_cached_under_what_affects_it(child, monkeypatch):
    asked = child(measurement)
    assert not fp32_baseline(workload(), SMALL_GPU)["cached"]
    assert (asked[0].runtime.precision, asked[0].runtime.tf32, asked[0].shape) == ("fp32", False, workload().shape)
    assert fp32_baseline(workload("optimizer.learning_rate=1").with_precision("bf16"), SMALL_GPU)["cached"]
    for change in ("model.dropout=0", "train.batch_tokens=512", "train.effective_batch_tokens=512"):
        assert not fp32_baseline(workload(change), SMALL_GPU)["cached"]
    assert not fp32_baseline(workload(), gpu_query_of("V100", (7, 0)))["cached"]
    monkeypatch.setenv("XLA_FLAGS", "--something")
    assert not fp32_baseline(workload(), SMALL_GPU)["cached"]


def test_the_baseline_sums_in_fp32_whatever_the_run_does(child):
    asked = child(measurement)
    fp32_baseline(workload("train.reduce_in_16_bits=true"), SMALL_GPU)
    assert not asked[0].config.train.reduce_in_16_bits


def test_a_choice_is_not_remembered_across_kinds_of_sum(child, tmp_path):
    asked = child(measurement)
    for halved in (False, True):
        tuned(workload(*AUTO, f"train.reduce_in_16_bits={halved}"), SMALL_GPU, tmp_path / "memo")
    assert {work.config.train.reduce_in_16_bits for work in asked} == {False, True}


@pytest.mark.parametrize("sharing", [{"processes": 1}, {"memory_used": 60 * GIB}, "meanwhile"], ids=str)
def test_a_batch_that_was_tuned_on_a_shared_gpu_is_tuned_again_on_a_free_one(child, tmp_path, sharing):
    gpu = LARGE_GPU.gpus[0] if sharing == "meanwhile" else replace(LARGE_GPU.gpus[0], **sharing)
    child(lambda work: measurement(work, was_alone=sharing != "meanwhile"))
    tuned(workload(*AUTO), replace(LARGE_GPU, gpus=[gpu]), tmp_path / "memo")
    for is_tuned in (True, False):
        asked = child(measurement)
        tuned(workload(*AUTO), LARGE_GPU, tmp_path / "memo")
        assert bool(asked) == is_tuned


def test_a_baseline_from_a_shared_gpu_is_never_cached(child, capsys):
    asked = child(lambda work: measurement(work, was_alone=False))
    fp32_baseline(workload(), SMALL_GPU)
    fp32_baseline(workload(), SMALL_GPU)
    assert len(asked) == 2
    assert "shared" in capsys.readouterr().err


def test_a_baseline_that_was_really_tf32_is_refused(child):
    child(lambda work: measurement(work, tf32=True))
    with pytest.raises(HardwareError, match="TF32"):
        fp32_baseline(workload(), SMALL_GPU)


def gpu_holding(most_tokens, seconds=lambda tokens: 1 + 1000 / tokens):
    def answer(work):
        tokens = work.shape.batch_tokens
        if tokens > most_tokens:
            raise OutOfMemoryError("full")
        return measurement(work, seconds(tokens), peak_memory=int(10.5 * GIB * tokens / most_tokens))

    return answer


def test_fp32_that_does_not_fit_runs_the_same_update_in_smaller_parts(child, capsys):
    asked = child(gpu_holding(64))
    assert fp32_baseline(workload(), SMALL_GPU)["batch_tokens"] == 64
    assert {work.shape.total_tokens for work in asked} == {256}
    assert "in micro-batches of 64" in capsys.readouterr().err


def test_autotune_leaves_a_margin_where_the_prediction_was_low_and_remembers(child, tmp_path):
    asked = child(gpu_holding(8192))
    assert tuned(workload(*AUTO), SMALL_GPU, tmp_path / "memo").shape == BatchShape(8, 1, 128, 32)
    assert sizes_of(asked) == [32768, 16384, 8192, 4096, 2048]
    asked.clear()
    assert (tuned(workload(*AUTO), SMALL_GPU, tmp_path / "memo").shape, asked) == (BatchShape(8, 1, 128, 32), [])


@pytest.mark.parametrize(
    ("gib", "is_fused", "chosen", "tried", "in_fp32"),
    [
        (11, True, 8192, [8192], [2048]),
        (32, True, 32768, [32768], [16384]),
        (79, True, 32768, [], [16384]),
        (79, False, 32768, [32768, 16384], [16384]),
    ],
)
def test_only_what_may_fit_and_is_not_sure_to_is_tried(child, gib, is_fused, chosen, tried, in_fp32):
    asked = child(lambda work: measurement(work, peak_memory=predicted_peak(work)))
    gpu = gpu_query_of("H100", (9, 0), memory=gib * GIB)
    assert tuned(big_workload(is_fused=is_fused), gpu).shape.batch_tokens == chosen
    assert sizes_of(asked) == tried
    asked.clear()
    fp32_baseline(big_workload(), gpu)
    assert sizes_of(asked) == in_fp32


@pytest.mark.parametrize(
    ("tokens", "update", "precision", "gib_on_an_h100"),
    [
        (32768, 32768, "bf16", 18.8),
        (16384, 32768, "bf16", 11.6),
        (16384, 16384, "bf16", 10.8),
        (4096, 4096, "bf16", 4.7),
        (16384, 16384, "fp8", 9.6),
        (16384, 16384, "fp32", 26.5),
    ],
)
def test_the_prediction_is_near_what_was_measured(tokens, update, precision, gib_on_an_h100):
    sizes = (f"train.batch_tokens={tokens}", f"train.effective_batch_tokens={update}")
    work = big_workload(*sizes, precision=precision, is_fused=precision != "fp32")
    assert predicted_peak(work) / GIB == pytest.approx(gib_on_an_h100, rel=0.1)


def test_the_prediction_counts_both_passes_of_r_drop():
    config = load_config(["multi30k_quick.yml"])
    work = Workload.of(config, GPU.with_precision("bf16"), Vocabulary(8000, 8000, 1), None)
    assert predicted_peak(replace(work, kernels=big_workload().kernels)) / GIB == pytest.approx(2.1, rel=0.1)


@pytest.mark.parametrize(("rdrop_weight", "largest"), [(0, 4096), (1, 2048)])
def test_a_cpu_is_not_probed_past_its_limit(rdrop_weight, largest):
    work = replace(big_workload(f"train.rdrop_weight={rdrop_weight}"), runtime=replace(GPU, device="cpu"))
    assert work.auto_sizes()[0].shape.batch_tokens == largest


def test_a_benchmark_tunes_in_the_mixed_precision_and_says_so(child, capsys):
    asked = child(measurement)
    with SideBySide(GPU, SMALL_GPU) as processes:
        arms = tuned_alike([workload(*AUTO).with_precision(name) for name in ("bf16", "fp32")], processes)
    assert {work.runtime.precision for work in asked} == {"bf16"}
    assert arms[0].shape == arms[1].shape
    assert "`train.batch_tokens` in bf16" in capsys.readouterr().err


def test_the_margin_is_of_the_allocator_s_own_limit(child):
    def answer(work):
        return measurement(work, peak_memory=work.shape.batch_tokens * 29 * 2**10, memory_limit=GIB)

    child(answer)
    assert tuned(workload(*AUTO), SMALL_GPU).shape.batch_tokens == 16384


def test_autotune_takes_the_fastest_and_not_the_largest(child):
    child(gpu_holding(10**6, seconds=lambda tokens: 1 + abs(tokens - 8192) / 10**5))
    assert tuned(workload(*AUTO), SMALL_GPU).shape.batch_tokens == 8192


def test_only_running_out_of_memory_means_too_big(child):
    def crash(work):
        raise HardwareError("the driver fell over")

    asked = child(crash)
    with pytest.raises(HardwareError):
        tuned(workload(*AUTO), SMALL_GPU)
    assert set(sizes_of(asked)) <= {32768, 16384}  # the two that start together


def arm(precision, seconds, replicas=1, **changes):
    work = workload().with_precision(precision)
    return measurement(replace(work, shape=replace(work.shape, replicas=replicas)), seconds, **changes)


@pytest.mark.parametrize(
    ("arms", "advice"),
    [
        ([arm("fp32", 8), arm("fp16", 0.99), arm("bf16", 1)], "Use --precision bf16: 8.00 times"),
        ([arm("fp32", 8), arm("fp16", 1, loss=9), arm("bf16", 2)], "Avoid fp16"),
        ([arm("fp32", 1), arm("fp16", 2)], "Use --precision fp32"),
        (
            [arm("fp32", 1), arm("fp32", 2, 2, all_reduce_seconds=1)],
            "1.00 times the tokens/s of one. The all-reduce alone takes 50%",
        ),
    ],
)
def test_the_recommendation(arms, advice):
    assert advice in recommend(compare(arms), 1e-3)


def test_a_prime_number_of_rows_is_halved_and_not_split_into_single_rows():
    assert workload(f"train.batch_tokens={43 * 32}").with_smaller_micro_batches().shape == BatchShape(2, 1, 22, 32)


def test_a_batch_is_tried_under_a_memory_cap_of_the_user_s(child, monkeypatch):
    asked = child(measurement)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.15")
    with SideBySide(replace(GPU, backend="jax"), LARGE_GPU) as processes:
        Tuning(big_workload(), processes).result()
    assert sizes_of(asked) == [32768, 16384]
