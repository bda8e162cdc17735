"""Two workers on one GPU. NCCL takes them for two hosts, so it sums their gradients as it would between machines."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpus import ALL_FUSED, assert_agree, on_gpu, require_precision, train_on_two_workers
from tests.steps import relative_error
from tests.support import events
from tfmp.checkpoints.run_directory import RunDirectory

pytestmark = [pytest.mark.gpu, pytest.mark.engine]
WORDS = [f"w{number}" for number in range(32_764)]
CONFIG = """
data:
  train: [{source: source, target: target}]
  eval: null
  source_vocabulary: words
  target_vocabulary: words
optimizer: {learning_rate: 1e-4, warmup_steps: 2, loss_scale: 1024}
train: {batch_tokens: 1024, max_steps: 8, log_every: 1, average_last: 0}
"""


@pytest.fixture
def transformer_big(tmp_path):
    """The preset's whole model, on made-up words."""
    generator, weights = random.Random(0), [1 / rank for rank in range(1, len(WORDS) + 1)]
    words = iter(generator.choices(WORDS, weights, k=100_000))
    sentences = [[next(words) for _ in range(generator.randint(5, 40))] for _ in range(2000)]
    for side, order in (("source", 1), ("target", -1)):
        (tmp_path / side).write_text("".join(" ".join(sentence[::order]) + "\n" for sentence in sentences))
    (tmp_path / "words").write_text("\n".join(["<blank>", "<s>", "</s>", *WORDS]) + "\n")
    (tmp_path / "mine.yml").write_text(CONFIG)
    return ["--config", "transformer_big.yml", tmp_path / "mine.yml", "--nobaseline", "--nocheck", "--set=xla=null"]


@pytest.mark.parametrize(
    ("precision", "micro_batches", "summed_in", "loss", "grad_norm"),
    [("fp16", 1, "float16", 5e-4, 0.01), ("bf16", 2, "bfloat16", 2e-3, 0.02), ("fp8", 1, "float32", 0.01, 0.05)],
)
def test_two_nccl_workers_give_the_losses_of_one_process_that_accumulates(
    cli, transformer_big, tmp_path, precision, micro_batches, summed_in, loss, grad_norm
):
    require_precision(precision)
    common = [*transformer_big, "--precision", precision, f"--set=train.effective_batch_tokens={2048 * micro_batches}"]
    halved = f"--set=train.reduce_in_16_bits={summed_in != 'float32'}"
    with ThreadPoolExecutor() as pool:
        alone = pool.submit(on_gpu, cli, "train", *common, "--model_dir", tmp_path / "one")
        log, open_ports = train_on_two_workers(cli, [*common, halved, "--model_dir", tmp_path / "two"])
    print(log)
    assert alone.result().returncode == 0, alone.result().stderr
    assert ALL_FUSED in log
    assert f"gradients summed in {summed_in}" in log
    assert f"2 replica(s) x {micro_batches} micro-batch(es)" in log
    assert "iota" not in log
    assert open_ports == []
    together = events(tmp_path / "two", "train")
    assert_agree(together, events(tmp_path / "one", "train"), loss, grad_norm)
    assert together[-1]["loss"] < together[1]["loss"]
    assert all(0 < event["communication_wait"] < 1 for event in together[1:])


def test_two_nccl_workers_that_shard_the_optimizer_give_the_same_losses_and_moments(cli, transformer_big, tmp_path):
    common = [*transformer_big, "--precision", "bf16", "--set=train.effective_batch_tokens=2048"]
    with ThreadPoolExecutor() as pool:
        alone = pool.submit(on_gpu, cli, "train", *common, "--model_dir", tmp_path / "one")
        log, _ = train_on_two_workers(
            cli, [*common, "--set=train.shard_optimizer=true", "--model_dir", tmp_path / "two"]
        )
    assert alone.result().returncode == 0, alone.result().stderr
    assert "each replica holds 1/2 of its moments" in log
    assert_agree(events(tmp_path / "two", "train"), events(tmp_path / "one", "train"), 2e-3, 0.02)
    ours, theirs = (RunDirectory(tmp_path / name).newest_intact().state["adam_square"] for name in ("two", "one"))
    assert relative_error(ours, theirs) < 0.1
