"""The functions in `tfmp.__all__` that run a whole job."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfmp
from tests.support import FIXTURES, ROOT, TINY, events
from tfmp.checkpoints.run_directory import RunDirectory

pytestmark = pytest.mark.framework
PAGE = (ROOT / "docs" / "own-model.md").read_text(encoding="utf-8")


def run_python(script, cwd):
    """As a user's program: with none of the variables that the tests set."""
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    finished = subprocess.run([sys.executable, "-c", script], cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_every_public_name_loads():
    assert all(getattr(tfmp, name) for name in tfmp.__all__)


def test_train_works_off_the_main_thread_from_a_merged_config_and_leaves_its_host_alone(tmp_path, capsys):
    def settings():
        return dict(os.environ), [signal.getsignal(each) for each in signal.Signals], logging.getLogger().handlers[:]

    before, changes = settings(), {"model_dir": tmp_path, "xla": False, "train": {"max_steps": 3}}
    with ThreadPoolExecutor() as pool:
        result = pool.submit(tfmp.train, [TINY, changes]).result()
    assert (result.model_dir, result.step, RunDirectory(tmp_path).steps()) == (tmp_path, 3, [3])
    assert RunDirectory(tmp_path).read_config().train.batch_tokens == 256
    assert "step 3 |" in capsys.readouterr().err
    assert (settings(), changes["train"]) == (before, {"max_steps": 3})


def test_an_interrupt_saves_the_run_before_it_is_raised(tmp_path):
    class Interrupting(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("step 4 "):
                raise KeyboardInterrupt

    logging.getLogger("tfmp").addHandler(handler := Interrupting())
    try:
        with pytest.raises(KeyboardInterrupt):
            tfmp.train([TINY, {"model_dir": tmp_path, "xla": False, "train": {"max_steps": 10**6}}])
    finally:
        logging.getLogger("tfmp").removeHandler(handler)
    assert RunDirectory(tmp_path).steps() == [events(tmp_path, "train")[-1]["step"]]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: tfmp.train({"train": {"max_step": 1}}), "the config dict: unknown key `train.max_step`"),
        (lambda: tfmp.train(TINY), "There is no run directory"),
        (lambda: tfmp.benchmark(TINY, ["fp64"]), "Choose among fp32"),
        (lambda: tfmp.check(7), "The config is a int"),
        (lambda: tfmp.compare_precisions(lambda: sys.stdin, ["fp8"], "cpu"), "fp8 needs tfmp's own kernels"),
        (lambda: tfmp.compare_precisions("none.py:build"), "there is no such file"),
    ],
)
def test_bad_input_raises_tfmp_s_own_error(call, said):
    with pytest.raises(tfmp.TfmpError, match=re.escape(said)):
        call()


@pytest.mark.slow
def test_a_translator_leaves_jax_s_settings_and_the_environment_alone(tmp_path):
    script = f"""
import os, jax, tfmp
def settings():
    return jax.config.jax_platforms, jax.config.jax_default_matmul_precision, os.environ.get("KERAS_BACKEND")
before = settings()
tfmp.Translator({str(FIXTURES / "format_1" / "run")!r}, backend="jax", device="cpu").score(["We"], ["Wir"])
print(settings() == before)
"""
    assert run_python(script, tmp_path) == "True\n"


@pytest.mark.slow
def test_the_manual_takes_a_model_in_a_notebook_to_its_table(tmp_path):
    model, comparison = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert model in (ROOT / "examples" / "own_model.py").read_text()
    on_a_cpu = comparison.replace('device="auto"', '["fp32", "bf16"], device="cpu", steps=2')
    printed = run_python(f"{model}\n{on_a_cpu}", tmp_path)
    (fp32, bf16) = [line.split() for line in printed.splitlines()[-2:]]
    assert (fp32[0], fp32[2], bf16[0]) == ("fp32", "1.0", "bf16")
    assert float(bf16[2]) == pytest.approx(float(bf16[1]) / float(fp32[1]))
    for finding in re.findall(r"\w+ is .* of the FLOPs", PAGE.split("```\nwarn")[1].split("```")[0]):
        assert finding in printed


@pytest.mark.slow
def test_the_manual_s_check_runs_on_jax(cli, monkeypatch):
    (command,) = re.findall(r"^tfmp (check --model .*)$", PAGE, re.MULTILINE)
    monkeypatch.chdir(ROOT)
    process = cli.start(*command.split(), "--device", "cpu", "--backend", "jax", "--json")
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["checks"][0]["detail"][:3]) == (0, "JAX")
    assert [(each["layer"], each["problem"]) for each in report["findings"][:2]] == [
        ("body", "left in float32"),
        ("hidden", "misaligned"),
    ]
    assert set(report["layers"][0]["gradient_error"]) == {"fp16", "bf16"}
