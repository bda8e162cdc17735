import pytest

from tfmp.training.metrics.advice import symptoms
from tfmp.training.metrics.reporter import describe_speedup
from tfmp.training.task import Remedies

KEYS = Remedies("", "", "Use a local disk", "train.batch_tokens", "train.effective_batch_tokens", "rate", "check")
GPU = {"index": 0, "utilization": 0.99, "utilization_min": 0.97, "other_processes": 0}
HEALTHY = {"step": 200, "steps": 100, "skipped_steps": 1, "input_wait": 0.0, "speedup_vs_fp32": 8.0, "gpus": [GPU]}
HEALTHY |= {"communication_wait": 0.05}


@pytest.mark.parametrize(
    ("change", "names", "remedy"),
    [
        ({}, [], ""),
        ({"input_wait": None, "speedup_vs_fp32": None, "gpus": None}, [], ""),
        ({"input_wait": 0.6, "gpus": [GPU | {"utilization": 0.4, "utilization_min": 0}]}, ["input"], "local disk"),
        ({"gpus": [GPU | {"utilization": 0.7, "utilization_min": 0.0}]}, ["utilization"], "train.batch_tokens"),
        ({"gpus": [GPU | {"other_processes": 2}]}, ["shared"], "CUDA_VISIBLE_DEVICES"),
        ({"communication_wait": 0.4}, ["communication"], "`train.reduce_in_16_bits: true`"),
        ({"skipped_steps": 14}, ["skipped"], "bf16"),
        ({"skipped_steps": 14, "step": 100}, [], ""),
        ({"speedup_vs_fp32": 0.8}, ["no_gain"], "slower than fp32"),
    ],
)
def test_each_symptom_gets_its_own_remedy(change, names, remedy):
    found = dict(symptoms(HEALTHY | change, "gpu", KEYS))
    assert list(found) == names
    assert remedy in " ".join(found.values())


def test_16_bits_are_not_advised_to_a_run_that_sums_in_them():
    advice = dict(symptoms(HEALTHY | {"communication_wait": 0.4}, "gpu", KEYS, sums_in_16_bits=True))["communication"]
    assert "reduce_in_16_bits" not in advice
    assert "train.effective_batch_tokens" in advice


def test_a_ratio_under_1_is_called_slower():
    assert (describe_speedup(0.5), describe_speedup(2)) == ("0.50x fp32 (slower)", "2.00x fp32")
