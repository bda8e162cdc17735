"""What holds for every one-file format."""

import contextlib
import gzip
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpus_files import PAIRS, WRITERS, read, refusal, save
from tfmp.config import Corpus, DataConfig
from tfmp.data.readers import read_pairs
from tfmp.data.readers.two_files import read_two_files
from tfmp.errors import InputError

SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no last newline": lambda text: text.rstrip("\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n") + "\n\n",
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}
CHARACTERS = st.sampled_from("\"',;|\\<>&{}[] \x85\u2028") | st.characters(categories=("L", "M", "N", "P", "S"))
SENTENCES = st.text(CHARACTERS, max_size=12).map(lambda text: text.strip(" "))
PAIR_LISTS = st.lists(st.tuples(SENTENCES, SENTENCES).filter(lambda pair: "".join(pair).strip()), max_size=8)
SYNTAX = st.sampled_from([*(bytes([byte]) for byte in b'\t\n\r",;[]{}:<>&\\\0'), b"\\ud800", b"en", b"de", b"<tu>"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_pairs(folder, capsys, name, saved):
    path = folder / f"{saved} {name.upper()}{'.gz' if 'gzip' in saved else ''}"
    assert read(path, SAVED[saved](WRITERS[name](PAIRS))) == PAIRS
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", WRITERS)
def test_a_bad_byte_is_refused_with_its_line(folder, name):
    content = WRITERS[name](PAIRS).encode().replace(b"late", b"l\xe4te")
    line = content[: content.index(b"l\xe4te")].count(b"\n") + 1
    assert f"{name}:{line}: " in refusal(folder / name, content)


@pytest.mark.parametrize("name", WRITERS)
@given(pairs=PAIR_LISTS)
def test_no_pair_is_lost_doubled_or_shifted(folder, name, pairs):
    pairs = PAIRS + pairs
    assert read(folder / name, WRITERS[name](pairs)) == pairs


@given(pairs=st.lists(st.tuples(SENTENCES, SENTENCES)), ending=st.sampled_from(["\n", "\r\n"]))
def test_parallel_text_keeps_every_line_beside_its_own(folder, pairs, ending):
    paths = [save(folder / str(side), "".join(pair[side] + ending for pair in pairs)) for side in (0, 1)]
    assert list(read_two_files(*paths)) == pairs


@pytest.mark.parametrize("name", WRITERS)
@given(
    start=st.integers(0, 300) | st.just(0),
    removed=st.sampled_from([0, 1, 5, 1000]),
    junk=st.lists(SYNTAX | st.binary(max_size=4), max_size=12).map(b"".join),
    keys=st.sampled_from([{}, {"skip_bad_rows": True}, {"header": True}, {"source_column": 3, "target_column": 1}]),
)
def test_any_bytes_give_text_or_a_message(folder, name, start, removed, junk, keys):
    clean = WRITERS[name](PAIRS).encode()
    try:
        pairs = read(folder / name, clean[:start] + junk + clean[start + removed :], **keys)
    except InputError as error:
        assert name in str(error)
    else:
        assert all(b"\n" not in text.encode() for pair in pairs for text in pair)


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\0\0\xfe\xff"]), st.binary(), st.binary())
def test_parallel_text_of_any_bytes_gives_no_traceback(folder, magic, source, target):
    with contextlib.suppress(InputError):
        list(read_two_files(save(folder / "0", magic + source), save(folder / "1", target)))


@pytest.mark.parametrize("name", ["plain.tsv", "header.csv", "flat.jsonl", "nested_array.json", "memory.tmx"])
def test_a_file_is_streamed(folder, name):
    pairs = [(f"{number}. " + "word " * 1000 + "end", f"Satz {number}.") for number in range(6000)]
    path = save(folder / name, WRITERS[name](pairs))
    tracemalloc.start()
    try:
        found = read_pairs(Corpus(path=path), DataConfig(source_language="en", target_language="de"))
        assert all(ours == theirs for ours, theirs in zip(found, pairs, strict=True))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
        path.unlink()
