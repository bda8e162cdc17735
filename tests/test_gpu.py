"""What only a GPU can show."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.gpus import ALL_FUSED, assert_agree, gpu_environment, on_gpu, require_precision
from tests.pretrained import MODELS, answers, imported
from tests.support import CAUSAL_LM, GEMMA, T5, events, tiny_arguments
from tfmp.config import load_config
from tfmp.diagnostics.checks.kernel_comparison import find_faults
from tfmp.engines import Runtime
from tfmp.hardware.nvml import query_gpus
from tfmp.processes.child import run_in_child
from tfmp.processes.gpu_lock import MemoryShare
from tfmp.training.kernel_choice import choose_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.engine]
# Wide enough for tensor cores and for several tiles in each kernel, with two micro-batches an update.
SETTINGS = ("model.hidden_size=256", "model.ffn_size=512", "model.heads=4", "data.max_length=128", "xla=null")
SETTINGS += ("train.batch_tokens=1024", "train.effective_batch_tokens=2048", "train.max_steps=12", "train.log_every=1")
SETTINGS += ("train.fp8_output_layer=true",)


def train_each(cli, folder, precision, *variants):
    """Side by side. A variant is a module and more settings. Gives each one's log and `train` events."""
    require_precision(precision)

    def train(number, variant):
        module, *settings = variant
        arguments = tiny_arguments(folder / str(number), *SETTINGS, f"precision={precision}", *settings)
        flags = ("--nobaseline", "--nocheck", "--num_gpus", 1 if module == "tfmp" else 2)
        finished = on_gpu(cli, "train", *arguments, *flags, module=module)
        assert finished.returncode == 0, finished.stderr
        return finished.stderr, events(folder / str(number), "train")

    with ThreadPoolExecutor() as pool:
        return list(pool.map(train, range(len(variants)), variants))


def test_check_catches_a_tf32_override(cli):
    finished = on_gpu(cli, "check", "--json", NVIDIA_TF32_OVERRIDE="0")
    checks = {check["name"]: check for check in json.loads(finished.stdout)["checks"]}
    if checks["tf32"]["status"] == "skipped":
        pytest.skip("this GPU has no TF32")
    assert (finished.returncode, checks["variables"]["status"]) == (3, "fail"), finished.stderr
    assert "unset NVIDIA_TF32_OVERRIDE" in checks["variables"]["remedy"]


@pytest.mark.parametrize(
    ("precision", "loss", "grad_norm"), [("bf16", 2e-3, 0.02), ("fp16", 5e-4, 5e-3), ("fp8", 0.01, 0.05)]
)
def test_fused_kernels_give_the_loss_and_gradient_norm_of_the_reference_in_fp32(
    cli, tmp_path, precision, loss, grad_norm
):
    # fp8 has made one update fewer at every step, so its weights must stand nearly still.
    rate = f"optimizer.learning_rate={1e-7 if precision == 'fp8' else 3e-4}"
    (log, ours), (_, theirs) = train_each(cli, tmp_path, precision, ("tfmp", rate), ("tfmp", rate, "precision=fp32"))
    assert ALL_FUSED in log
    assert_agree(ours, theirs, loss, grad_norm)


@pytest.mark.parametrize(
    "settings",
    [
        ("data.max_length=512", "model.head_size=128", "model.activation=swish"),
        ("model.positions=relative", "model.activation=gelu_tanh", "model.gated_ffn=true"),
    ],
    ids=["long rows", "position bias"],
)
def test_attention_in_blocks_and_smooth_activations_match_the_reference_in_fp32(cli, tmp_path, settings):
    run = ("tfmp", "optimizer.learning_rate=3e-4", *settings)
    (log, ours), (_, theirs) = train_each(cli, tmp_path, "bf16", run, (*run, "precision=fp32"))
    assert ALL_FUSED in log
    assert_agree(ours, theirs, 2e-3, 0.02)


@pytest.mark.parametrize("length", [128, 512], ids=["short rows", "long rows"])
@pytest.mark.parametrize(("precision", "loss", "grad_norm"), [("bf16", 2e-3, 0.02), ("fp8", 0.01, 0.05)])
def test_rotary_positions_and_grouped_heads_match_the_reference_in_fp32(
    cli, tmp_path, length, precision, loss, grad_norm
):
    rate = f"optimizer.learning_rate={1e-7 if precision == 'fp8' else 3e-4}"
    run = ("tfmp", rate, "model.positions=rotary", "model.kv_heads=2", f"data.max_length={length}")
    (log, ours), (_, theirs) = train_each(cli, tmp_path, precision, run, (*run, "precision=fp32"))
    assert ALL_FUSED in log
    assert_agree(ours, theirs, loss, grad_norm)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6)], ids=["sm_80", "sm_86"])
