import gzip
import io
import json
import os

import pytest

from tests.data.corpus_files import prepare_arguments, save
from tfmp.data.readers.lines import MAX_LINE_CHARACTERS, line_groups, read_lines
from tfmp.data.readers.opening import open_bytes
from tfmp.data.readers.two_files import read_two_files
from tfmp.errors import InputError

TEXT = "Grüße\n\n你好\n"


class Trickle(io.BytesIO):
    """A pipe that gives one byte at a time."""

    def read1(self, size=-1):
        return self.read(1)

    def seekable(self):
        return False


def parallel(folder, source, target, encoding=None):
    return list(read_two_files(save(folder / "a.en", source), save(folder / "a.de", target), encoding))


@pytest.mark.parametrize("inside", ["\r", "\x85", "\u2028", "\u2029", "\f", "\v", "\x1c"])
def test_only_a_line_feed_ends_a_line(tmp_path, inside):
    assert parallel(tmp_path, f"a{inside}b\r\nc\r\n", "x\ny\n") == [(f"a{inside}b", "x"), ("c", "y")]


def test_sides_of_unequal_length_are_refused_with_paths_and_counts(tmp_path):
    with pytest.raises(InputError, match=r"a\.en has 100 lines and .*a\.de has 101"):
        parallel(tmp_path, "a\n" * 100, "b\n" * 101)


@pytest.mark.parametrize("target", ["x\ny", "x\ny\n\n \n"])
def test_how_a_file_ends_is_no_mismatch(tmp_path, target):
    assert parallel(tmp_path, "a\nb\n", target) == [("a", "x"), ("b", "y")]


def test_blank_last_lines_do_not_hide_a_missing_line(tmp_path):
    with pytest.raises(InputError, match="has 4 lines"):
        parallel(tmp_path, "a\nc\n\n\n", "x\ny\nz\n\n\n")


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_pipe_gives_the_same_lines_in_any_unicode_encoding(stream, encoding):
    groups = line_groups(stream(TEXT.replace("\n", "\r\n").encode(encoding)), "stdin")
    assert [line for group in groups for line in group] == ["Grüße", "", "你好"]


def test_a_file_comes_in_one_group_though_it_was_peeked_at(tmp_path):
    with open_bytes(save(tmp_path / "long", "a line\n" * 5000)) as stream:
        assert list(map(len, line_groups(stream, "long"))) == [5000]


def test_a_line_is_given_before_the_next_arrives():
    pipe = Trickle(b"first\nsecond\n")
    assert next(line_groups(pipe, "stdin")) == ["first"]
    assert pipe.read() == b"second\n"


def test_marks_left_by_joining_files_are_dropped(tmp_path):
    assert list(read_lines(save(tmp_path / "a", "a\n".encode("utf-8-sig") * 2))) == ["a", "a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\nK\xe4se\n", "a:3: .*not UTF-8.*cp1252"),
        (b"a line of text\n" * 100_000 + b"\xff\n", "a:100001: "),
        (b"a long first line\nb\0\n", "a:2: a NUL"),
        (b"a\rb\rc\r", "a:1: .*CR alone"),
        (b"a\n" + b"b" * (MAX_LINE_CHARACTERS + 1) + b"\n", "a:2: a line of over 1,048,576"),
        (gzip.compress(TEXT.encode() * 50)[:-12], "incomplete compressed"),
        (b"7z\xbc\xaf\x27\x1c", "7-Zip"),
        (b"PK\x03\x04\x14\0", "spreadsheet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_lines_of_text_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list(read_lines(save(tmp_path / "a", content)))


def test_a_line_at_the_limit_is_read(tmp_path):
    assert list(map(len, read_lines(save(tmp_path / "a", "b" * MAX_LINE_CHARACTERS + "\n")))) == [MAX_LINE_CHARACTERS]


def test_a_stated_encoding_is_used_and_never_garbles_utf8(tmp_path):
    assert parallel(tmp_path, "café\n".encode("utf-8-sig"), "Käse\n".encode("cp1252"), "cp1252") == [("café", "Käse")]
    with pytest.raises(InputError, match=r"a\.en is UTF-8"):
        parallel(tmp_path, "café\n", "Käse\n".encode("cp1252"), "cp1252")


def test_a_c_locale_changes_nothing(cli, tmp_path):
    folder = tmp_path / "Übung (2)"
    folder.mkdir()
    save(folder / "my pairs.tsv", "Hello.\t你好。\n")
    locale = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = cli.start(*prepare_arguments(folder, "path: my pairs.tsv"), "--show", 5, env=os.environ | locale)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert json.loads(out) == {"source": "Hello.", "target": "你好。"}
