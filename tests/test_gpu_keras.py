"""A user's Keras model on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpus import assert_agree, on_gpu, require_precision, train_on_two_workers
from tests.support import ROOT, events

pytestmark = [pytest.mark.gpu, pytest.mark.engine]
NETS = ROOT / "tests" / "tasks" / "nets.py"


def arguments(model, data, *settings):
    settings = ("xla=null", "train.max_steps=8", "train.log_every=1", "train.batch_size=8", *settings)
    return ["--model", f"{NETS}:{model}", "--data", f"{NETS}:{data}", "--nobaseline", *(f"--set={s}" for s in settings)]


def trained(cli, folder, *flags):
    finished = on_gpu(cli, "train", *flags, "--model_dir", folder)
    print(finished.stderr)
    assert finished.returncode == 0, finished.stderr
    return finished.stderr, events(folder, "train")


@pytest.mark.parametrize(
    ("model", "data", "precision", "loss", "grad_norm"),
    [
        ("nearly_still", "vectors", "fp8", 0.03, 0.2),  # as fp8 has made one update fewer at every step
        ("plain_conv", "images", "fp16", 5e-3, 0.02),  # TensorFlow's dropout draws other numbers in 16 bits
        ("recurrent", "tokens", "bf16", 2e-3, 0.05),
    ],
)
def test_it_is_checked_and_follows_fp32(cli, tmp_path, model, data, precision, loss, grad_norm):
    require_precision(precision)
    common = arguments(model, data, "optimizer.loss_scale=256")
    with ThreadPoolExecutor() as pool:
        exact = pool.submit(trained, cli, tmp_path / "fp32", *common, "--precision=fp32", "--nocheck")
        log, ours = trained(cli, tmp_path / "ours", *common, "--precision", precision, "--with_eval")
    checks = {check["name"]: check for check in events(tmp_path / "ours", "start")[0]["checks"]}
    assert checks["step placement"]["status"] == "pass"
    assert (
        ("fp8:       5 dense layers" in log) == ("% fp8" in checks["matmul dtypes"]["detail"]) == (precision == "fp8")
    )
    assert_agree(ours, exact.result()[1], loss, grad_norm)


def test_two_nccl_workers_give_the_losses_of_one_process_that_accumulates(cli, tmp_path):
    common = [*arguments("conv", "images", "train.effective_batch_size=16"), "--precision=fp32", "--nocheck"]
    with ThreadPoolExecutor() as pool:
        alone = pool.submit(trained, cli, tmp_path / "one", *common)
        train_on_two_workers(cli, [*common, "--model_dir", tmp_path / "two"])
    assert_agree(events(tmp_path / "two", "train"), alone.result()[1], 1e-3, 1e-2)