@pytest.mark.parametrize(
    ("precision", "settings"),
    [("bf16", ()), ("fp16", ()), ("bf16", ("data.max_length=512", *T5, "model.head_size=64", "model.activation=gelu"))],
    ids=["bf16", "fp16", "long rows"],
)
def test_kernels_compiled_for_an_older_gpu_pass_their_comparison(backend, tmp_path, capability, precision, settings):
    """A driver assembles an older GPU's PTX for its own."""
    gpu_query, runtime = query_gpus(), Runtime(backend, "gpu", 1, precision, True, True)
    if gpu_query.gpus[0].capability < capability:
        pytest.skip("this GPU is older still")
    config = load_config(["transformer_big.yml"], settings)
    choice = choose_kernels(
        config, runtime, replace(gpu_query, gpus=[replace(gpu_query.gpus[0], capability=capability)])
    )
    assert (choice.target.capability, ", ".join(choice.fused)) == (capability, ALL_FUSED)
    arguments = (config, runtime, choice, choice.fused, MemoryShare(tmp_path))
    assert run_in_child(find_faults, *arguments, environment=gpu_environment(), on_start=lambda _: None) == {}


def test_an_operation_that_does_not_fit_leaves_the_others_fused_in_fp8(cli, tmp_path):
    odd = ("tfmp", "optimizer.learning_rate=1e-7", "model.head_size=48", "model.activation=gelu")
    (log, ours), (_, theirs) = train_each(cli, tmp_path, "fp8", odd, (*odd, "precision=fp32"))
    assert "norm, activation, loss, fp8 casts; reference: attention, as `model.head_size` is none of" in log
    assert_agree(ours, theirs, 0.01, 0.05)


@pytest.mark.parametrize(("precision", "loss", "grad_norm"), [("bf16", 2e-3, 0.02), ("fp8", 0.01, 0.05)])
def test_two_replicas_give_the_losses_of_one_gpu_that_accumulates(cli, backend, tmp_path, precision, loss, grad_norm):
    if backend == "jax":
        pytest.skip("JAX cannot split a GPU into logical GPUs")
    one, two = ((module, "optimizer.learning_rate=3e-4") for module in ("tfmp", "tests.logical_gpus"))
    (_, alone), *shared = train_each(cli, tmp_path, precision, one, two, (*two, "train.reduce_in_16_bits=true"))
    for (log, together), summed in zip(shared, ("summed in float32", "summed in bfloat16"), strict=True):
        assert ALL_FUSED in log
        assert "2 replica(s) x 1 micro-batch(es)" in log
        assert summed in log
        assert_agree(together, alone, loss, grad_norm)


BART_WITH_LORA = ("model.positions=learned", "model.max_positions=512", "model.embedding_norm=true", "train.lora=true")


@pytest.mark.parametrize(
    "settings",
    [
        (*T5, "model.head_size=32"),
        ("model.norm=post", "model.activation=swish", "train.freeze=[encoder]"),
        BART_WITH_LORA,
        (*GEMMA, "model.head_size=256", "model.window=40"),
        (*CAUSAL_LM, "model.qkv_bias=true", "model.kv_heads=2", "model.head_size=128", "train.lora=true"),
    ],
    ids=["t5", "marian", "bart with lora", "gemma", "qwen with lora"],
)
def test_each_family_trains_with_every_fused_kernel(cli, tmp_path, settings):
    variant = ("tfmp", "optimizer.learning_rate=3e-4", *settings)
    (log, ours), (_, theirs) = train_each(cli, tmp_path, "bf16", variant, (*variant, "precision=fp32"))
    assert ALL_FUSED in log
    assert_agree(ours, theirs, 0.01, 0.05)


@pytest.mark.parametrize("name", (*MODELS, "llama", "qwen3", "gemma3"))
@pytest.mark.parametrize("flags", [("--beam_size", 3), ("--sampling_topk", 1, "--precision", "bf16")], ids=str)
def test_the_search_gives_the_translations_of_transformers(cli, tmp_path, name, flags):
    """Enough lines that slots are handed on."""
    theirs = answers(name)[:5] * 60
    (tmp_path / "in").write_text("".join(f"{answer['source']}\n" for answer in theirs), encoding="utf-8")
    run = imported(name, tmp_path / "run")
    for _ in ("compiled", "from the cache"):
        finished = on_gpu(cli, "translate", "--model_dir", run, "--input", tmp_path / "in", *flags)
        assert finished.stdout.splitlines() == [answer["greedy"] for answer in theirs], finished.stderr
