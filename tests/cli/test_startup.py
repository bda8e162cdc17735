import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tfmp.engines import opening
from tfmp.engines.opening import choose_backend
from tfmp.errors import InputError


def modules_after(*arguments):
    script = (
        "import sys; from tfmp.cli.main import main\n"
        f"try: code = main({list(arguments)!r})\n"
        "except SystemExit as stop: code = stop.code\n"
        "print(code, *sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
    code, *modules = printed.splitlines()[-1].split()
    return int(code), set(modules) & {"tensorflow", "jax", "keras", "numpy"}


def test_help_loads_nothing_heavy():
    assert modules_after("--help") == (0, set())


def test_a_config_error_loads_nothing_heavy():
    assert modules_after("train", "--config", "demo.yml", "--set", "model.heads=7") == (2, set())


def test_a_full_stdout_exits_2_and_a_closed_one_exits_0(cli):
    arguments = ("prepare", "--config", "demo.yml", "--show", 20_000)
    with Path("/dev/full").open("w") as full:
        process = cli.start(*arguments, stdout=full)
    assert "Cannot write to stdout" in process.communicate()[1]
    assert process.returncode == 2
    process = cli.start(*arguments)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_a_misspelt_backend_variable_is_refused(monkeypatch):
    monkeypatch.setenv("TFMP_BACKEND", "jaxx")
    with pytest.raises(InputError, match="TFMP_BACKEND"):
        choose_backend(None)


@pytest.mark.parametrize(
    ("for_keras", "wanted", "chosen", "is_said"),
    [("jax", None, "jax", False), ("jax", "tensorflow", "tensorflow", True), ("torch", None, "tensorflow", True)],
)
def test_keras_backend_is_obeyed_or_its_replacement_is_said(monkeypatch, capsys, for_keras, wanted, chosen, is_said):
    monkeypatch.setattr(opening, "loaded_backend", lambda: None)
    monkeypatch.setenv("KERAS_BACKEND", for_keras)
    assert choose_backend(wanted) == os.environ["KERAS_BACKEND"] == chosen
    assert (f"KERAS_BACKEND is {for_keras}" in capsys.readouterr().err) == is_said


def test_jax_without_jaxlib_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(InputError, match="JAX is not installed"):
        choose_backend("jax")
