"""The example, used as its user would use it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.diagnostics.benchmarks.made_up import gpu_query_of
from tests.support import EXAMPLE_PLUGIN, ROOT, TINY, events, tiny_arguments, tiny_config
from tfmp.config.families import import_plugin
from tfmp.engines import Runtime
from tfmp.errors import InputError
from tfmp.training.kernel_choice import choose_kernels

pytestmark = pytest.mark.framework
SETTINGS = ("model.type=conv_decoder", "model.kernel_size=3", "train.log_every=2")


def python(folder, backend, *arguments):
    """Keras would take the other backend, if it were left to itself."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "KERAS_BACKEND": "tensorflow" if backend == "jax" else "jax"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_it_trains_outside_the_checkout_and_resumes_and_translates(cli, tmp_path):
    assert len(EXAMPLE_PLUGIN.read_text().splitlines()) < 80
    shutil.copy(EXAMPLE_PLUGIN, tmp_path / "mine.py")
    first = cli.arguments("train", "--plugin", "mine.py", *tiny_arguments("run", *SETTINGS, "train.max_steps=2"))
    done = python(tmp_path, cli.backend, "-m", "tfmp", *first)
    assert done.returncode == 0, done.stderr

    run, plugin = tmp_path / "run", ("--plugin", EXAMPLE_PLUGIN)
    cli.ok("train", *plugin, *tiny_arguments(run, *SETTINGS, "train.max_steps=4"))
    assert [event["step"] for event in events(run, "train")][-2:] == [2, 4]
    assert len(events(run, "start")) == 2
    (source := tmp_path / "source.txt").write_text("one\ntwenty-two\n")
    assert cli.ok("translate", *plugin, "--model_dir", run, "--input", source).out.count("\n") == 2

    for output_format in ("ctranslate2", "huggingface"):
        arguments = ("--model_dir", run, "--format", output_format, "--output_dir", tmp_path / "out")
        assert "has no `model.type: conv_decoder`" in cli.refused("export", *plugin, *arguments)
    without = python(tmp_path, cli.backend, "-m", "tfmp", "translate", "--model_dir", run, "--input", source)
    assert without.returncode == 2
    assert "'conv_decoder'" in without.stderr and "--plugin FILE.py" in without.stderr


def test_it_gets_every_fused_kernel_and_fp8_unless_its_own_layers_are_odd(monkeypatch):
    import_plugin(EXAMPLE_PLUGIN)
    fp8, h100 = Runtime("jax", "gpu", precision="fp8", xla=True), gpu_query_of("H100", (9, 0))
    config = tiny_config(*SETTINGS)
    assert choose_kernels(config, fp8, h100).fused == ("attention", "norm", "activation", "loss", "fp8 casts")

    block = sys.modules[type(config.model).__module__].GatedConvolution
    monkeypatch.setattr(
        block, "new_dense", lambda self, role, inputs, _: super(block, self).new_dense(role, inputs, 24)
    )
    with pytest.raises(InputError, match=r"a dense layer of decoder\.0 is 24 wide"):
        choose_kernels(tiny_config(*SETTINGS, "model.kernel_size=24"), fp8, h100)


@pytest.mark.slow
def test_a_script_that_defines_it_trains_on_the_config_s_backend_and_translates(backend, tmp_path):
    keys = {"model_dir": "run", "backend": backend, "model": {"type": "conv_decoder"}, "train": {"max_steps": 2}}
    (script := tmp_path / "script.py").write_text(
        f"{EXAMPLE_PLUGIN.read_text()}\n"
        f"tfmp.train([{str(TINY)!r}, {keys | {'device': 'cpu'}}], mixed_precision=True)\n"
        "print(len(tfmp.Translator('run').translate(['one', 'two'])))"
    )
    done = python(tmp_path, backend, script)
    assert done.stdout == "2\n", done.stderr


@pytest.mark.slow
def test_importing_the_models_before_keras_registers_the_exported_class(cli, trained_run, tmp_path):
    cli.ok("export", "--model_dir", trained_run, "--format", "keras", "--output_dir", tmp_path / "out")
    script = "import tfmp.models, keras; print(type(keras.saving.load_model('out/model.keras')).__name__)"
    done = python(tmp_path, cli.backend, "-c", script)
    assert done.stdout == "TranslationModel\n", done.stderr
