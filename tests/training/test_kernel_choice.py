import sys
from dataclasses import replace

import pytest

from tests.diagnostics.benchmarks.made_up import gpu_query_of
from tests.support import FLAN_T5, LSTM, VOCABULARY, tiny_config
from tfmp.diagnostics.checks import kernel_cases
from tfmp.diagnostics.checks.kernel_comparison import verified_kernels
from tfmp.engines import Runtime
from tfmp.errors import CrashError, InputError
from tfmp.processes import side_by_side
from tfmp.processes.side_by_side import SideBySide
from tfmp.training.kernel_choice import choose_kernels

pytestmark = pytest.mark.framework
BF16 = Runtime("tensorflow", "gpu", precision="bf16", xla=True)
FP8 = BF16.with_precision("fp8")
A100, H100 = gpu_query_of("A100", (8, 0)), gpu_query_of("H100", (9, 0))
ALL = ("attention", "norm", "activation", "loss")


@pytest.mark.parametrize(
    ("settings", "fused", "said"),
    [
        ((), ALL, "): attention, norm, activation, loss"),
        (("data.max_length=4096", "model.head_size=256", "train.batch_tokens=4096"), ALL, "): attention, norm"),
        (("data.max_length=4097", "train.batch_tokens=8192"), ALL[1:], "attention, as `data.max_length` is over 4096"),
        (("model.heads=4",), ALL[1:], "; reference: attention, as `model.hidden_size` / `model.heads`"),
        ((*FLAN_T5, "model.head_size=16", "train.kernels=fused"), ALL, "): attention, norm, activation, loss"),
        (LSTM, ("attention", "norm", "loss"), "reference: recurrence, as the LSTM has no fused kernel"),
    ],
)
def test_each_operation_is_chosen_alone_and_said(settings, fused, said):
    choice = choose_kernels(tiny_config(*settings), BF16, A100)
    assert (choice.fused, str(choice).startswith("fused (Triton")) == (fused, True)
    assert said in str(choice)


@pytest.mark.parametrize(
    ("runtime", "gpu_query", "reason"),
    [
        (replace(BF16, device="cpu"), H100, "need a GPU"),
        (BF16.with_precision("tf32"), H100, "are for mixed precision"),
        (BF16.with_precision("fp16"), gpu_query_of("T4", (7, 5)), "need compute capability 8.0"),
        (replace(BF16, replicas=2), replace(H100, gpus=H100.gpus + A100.gpus), "these GPUs differ"),
        (replace(BF16, xla=False), H100, "`xla` is false"),
    ],
)
def test_what_stops_them_all_is_said_or_refused(runtime, gpu_query, reason):
    choice = choose_kernels(tiny_config(), runtime, gpu_query)
    assert (choice.fused, str(choice).startswith("reference, as"), reason in str(choice)) == ((), True, True)
    with pytest.raises(InputError, match=reason):
        choose_kernels(tiny_config("train.kernels=fused"), runtime, gpu_query)


def test_epilogues_are_for_one_hopper_gpu_with_a_recent_driver_and_no_adapters():
    def multiprocessors(*settings, capability=(9, 0), driver="12.8", replicas=1):
        gpu_query = replace(gpu_query_of("GPU", capability, cores=14_592), driver_cuda=driver)
        return choose_kernels(tiny_config(*settings), replace(BF16, replicas=replicas), gpu_query).multiprocessors

    assert multiprocessors() == 114
    others = ({"capability": (8, 9)}, {"driver": "12.7"}, {"replicas": 2})
    assert {multiprocessors("train.lora=true"), *(multiprocessors(**each) for each in others)} == {None}


@pytest.mark.parametrize(
    ("runtime", "setting", "merges"),
    [(BF16, "rank=64", True), (BF16, "rank=65", False), (BF16, "dropout=0.1", False), (FP8, "rank=8", False)],
)
def test_small_adapters_are_merged_in_16_bits_unless_they_have_dropout(runtime, setting, merges):
    assert ("adapter" in choose_kernels(tiny_config(f"train.lora.{setting}"), runtime, H100).fused) == merges


