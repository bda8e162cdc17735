"""What `check` says of a model's memory before it loads it."""

from dataclasses import replace

import pytest

from tests.diagnostics.benchmarks.made_up import GIB, GPU
from tests.support import LSTM, ROOT, tiny_config
from tfmp.config import load_config
from tfmp.data.tokenizer import Vocabulary
from tfmp.diagnostics.benchmarks.fitting import check_fit
from tfmp.diagnostics.benchmarks.memory import weight_count
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.errors import InputError
from tfmp.models.blocks import adapted_blocks
from tfmp.training.kernel_choice import KernelChoice

NLLB = Vocabulary(256_206, 256_206, 2)


def nllb_3b(*overrides, precision="bf16"):
    config = load_config([ROOT / "benchmarks" / "shapes" / "nllb_3.3b.yml"], overrides)
    workload = Workload.of(config, GPU.with_precision(precision), NLLB, None)
    return replace(workload, kernels=KernelChoice(("attention", "norm", "activation", "loss")))


def test_a_model_that_cannot_be_trained_whole_is_pointed_to_lora_and_a_batch_that_then_fits():
    assert weight_count(nllb_3b().config.model, NLLB) == pytest.approx(3.34e9, rel=0.01)
    verdict = check_fit(nllb_3b("train.batch_tokens=8192"), 22 * GIB)
    assert verdict.status == "fail" and "LoRA" in verdict.remedy and "recompute" not in verdict.remedy
    batch = verdict.remedy.split("`train.batch_tokens: ")[1].split("`")[0]
    advised = ("train.lora=true", f"train.batch_tokens={batch}", "train.effective_batch_tokens=8192")
    assert check_fit(nllb_3b(*advised), 22 * GIB).status == "pass"


@pytest.mark.parametrize(
    ("precision", "room", "remedy"),
    [("fp32", 12, "with --mixed_precision"), ("bf16", 10, "`train.recompute: true`"), ("bf16", 6, "Not even LoRA")],
)
def test_the_remedy_goes_only_as_far_as_it_must(precision, room, remedy):
    assert remedy in check_fit(nllb_3b("train.lora=true", precision=precision), room * GIB).remedy


def blocks(*overrides):
    config = tiny_config(*overrides)
    return list(adapted_blocks(config.model, config.train))


def test_lora_s_targets_pick_blocks_by_kind_or_name_and_freezing_leaves_some_out():
    assert blocks("train.lora.targets=[Feed_Forward, cross_attention]", "train.freeze=[encoder]") == [
        "decoder.0.cross_attention",
        "decoder.0.ffn",
    ]
    assert blocks(*LSTM, "train.lora.targets=[attention, feed_forward]") == ["decoder.0.cross_attention"]
    with pytest.raises(InputError, match=r"'q_proj'.*attention, cross_attention, feed_forward"):
        blocks("train.lora.targets=[attention, q_proj]")
