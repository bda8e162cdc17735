"""Against checkpoints, scores and translations that OpenNMT-tf 2.32 itself made."""

import shutil
from pathlib import Path

import pytest

from tests.support import events
from tfmp.api import import_opennmt as opennmt
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.importers.opennmt.checkpoint import read_opennmt_checkpoint

pytestmark = [pytest.mark.framework, pytest.mark.usefixtures("originals")]
DEFINITION = Path("untied/model_description.py")
WEIGHTS = Path("untied/ckpt-600.data-00000-of-00001")


def importing(name, *rest, model_type="Transformer"):
    return ("import_opennmt", "--config", f"{name}.yml", "--model_type", model_type, "--output_dir", "ours", *rest)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def our_scores(cli):
    printed = cli.ok("score", "--model_dir", "ours", "--source", "test.en", "--target", "test.de").out
    return [float(line) for line in printed.splitlines()]


def their_scores(name):
    return [-float(line.split("|||")[0]) for line in Path(f"{name}.scores").read_text().splitlines()]


@pytest.mark.parametrize(("name", "tying"), [("tied", "all"), ("untied", "none"), ("post_norm", "target")])
def test_scores_match_opennmt(cli, name, tying):
    cli.ok(*importing(name))
    assert RunDirectory(Path("ours")).read_config().model.tie_embeddings == tying
    assert len(their_scores(name)) == 32
    assert our_scores(cli) == pytest.approx(their_scores(name), abs=0.01)


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_it_translates_at_once_as_opennmt_did(cli, name):
    cli.ok(*importing(name))
    shutil.rmtree(name)
    ours = cli.ok("translate", "--model_dir", "ours", "--input", "test.en").out.splitlines()
    # The last source is one word, and our limit on a translation's length follows the source's.
    assert ours[:-1] == Path(f"{name}.translations").read_text().splitlines()[:-1]


def test_training_goes_on_from_the_step_weights_and_rate(cli):
    assert "train.max_steps=N" in cli.ok(*importing("untied")).out
    assert RunDirectory(Path("ours")).newest_manifest().defaults == {}
    log = cli.ok("train", "--config", "ours/config.yml", "--device", "cpu", "--set", "train.max_steps=602").err
    assert "decoding." not in log
    last = events("ours", "train")[-1]
    assert [events("ours", "start")[0]["step"], last["step"]] == [600, 602]
    assert last["learning_rate"] == pytest.approx(0.5 * 12**-0.5 * 602**-0.5)
    assert last["loss"] < 3  # random weights give about 5


def test_a_table_shared_by_the_inputs_alone_stays_shared(cli, monkeypatch):
    checkpoint = read_opennmt_checkpoint(Path("tied/ckpt-600"))
    table = checkpoint.variables["examples_inputter/features_inputter/embedding"]
    checkpoint.variables["decoder/output_layer/kernel"] = table.T
    monkeypatch.setattr(opennmt, "read_opennmt_checkpoint", lambda _: checkpoint)
    cli.ok(*importing("tied"))
    assert RunDirectory(Path("ours")).read_config().model.tie_embeddings == "inputs"
    weights = RunDirectory(Path("ours")).newest_intact().state["weights"]
    for name in ("target_embedding.table", "output.table"):
        assert (weights[name][: len(table)] == table).all()


def test_a_variable_with_no_place_here_is_refused(cli, monkeypatch):
    checkpoint = read_opennmt_checkpoint(Path("tied/ckpt-600"))
    checkpoint.variables["encoder/position_encoder/embedding"] = checkpoint.variables["encoder/layer_norm/beta"]
    monkeypatch.setattr(opennmt, "read_opennmt_checkpoint", lambda _: checkpoint)
    assert "encoder/position_encoder/embedding" in cli.refused(*importing("tied"))
    cli.ok(*importing("tied", "--noweights"))
    assert RunDirectory(Path("ours")).steps() == []


