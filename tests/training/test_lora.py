"""LoRA against PEFT and against merged weights, and what a run with it stores."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import tfmp
from tests.models.test_model import scores
from tests.pretrained import FOLDER, adapter_from_peft, imported, losses_from
from tests.steps import (
    first_gradient,
    make_program,
    make_step,
    make_task,
    relative_error,
    some_rows,
    with_trained_adapters,
)
from tests.support import EXAMPLE_PLUGIN, FLAN_T5, LSTM, ROTARY_GROUPED, VOCABULARY, events
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import open_trained
from tfmp.config.families import import_plugin
from tfmp.diagnostics.benchmarks.memory import state_bytes
from tfmp.diagnostics.benchmarks.workload import Workload
from tfmp.engines import Runtime
from tfmp.layers.lora import is_adapter, merged
from tfmp.models.model import build_model

pytestmark = pytest.mark.framework
import_plugin(EXAMPLE_PLUGIN)
LORA = "train.lora={rank: 2, alpha: 6}"
FAMILIES = {"grouped": ROTARY_GROUPED, "gated": FLAN_T5, "lstm": LSTM, "plugin": ("model.type=conv_decoder",)}


@pytest.mark.engine
@pytest.mark.slow("jax")
def test_from_peft_s_adapter_ten_steps_give_peft_s_losses(engine, tmp_path):
    theirs = json.loads((FOLDER / "nllb_lora" / "steps.json").read_text())
    base = open_trained(imported("nllb", tmp_path / "run"))
    adapter = adapter_from_peft(base, FOLDER / "nllb_lora")
    assert theirs["losses"][-1] < 0.7 * theirs["losses"][0]
    assert losses_from(engine, base, adapter, theirs) == pytest.approx(theirs["losses"], abs=1e-3)


@pytest.mark.engine
@pytest.mark.slow("tensorflow")
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_compute_what_their_merged_weights_do(engine, family):
    task = make_task(engine.runtime, *FAMILIES[family], LORA, "train.lora.new_tokens=40")
    weights, plain = with_trained_adapters(task), build_model(task.config.model, VOCABULARY, "fp32")
    assert all(f"{layer}.kernel.lora.0.up" in weights for layer in plain.dense_layers())
    ours, theirs = scores(engine, task.model, weights, some_rows()), merged(weights, 3)
    np.testing.assert_allclose(ours, scores(engine, plain, theirs, some_rows()), atol=1e-4)
    assert relative_error(theirs, {name: weights[name] for name in theirs}) > 0.1


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_gets_a_gradient_however_the_batch_is_split(make_engine, family):
    settings = (*FAMILIES[family], LORA, "train.lora.dropout=0.3", "train.lora.new_tokens=40")
    stored = {"weights": with_trained_adapters(make_task(make_engine().runtime, *settings))}

    def gradient(replicas, micro_batches, *more):
        step = make_step(make_engine(replicas=replicas), *settings, *more, stored=stored)
        return first_gradient(step, some_rows(), micro_batches)[1]

    whole = gradient(1, 1)
    assert {name for name in whole if whole[name].any()} == set(filter(is_adapter, stored["weights"]))
    assert relative_error(gradient(2, 2, "train.recompute=true"), whole) < 1e-4
    assert relative_error(gradient(1, 1, "train.lora.dropout=0"), whole) > 0.05


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_frozen_matrix_is_held_once_in_16_bits_as_the_prediction_says(precision):
    program = make_program(precision, LORA)
    state = program.initial_state()
    assert {weight.dtype.name for weight in state["frozen"].values() if weight.ndim > 1} == {"bfloat16"}
    others = {name for group in state.keys() - {"frozen", "scalars", "fp8"} for name in state[group]}
    assert others == set(program.task.gradient_shapes) and all(map(is_adapter, others))
    held = sum(x.nbytes for group in state.values() for x in group.values() if x.ndim > 1)
    vocabulary = replace(VOCABULARY, source_size=128, target_size=128)
    workload = Workload.of(program.task.config, Runtime("tensorflow", precision=precision), vocabulary, None)
    assert state_bytes(workload) == pytest.approx(held, rel=0.1)


def test_a_run_with_a_new_language_stores_its_base_once_resumes_without_it_and_exports(cli, tmp_path):
    base = imported("nllb", tmp_path / "base")
    (tmp_path / "pairs.tsv").write_text("red dog.\tλύπη.\nbig house.\tHaus πύλη.\n" * 20)
    data = {"train": {"path": "pairs.tsv"}, "special_tokens": ["ell_Grek"], "target_language": "el", "max_length": 16}
    train = {"init_from": "base", "batch_tokens": 64, "effective_batch_tokens": 64, "log_every": 20, "save_every": 40}
    settings = {"data": data, "train": train, "optimizer": {"learning_rate": 0.02}, "model_dir": "run", "device": "cpu"}
    (tmp_path / "mine.yml").write_text(json.dumps(settings))
    command, run = ("train", "--config", "lora.yml", tmp_path / "mine.yml", "--set"), tmp_path / "run"
    log = cli.ok(*command, "train.max_steps=80").err
    assert "eng_Latn to ell_Grek" in log and "LoRA:      rank 8" in log
    original = open_trained(base).weights
    shutil.rmtree(base)
    (run / "checkpoints").rename(tmp_path / "elsewhere")
    (run / "checkpoints").symlink_to(tmp_path / "elsewhere")

    assert "`train.lora.alpha: 16.0`" in cli.refused(*command, "train.max_steps=90", "--set", "train.lora.alpha=4")
    assert "languages" in cli.refused(*command, "train.max_steps=90", "--set", "data.target_language=de")
    cli.ok(*command, "train.max_steps=160")
    assert [event["step"] for event in events(run, "start")] == [0, 80]
    (stored,) = (run / "base").iterdir()
    assert all(np.array_equal(load_file(stored)[name][: len(x) // 2], x[: len(x) // 2]) for name, x in original.items())
    assert all(is_adapter(name) for name in RunDirectory(run).newest_intact().state["weights"])
    assert tfmp.Translator(run, device="cpu").translate(["red dog.", "big house."]) == ["λύπη.", "Haus πύλη."]

    export = ("export", "--model_dir", run, "--output_dir", tmp_path / "out", "--format")
    assert "new tokens" in cli.refused(*export, "peft")
    cli.ok(*export, "huggingface")
    ours, back = open_trained(run), open_trained(imported(tmp_path / "out", tmp_path / "back"))
    assert relative_error(back.weights, ours.weights) == 0 and back.config.languages == ("en", "el")
    assert back.tokenizers.target.encode(["λύπη"]) == ours.tokenizers.target.encode(["λύπη"])
    stored.write_bytes(stored.read_bytes()[:-1])
    assert "frozen weights" in cli.refused("export", "--model_dir", run, "--format", "keras", "--output_dir", run / "x")
