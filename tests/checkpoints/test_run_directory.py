import json
import resource
import shutil
import signal

import numpy as np
import pytest

from tests.steps import flat
from tests.support import events, tiny_arguments
from tfmp.checkpoints.averaging import average_checkpoints
from tfmp.checkpoints.manifest import Selection
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import read_checkpoint, write_checkpoint
from tfmp.checkpoints.writer import CheckpointWriter
from tfmp.errors import InputError

pytestmark = pytest.mark.framework


@pytest.fixture
def run(trained_run, tmp_path):
    return RunDirectory(shutil.copytree(trained_run, tmp_path / "run"))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda folder: truncate(folder / "adam_mean.safetensors"),
    "altered": lambda folder: flip_a_bit(folder / "weights.safetensors"),
    "missing": lambda folder: (folder / "scalars.safetensors").unlink(),
    "cut manifest": lambda folder: truncate(folder / "checkpoint.json"),
    "edited manifest": lambda folder: (manifest := folder / "checkpoint.json").write_text(
        manifest.read_text().replace('"step": 200', '"step": 201')
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_named(run, kind, capsys):
    DAMAGE[kind](run.step_folder(200))
    assert run.newest_intact().manifest.progress.step == 150
    assert "step-00000200" in capsys.readouterr().err
    with pytest.raises(InputError, match="damaged"):
        read_checkpoint(run.step_folder(200))


def test_training_goes_on_from_the_last_good_one_with_no_step_twice(cli, run):
    DAMAGE["truncated"](run.step_folder(200))
    (run.checkpoints / ".step-00000250.partial").mkdir()  # as a kill during a save leaves it
    settings = ("train.max_steps=152", "data.train.0.split=test", "data.eval=null", "data.allow_change=true")
    log = cli.ok("train", *tiny_arguments(run.path, *settings)).err
    assert "resuming from step 150" in log
    assert "from the start of the data" in log
    assert [event["step"] for event in events(run.path, "train")] == [50, 100, 150, 152]
    assert sorted(path.name for path in run.checkpoints.iterdir())[:2] == ["damaged-step-00000200", "step-00000050"]


def test_with_every_checkpoint_damaged_training_does_not_start_afresh(cli, run):
    for step in run.steps():
        DAMAGE["altered"](run.step_folder(step))
    assert "Every checkpoint" in cli.refused("train", *tiny_arguments(run.path))


def test_a_failed_write_loses_and_prunes_nothing(run):
    """A limit on file size stands in for a full disk."""
    newest = run.newest_intact()
    newest.manifest.progress.step = 250
    writer = CheckpointWriter(run, keep=1)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        writer.save(newest.manifest, lambda: newest.state, print)
        with pytest.raises(InputError, match=r"Cannot write .*step-00000250.*Free some space"):
            writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(list(run.checkpoints.iterdir())) == len(run.steps()) == 4
    writer.save(newest.manifest, lambda: newest.state, print)
    writer.wait()
    assert run.steps() == [250]


def test_a_second_run_in_the_same_directory_is_refused(cli, run):
    with run.locked():
        assert "Another tfmp process" in cli.refused("train", *tiny_arguments(run.path))


def test_a_folder_of_the_users_own_is_not_overwritten(cli, tmp_path):
    (tmp_path / "config.yml").write_text("# mine")
    assert "would overwrite its config.yml" in cli.refused("train", *tiny_arguments(tmp_path))


def test_a_replaced_tokenizer_is_refused(cli, run):
    (run.path / "source.vocab").write_text("a\nb\n")
    assert "the tokenizer" in cli.refused("translate", "--model_dir", run.path)


def test_a_newer_format_is_refused_and_not_passed_over(run):
    manifest = run.step_folder(200) / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="Upgrade tfmp"):
        run.newest_intact()


def test_the_default_checkpoint_is_a_current_average_else_the_best_else_the_newest(cli, run):
    def chosen(choice=None):
        return run.select(choice)[0].folder.name

    def save_as(step, best_step):
        newest = run.newest_intact()
        newest.manifest.progress.step, newest.manifest.progress.selection = step, Selection(best_step=best_step)
        write_checkpoint(run.step_folder(step), newest.manifest, newest.state)

    assert chosen() == "step-00000200"
    save_as(200, best_step=100)
    assert chosen() == "step-00000100"
    average_checkpoints(run, 3, wins=lambda _: True)
    assert chosen() == "average"
    expected = np.mean([flat(run.select(str(step))[0].state["weights"]) for step in (100, 150, 200)], axis=0)
    np.testing.assert_allclose(flat(run.select(None)[0].state["weights"]), expected, atol=1e-6)
    save_as(250, best_step=100)
    assert [chosen(c) for c in (None, "latest", "average", "50")] == [
        "step-00000100",
        "step-00000250",
        "average",
        "step-00000050",
    ]
    assert "[50, 100, 150, 200, 250]" in cli.refused("translate", "--model_dir", run.path, "--checkpoint", 7)
    assert "not 9" in cli.refused("average", "--model_dir", run.path, "--last", 9)


def test_the_moving_average_is_used_and_the_raw_weights_are_kept(run):
    newest = run.newest_intact()
    halved = {name: weight / 2 for name, weight in newest.state["weights"].items()}
    write_checkpoint(newest.folder, newest.manifest, newest.state | {"ema": halved})
    selected = run.select(None)[0]
    assert np.array_equal(flat(selected.inference_weights(raw=True)), 2 * flat(selected.inference_weights()))
