"""`translate` leaves without unloading the framework."""

import pytest

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.mark.parametrize("has_plugin", [False, True])
def test_nothing_that_was_written_is_lost(cli, trained_run, tmp_path, has_plugin):
    notes, plugin = tmp_path / "notes", tmp_path / "noting.py"
    plugin.write_text(f"notes = open({str(notes)!r}, 'w')\nnotes.write('kept')\n")
    with cli.start("translate", "--model_dir", trained_run, *["--plugin", plugin] * has_plugin) as process:
        out, err = process.communicate("one\ntwo\n")
    assert (process.returncode, out.count("\n")) == (0, 2), err
    assert not has_plugin or notes.read_text() == "kept"
