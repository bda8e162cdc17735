"""Fine-tuning: frozen weights, new characters, and several evaluation sets."""

import shutil

import numpy as np
import pytest
from ruamel.yaml import YAML

import tfmp
from tests.pretrained import answers, imported
from tests.steps import (
    VOCABULARY,
    WIDTH,
    first_gradient,
    flops,
    make_step,
    relative_error,
    some_rows,
    stage,
)
from tests.support import FLAN_T5, events, tiny_config
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import open_trained
from tfmp.errors import InputError
from tfmp.layers.weights import initial_weights
from tfmp.models.model import build_model
from tfmp.training.task import frozen_weights

pytestmark = pytest.mark.engine
GREEK = {"red dog.": "\u03bb\u03cd\u03ba\u03bf\u03c2", "big house.": "\u03c0\u03cd\u03bb\u03b7 \u03bc\u03b5"}
FROZEN = "train.freeze=[encoder, target_embedding, decoder.0.ffn.output]"


@pytest.mark.slow
def test_frozen_weights_stay_and_cost_neither_moments_nor_matmuls(make_engine):
    engine, settings = (
        make_engine(replicas=2),
        ("optimizer.clip_norm=0", "optimizer.weight_decay=0.1", "optimizer.ema_decay=0.9"),
    )
    whole, partial = make_step(engine, *settings), make_step(engine, *settings, FROZEN)
    before = partial.trainer.read_state()["weights"]
    (_, everything), (_, gradient) = (first_gradient(step, some_rows()) for step in (whole, partial))
    assert {name.split(".")[0] for name in gradient} == {"decoder"} and "decoder.0.ffn.output.kernel" not in gradient
    assert relative_error(gradient, {name: everything[name] for name in gradient}) < 1e-5
    after = partial.trainer.read_state()
    for group in ("weights", "ema"):
        assert {name for name in after[group] if not np.array_equal(before[name], after[group][name])} == set(gradient)
    frozen = engine.fetch(partial.trainer.group("frozen"))
    assert (
        frozen.keys() == everything.keys() - after["weights"].keys() and relative_error(frozen, partial.task.base) == 0
    )
    # The FLOPs that MFU is counted from are the compiled step's, less those of the vocabulary's padding.
    steps = (make_step(make_engine(), *more) for more in ((), (FROZEN,)))
    counted, run = zip(*((flops(step, 4 * WIDTH), traced_flops(step)) for step in steps), strict=True)
    assert run[1] < 0.7 * run[0]
    assert counted[1] / counted[0] == pytest.approx(run[1] / run[0], rel=0.1)


def traced_flops(step):
    return sum(matmul.flops for matmul in step.trainer.inspect(stage(step, some_rows())).matmuls)


def test_a_prefix_takes_whole_layer_numbers_and_must_match():
    names = ["encoder.1.ffn.kernel", "encoder.10.ffn.kernel", "decoder.0.ffn.kernel"]
    assert frozen_weights(tiny_config("train.freeze=[encoder.1]").train, names) == {names[0]}
    with pytest.raises(InputError, match=r"'embedding'.*decoder, encoder"):
        frozen_weights(tiny_config("train.freeze=[embedding]").train, names)
    with pytest.raises(InputError, match="no weight to train"):
        frozen_weights(tiny_config("train.freeze=[enc, dec]").train, names)


@pytest.mark.slow("jax")
def test_t5_s_hand_written_gradients_follow_its_loss(engine):
    """Along one direction for each kind of weight, by central differences."""
    settings = (*FLAN_T5, "model.scale_output=true", "optimizer.clip_norm=0")
    step, rows = make_step(engine, *settings), some_rows()
    weights = initial_weights(step.task.model.weight_specs(), 1)
    gradient = first_gradient(step, rows)[1]
    model = build_model(step.task.config.model, VOCABULARY, "fp32")

    def loss(weights, rows):
        with model.using(weights):
            return model.loss_of(rows, 1 / 34, 0.1, step.program.kernels, False)

    compiled = engine.compile(loss)
    for name in (
        "encoder.position_bias.table",
        "decoder.position_bias.table",
        "encoder.0.ffn.norm.gamma",
        "encoder.0.ffn.inner.kernel",
    ):
        size = np.linalg.norm(gradient[name])
        moved = (weights | {name: weights[name] + sign * 0.01 * gradient[name] / size} for sign in (1, -1))
        up, down = (float(engine.fetch(compiled(*engine.put((each, rows))))) for each in moved)
        assert (up - down) / 0.02 == pytest.approx(size, rel=0.03), name


@pytest.mark.slow
def test_a_parent_that_never_saw_greek_learns_it_and_shows_what_it_forgot(cli, tmp_path):
    parent, run = imported("marian", tmp_path / "parent", "--source_prefix", ">>deu<< "), tmp_path / "run"
    (tmp_path / "new.tsv").write_text("".join(f"{en}\t{el}\n" for en, el in GREEK.items()), encoding="utf-8")
    old = "".join(f"{each['source'].removeprefix('>>deu<< ')}\t{each['target']}\n" for each in answers("marian")[:5])
    (tmp_path / "old.tsv").write_text(old, encoding="utf-8")
    sets = [{"name": name, "path": f"{name}.tsv"} for name in ("new", "old")]
    config = {
        "data": {"train": {"path": "new.tsv"}, "eval": sets, "extend_vocabulary": True, "max_length": 16},
        "train": {
            "init_from": "parent",
            "freeze": ["encoder"],
            "batch_tokens": 64,
            "max_steps": 100,
            "eval_every": 100,
        },
        "optimizer": {"learning_rate": 0.004, "warmup_steps": 20, "decay": "constant"},
        "decoding": {"beam_size": 1},
    }
    config["train"]["eval_metric"] = "chrf"
    config["data"]["filters"] = {"eval_overlap": False}  # it is scored on what it learns by heart
    YAML().dump(config, tmp_path / "mine.yml")
    arguments = (
        "--config",
        "finetune.yml",
        tmp_path / "mine.yml",
        "--model_dir",
        run,
        "--device",
        "cpu",
        "--with_eval",
    )
    log = cli.ok("train", *arguments).err
    assert "eval 0 | old |" in log and "eval 100 | old | loss" in log and "sources begin with '>>deu<< '" in log
    start, end = events(run, "eval")
    assert (start["step"], start["is_best"], start["sets"]["old"]["chrf"]) == (0, False, 100)
    assert (
        end["sets"]["new"]["chrf"] == end["chrf"] > start["chrf"]
        and end["sets"]["old"]["loss"] > start["sets"]["old"]["loss"]
    )

    original = open_trained(parent).weights
    shutil.rmtree(parent)
    assert "(+" in cli.ok("train", *arguments, "--set", "train.max_steps=200").err  # the scores of step 0 are kept
    assert [event["step"] for event in events(run, "eval")] == [0, 100, 200]
    assert tfmp.Translator(run, device="cpu", checkpoint="latest").translate(GREEK) == list(GREEK.values())
    state = RunDirectory(run).newest_intact().state
    assert np.array_equal(
        open_trained(run).weights["encoder.0.ffn.inner.kernel"], original["encoder.0.ffn.inner.kernel"]
    )
    assert not any(name.startswith("encoder") for name in state["adam_mean"] | state["weights"])

    cli.ok("report", run, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "BLEU on old" in page and "Evaluation sets" in page and f">{GREEK['red dog.']}<" in page