def test_heads_are_never_guessed(cli):
    DEFINITION.unlink()
    assert "--num_heads" in cli.refused(*importing("untied"))
    cli.ok(*importing("untied", "--num_heads", "4"))
    model = RunDirectory(Path("ours")).read_config().model
    assert (model.encoder_layers, model.decoder_layers, model.hidden_size, model.heads) == (1, 2, 12, 4)


def test_a_subclass_is_read_and_not_run(cli):
    DEFINITION.write_text(
        "raise SystemExit\n"
        "class Mine(opennmt.models.Transformer):\n"
        "    def __init__(self):\n"
        "        super().__init__(None, None, DEPTH, WIDTH, 4, dropout=0.3)\n"
    )
    cli.ok(*importing("untied"))
    model = RunDirectory(Path("ours")).read_config().model
    assert (model.hidden_size, model.heads, model.dropout) == (12, 4, 0.3)


@pytest.mark.parametrize(("theirs", "ours"), [("opennmt.layers.gelu", "gelu_tanh"), ("tf.nn.silu", "swish")])
def test_each_activation_that_tfmp_has_is_imported(cli, theirs, ours):
    edit(DEFINITION, "num_heads=4", f"num_heads=4, ffn_activation={theirs}")
    cli.ok(*importing("untied"))
    assert RunDirectory(Path("ours")).read_config().model.activation == ours


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("num_heads=HEADS", "--num_heads"),
        ("num_heads=4, ffn_activation=tf.nn.tanh", "ffn_activation"),
        ("num_heads=4, position_encoder_class=None", "position_encoder_class"),
        ("num_heads=4, maximum_relative_position=20", "maximum_relative_position"),
        ("**options", "**"),
    ],
)
def test_a_model_that_would_compute_otherwise_is_refused(cli, argument, named):
    edit(DEFINITION, "num_heads=4", argument)
    message = cli.refused(*importing("untied"))
    assert named in message and "model_description.py:" in message


def test_another_model_type_than_the_run_had_is_refused(cli):
    DEFINITION.write_text('model = lambda: models.get_model_from_catalog("TransformerTiny")\n')
    assert "--model_type TransformerTiny" in cli.refused(*importing("untied"))


def test_a_moved_run_imports_from_another_folder(cli, originals, monkeypatch):
    edit("untied/checkpoint", '"ckpt-600"', '"/elsewhere/run/ckpt-600"')
    monkeypatch.chdir(originals.parent)
    cli.ok(*importing(originals / "untied"))
    assert RunDirectory(Path("ours")).steps() == [600]


def test_checkpoint_path_picks_the_weights(cli):
    shutil.move("untied", "average")
    cli.ok(*importing("untied", "--checkpoint_path", "average/ckpt-600.index"))
    assert RunDirectory(Path("ours")).steps() == [600]


def test_a_vocabulary_that_lists_unk_keeps_its_ids(cli):
    for path in ("words.en", "words.de"):
        edit(path, "<blank>", "<unk>")
    assert "<listed_unk>" in cli.ok(*importing("untied")).out
    assert our_scores(cli) == pytest.approx(their_scores("untied"), abs=0.01)


def test_another_vocabulary_is_refused_and_nothing_is_written(cli):
    edit("words.de", "</s>\n", "</s>\nZebras\n")
    assert "data.target_vocabulary" in cli.refused(*importing("untied"))
    assert not list(Path().glob("*ours*"))


@pytest.mark.parametrize("damage", ["truncated", "altered", "missing", "index"])
def test_a_damaged_checkpoint_is_refused(cli, damage):
    content = WEIGHTS.read_bytes()
    if damage == "missing":
        WEIGHTS.unlink()
    elif damage == "index":
        Path("untied/ckpt-600.index").write_bytes(b"no index")
    else:
        WEIGHTS.write_bytes(content[:1000] if damage == "truncated" else content[::-1])
    assert "ckpt-600 is damaged" in cli.refused(*importing("untied"))