def test_without_triton_the_log_names_the_install_and_fp8_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install '.[cuda]'" in str(choose_kernels(tiny_config(), BF16, H100))
    with pytest.raises(InputError, match="fp8 needs fused kernels"):
        choose_kernels(tiny_config(), FP8, H100)


def test_fp8_names_a_size_that_it_cannot_take():
    with pytest.raises(InputError, match=r"`model\.ffn_size` is no multiple of 16"):
        choose_kernels(tiny_config("model.ffn_size=72"), FP8, H100)


@pytest.fixture
def verify(monkeypatch, tmp_path):
    """With a stand-in for the comparing process, which gives each outcome in turn."""
    monkeypatch.setenv("TFMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(SideBySide, "fit_together", lambda *_: False)

    def verify(outcomes, gpu_query, *settings, vocabulary=VOCABULARY):
        def compare(_, config, *__, **___):
            assert config.data.vocab_size == vocabulary.target_size
            if isinstance(outcome := outcomes.pop(0), Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(side_by_side, "run_in_child", compare)
        with SideBySide(BF16, gpu_query) as processes:
            return verified_kernels(tiny_config(*settings), BF16, vocabulary, processes)

    return verify


def test_kernels_are_compared_once_for_each_gpu_and_model(verify):
    outcomes = [{}] * 3
    for gpu_query, settings, left in ((A100, (), 2), (A100, (), 2), (H100, (), 1), (H100, ("model.heads=1",), 0)):
        assert (verify(outcomes, gpu_query, *settings).fused, len(outcomes)) == (ALL, left)


def test_what_will_run_is_what_was_compared(verify):
    outcomes = [{}] * 4
    for settings in ((), ("train.fp8_output_layer=true",), ("train.label_smoothing=0",)):
        verify(outcomes, H100, *settings)
    verify(outcomes, H100, vocabulary=replace(VOCABULARY, target_size=58_101))
    assert outcomes == []


def test_a_kernel_that_fails_its_comparison_is_left_out_or_refused(verify, capsys):
    assert str(verify([{"norm": "it is wrong"}], A100)).endswith("activation, loss; reference: norm, as it is wrong")
    assert "warning: Not every kernel" in capsys.readouterr().err
    for failure in (CrashError("ended by SIGSEGV"), RuntimeError("failed in its own process")):
        assert "crashed" in str(verify([failure], A100))
    with pytest.raises(InputError, match="fused norm kernel, and it is wrong"):
        verify([{"norm": "it is wrong"}], A100, "train.kernels=fused")


@pytest.mark.engine
def test_a_kernel_that_the_framework_cannot_launch_is_left_out_with_its_error(make_engine):
    """No framework has the call on a CPU, so this meets the real error."""
    from tfmp.kernels.bridges import bridge
    from tfmp.kernels.fused import FusedKernels

    kernels = FusedKernels(lambda launch: bridge.call_ptx("{}", launch.inputs, launch.outputs), ALL)
    faults = kernel_cases.faults_of(make_engine("bf16", xla=True), tiny_config(), kernels, ALL)
    assert list(faults) == list(ALL)
    assert "does not run on this GPU" in faults["norm"]


def test_on_a_roomy_machine_each_operation_is_compared_apart_and_a_crash_costs_only_its_own(monkeypatch, tmp_path):
    def compare(*arguments, **_):
        if arguments[-2] == ("norm",):
            raise CrashError("it crashed")
        return {}

    monkeypatch.setenv("TFMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(SideBySide, "fit_together", lambda *_: True)
    monkeypatch.setattr(side_by_side, "run_in_child", compare)
    with SideBySide(BF16, H100) as processes:
        assert verified_kernels(tiny_config(), BF16, VOCABULARY, processes).fused == ("attention", "activation", "loss")
