"""How plugins are found and reach other processes. These families build no block, so they load no framework."""

import os
import subprocess
import sys

import pytest

import tfmp
from tests.support import ROOT, Cli
from tfmp.checkpoints.manifest import architecture_of
from tfmp.config import families, load_config
from tfmp.errors import InputError
from tfmp.models import LSTM, ModelConfig, Transformer

PLUGIN = """
import tfmp
from tfmp.models import Transformer

@tfmp.register_model("wide")
class Wide(Transformer):
    factor: int = 2
    gate_dropout: float = 0.1
"""
WIDE = {"model": {"type": "wide", "factor": 3}}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(families, "_plugins", {})
    monkeypatch.setattr(families, "_imported_files", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


def load_with(text, folder, *sources):
    (file := folder / "plugin.py").write_text(text)
    with families.plugin_scope(lambda: None, [file]):
        return load_config(sources)


def test_a_plugin_s_keys_are_validated_and_its_dropout_is_no_architecture(tmp_path):
    architecture = architecture_of(load_with(PLUGIN, tmp_path, WIDE).model)
    assert architecture["factor"] == 3 and "gate_dropout" not in architecture
    for keys, part in (({"factr": 1}, "Did you mean `factor`"), ({"factor": "x"}, "`model.factor` is 'x'")):
        with pytest.raises(InputError, match=part):
            load_config([{"model": {"type": "wide", **keys}}])
    with pytest.raises(InputError, match=r"unknown key `model\.factor`"):
        load_config([{"model": {"factor": 3}}])


def test_entry_points_load_only_for_a_missing_model_and_a_broken_one_is_passed_over(tmp_path, capsys):
    (tmp_path / "wide_models.py").write_text(PLUGIN)
    (installed := tmp_path / "wide_models-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: wide_models\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[tfmp.plugins]\nbroken = no_such_module\nmodels = wide_models\n")
    sys.path.append(str(tmp_path))
    load_config([])
    assert "wide_models" not in sys.modules
    assert load_config([WIDE]).model.factor == 3
    assert "The installed plugin broken (no_such_module) cannot be imported" in capsys.readouterr().err
    del sys.modules["wide_models"]


def test_a_model_s_name_is_never_imported(tmp_path):
    (tmp_path / "wide.py").write_text(PLUGIN)
    sys.path.append(str(tmp_path))
    with pytest.raises(InputError, match=r"`model.type` is 'wide'.*--plugin FILE.py"):
        load_config([WIDE])


@pytest.mark.parametrize("module", ["__main__", "importable", "by_path"])
def test_a_model_that_the_program_registered_reaches_a_child_and_its_child(tmp_path, module):
    (tmp_path / "elsewhere").mkdir()
    for file in ("importable.py", "elsewhere/by_path.py"):
        (tmp_path / file).write_text(PLUGIN)
    by_path = (
        "import importlib.util as u, sys; spec = u.spec_from_file_location('by_path', 'elsewhere/by_path.py')\n"
        "sys.modules['by_path'] = module = u.module_from_spec(spec); spec.loader.exec_module(module)"
    )
    script = {"__main__": PLUGIN, "importable": "import importable", "by_path": by_path}[module] + (
        "\nfrom tfmp.config import dump_config, load_config; from tfmp.processes.child import run_job\n"
        f"print(run_job(run_job, dump_config, load_config([{WIDE}])))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "factor: 3" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("\nimport no_such_module", r"plugin\.py:2: ModuleNotFoundError"),
        (PLUGIN.replace('"wide"', '"lstm"'), "'lstm' is taken by tfmp"),
        (PLUGIN + PLUGIN.replace("Wide", "Other"), r"'wide' is taken by .*plugin\.py:Wide"),
        (PLUGIN.replace('("wide")', ""), "takes the model's name"),
        (PLUGIN.replace("(Transformer)", ""), "Subclass tfmp.models.Transformer"),
        (PLUGIN.replace("Transformer", ModelConfig.__name__), "has no `encoder_layer`"),
    ],
)
def test_a_faulty_plugin_is_refused(tmp_path, text, part):
    with pytest.raises(InputError, match=part):
        load_with(text, tmp_path)


def test_a_notebook_s_cell_may_run_again():
    for size in (1, 2):

        @tfmp.register_model("wide")
        class Wide(Transformer):
            factor: int = size

    assert load_config([{"model": {"type": "wide"}}]).model.factor == 2


def test_a_missing_plugin_file_is_refused_by_any_command():
    assert "--plugin names gone.py" in Cli("jax").refused("report", "--plugin", "gone.py", "run", "--output", "a.html")


def test_a_stored_lstm_may_hold_the_transformer_s_keys_and_no_others():
    stored = {"type": "lstm", "hidden_size": 64, "ffn_size": 2048, "positions": "concatenated"}
    assert families.stored_model(stored) == LSTM(type="lstm", hidden_size=64)
    with pytest.raises(InputError, match=r"`model\.factor`"):
        families.stored_model(stored | {"factor": 2})
