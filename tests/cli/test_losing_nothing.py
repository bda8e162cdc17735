"""Ways in which a command could lose a user's steps or files."""

import gzip
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT, events, tiny_arguments
from tfmp.checkpoints import averaging, run_directory
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import read_checkpoint
from tfmp.files import remove_directory
from tfmp.signals import stop_signals

pytestmark = pytest.mark.framework
LINE = "We will buy two books.\n"


def wins(average):
    return True


@pytest.fixture
def run(trained_run, tmp_path):
    return RunDirectory(shutil.copytree(trained_run, tmp_path / "run"))


@pytest.fixture
def translate(cli, trained_run, tmp_path):
    (tmp_path / "in").write_text(LINE)
    common = ("translate", "--model_dir", trained_run, "--device", "cpu", "--beam_size", 1, "--input", tmp_path / "in")
    return lambda output: cli.run(*common, "--output", output)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_even_when_the_log_is_dead(cli, tmp_path, number):
    arguments = tiny_arguments(tmp_path, "train.max_steps=100000", "xla=false")
    process = cli.start("train", *arguments, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    assert any(line.startswith("step 2 ") for line in process.stderr)
    process.stderr.close()
    logged = len(events(tmp_path, "train"))
    while len(events(tmp_path, "train")) < logged + 2 and process.poll() is None:  # it trains on
        time.sleep(0.05)
    process.send_signal(number)
    assert process.wait() == 75
    assert RunDirectory(tmp_path).steps() == [events(tmp_path, "train")[-1]["step"]]


def test_a_hang_up_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert signal.SIGHUP not in stop_signals()
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(("redirection", "code", "said"), [("2>&-", 0, ""), (">&-", 2, "Cannot write to stdout")])
def test_a_closed_stream_gives_no_traceback(redirection, code, said):
    command = f'"{sys.executable}" -m tfmp prepare --config tests/fixtures/tiny.yml {redirection}'
    finished = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert (finished.returncode, said in finished.stderr) == (code, True)


def test_translate_refuses_to_write_over_its_input_by_any_name(cli, trained_run, translate, tmp_path):
    (tmp_path / "link").hardlink_to(tmp_path / "in")
    assert translate(tmp_path / "link").code == 2
    with (tmp_path / "in").open() as redirected:
        process = cli.start("translate", "--model_dir", trained_run, "--output", tmp_path / "in", stdin=redirected)
    assert ("is the input file too" in process.communicate()[1], process.returncode) == (True, 2)
    assert (tmp_path / "in").read_text() == LINE


def test_an_old_output_is_replaced_only_by_a_finished_one_and_keeps_its_link_and_mode(translate, tmp_path):
    (old := tmp_path / "old").write_text("precious")
    old.chmod(0o640)
    (tmp_path / "out").symlink_to(old)
    (tmp_path / "in").write_bytes(gzip.compress(LINE.encode())[:-9])
    assert translate(tmp_path / "out").code == 2
    assert (old.read_text(), sorted(path.name for path in tmp_path.iterdir())) == ("precious", ["in", "old", "out"])
    (tmp_path / "in").write_text(LINE)
    assert translate(tmp_path / "out").code == 0
    assert (old.read_text().count("\n"), "precious" in old.read_text(), old.stat().st_mode & 0o777) == (1, False, 0o640)


def test_translate_writes_to_a_named_pipe_and_to_gzip(translate, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        piped = pool.submit(pipe.read_text)
        assert translate(pipe).code == translate(tmp_path / "out.gz").code == 0
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()).decode() == piped.result()
    assert piped.result().strip()


def test_export_fills_an_existing_folder_rather_than_replace_it(cli, trained_run, tmp_path):
    inode = tmp_path.stat().st_ino
    cli.ok("export", "--model_dir", trained_run, "--format", "keras", "--output_dir", tmp_path)
    assert tmp_path.stat().st_ino == inode
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.keras", "sentencepiece.model"]


def test_train_does_not_start_afresh_over_an_average(cli, run):
    averaging.average_checkpoints(run, 2, wins)
    for step in run.steps():
        remove_directory(run.step_folder(step))
    assert "train.init_from" in cli.refused("train", *tiny_arguments(run.path))
    assert run.select(None)[0].manifest.averaged_steps == [150, 200]


def test_an_average_is_rebuilt_for_a_step_trained_again_and_for_another_count(cli, run):
    averaging.refresh_average(run, 2, wins)
    remove_directory(run.step_folder(200))
    cli.ok("train", *tiny_arguments(run.path, "train.max_steps=200", "train.log_every=50", "xla=false"))
    assert run.select(None)[1] == "the newest"
    for last, steps in ((2, [150, 200]), (3, [100, 150, 200])):
        averaging.refresh_average(run, last, wins)
        assert run.select(None)[0].manifest.averaged_steps == steps
    remove_directory(run.step_folder(50))
    remove_directory(run.step_folder(100))
    averaging.refresh_average(run, 3, wins)  # it has more than is left, so it stays
    assert run.select(None)[0].manifest.averaged_steps == [100, 150, 200]


@pytest.mark.parametrize("module", [averaging, run_directory])
def test_a_checkpoint_that_is_pruned_while_it_is_read_is_not_called_damaged(run, monkeypatch, capsys, module):
    def read_as_training_moves_on(folder, groups):
        if folder == run.step_folder(200):
            folder.rename(run.step_folder(250))
        return read_checkpoint(folder, groups)

    monkeypatch.setattr(module, "read_checkpoint", read_as_training_moves_on)
    assert averaging.average_checkpoints(run, 2, wins)[-1] in (200, 250)
    assert run.newest_intact().folder == run.step_folder(250)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("left", ["", "data: [unclosed"])
def test_a_run_whose_config_is_damaged_resumes_with_the_one_given(cli, run, left):
    run.config_file.write_text(left)
    assert (
        "resuming from step 200" in cli.ok("train", *tiny_arguments(run.path, "train.max_steps=201", "xla=false")).err
    )
    assert run.read_config().train.max_steps == 201
