"""What is encoded comes back as it was, or the user is told."""

import json
from unittest.mock import Mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.data.corpus_files import parallel_corpus, prepare_arguments, save
from tests.support import FIXTURES
from tfmp.config import DataConfig
from tfmp.data.demo import demo_pairs
from tfmp.data.tokenizer import Tokenizer
from tfmp.data.tokenizer_training import tokenizers_for

TEXT = [*demo_pairs("test")[:60], ("a\tb \u2581", "c\td")]
FILES = "source: train.en, target: train.de"
OLD_MODEL = FIXTURES / "format_1" / "run" / "sentencepiece.model"
AWKWARD = [" ", "  ", "\t", "\u2581", "\u00a0", "\u200c", "\u2047", "\ufffd", "</s>", "<unk>", "<0x41>", "<2de>", "we "]
LINES = st.lists(st.one_of(st.text(st.characters(codec="utf-8"), max_size=6), st.sampled_from(AWKWARD))).map("".join)


def trained(folder, **keys):
    return tokenizers_for(DataConfig(train=(parallel_corpus(folder, TEXT),), **{"vocab_size": 450} | keys)).target


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def tokenizer(request, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("text"), sentencepiece_type=request.param, special_tokens=("<2de>", "a,b"))


@settings(max_examples=200)
@given(LINES.filter(str.strip))
@example("5\u00b2 m\u00b3, \u00bd kg\u00a0: \u4f60\u597d\uff0c\u4e16\u754c\uff01 \u0e17\u0e33 e\u0323\u0301 \U0001f9ea")
@example("\0\u2581 a\t\u2581\u2581  b\u2581")
def test_any_text_of_any_script_comes_back_exactly(tokenizer, line):
    (ids,) = tokenizer.encode([line])
    assert tokenizer.decode(ids) == line
    assert not {tokenizer.unknown_id, tokenizer.start_id, tokenizer.end_id} & set(ids)


def test_special_tokens_stay_whole(tokenizer):
    pieces = [tokenizer.tokens[index] for index in tokenizer.encode(["<2de> We pay a,b<2de>"])[0]]
    assert (pieces.count("<2de>"), pieces.count("a,b")) == (2, 1)


def test_normalising_and_going_without_bytes_can_be_asked_for(tmp_path):
    tokenizer = trained(tmp_path, normalization="nfkc", byte_fallback=False, vocab_size=150)
    assert tokenizer.decode(tokenizer.encode(["\uff37e  a\u207f\u03b2"])[0]) == "We an \u2047 "
    assert tokenizer.describe() == "150 pieces, without byte fallback; text is normalised"


def test_bytes_count_towards_the_size_unless_that_costs_sentences(tmp_path, capsys):
    assert (len(trained(tmp_path, vocab_size=340)), capsys.readouterr().err) == (340, "")
    assert len(trained(tmp_path, vocab_size=340, max_length=24)) > 340
    assert "so they are added" in capsys.readouterr().err


@pytest.mark.parametrize("tokens", ["['a b']", "['</s>']", "['']", "['<x>', '<x>']", "[[a]]", "<x>"])
def test_a_special_token_that_cannot_work_is_refused(cli, tmp_path, tokens):
    assert "data.special_tokens" in cli.refused(
        *prepare_arguments(tmp_path, FILES, settings=f"special_tokens: {tokens}")
    )


def test_a_given_model_says_how_many_target_lines_it_alters_and_which_keys_it_ignores(cli, tmp_path):
    pairs = demo_pairs("validation")[:9]
    parallel_corpus(tmp_path, [*pairs, ("one", "a\u207f"), ("two  ", "zwei"), ("three", "\u03b2")])
    given_model = f"sentencepiece_model: {OLD_MODEL}"
    outcome = cli.ok(*prepare_arguments(tmp_path, FILES, settings=f"{given_model}, byte_fallback: true"), "--json")
    assert json.loads(outcome.out)["altered_targets"] == 2
    assert "alters 2 of the 12 target lines" in outcome.err
    assert "In pair 10, 'a\u207f' becomes 'an'" in outcome.err
    assert "`data.byte_fallback` has no effect" in outcome.err
    arguments = prepare_arguments(tmp_path, FILES, settings=f"{given_model}, special_tokens: [<bt>]")
    assert "does not keep '<bt>'" in cli.refused(*arguments)


def test_the_end_token_in_text_is_text_to_a_word_list():
    tokenizer = Tokenizer(None, b"a\n</s>\nb\n")
    assert tokenizer.encode(["a </s> <s> b"]) == [[0, tokenizer.unknown_id, tokenizer.unknown_id, 2]]


@pytest.mark.parametrize(
    "line", ["{} 7\n", "{} 7 \n\n", "{}\t7\r\n", "{} 7 #fairseq:overwrite\n", "  7 {}\n", '"{}": 7,\n']
)
def test_a_vocabulary_with_counts_is_read_or_refused(cli, tmp_path, line):
    parallel_corpus(tmp_path, [("good day", "guten Tag")])
    save(tmp_path / "words", "".join(line.format(word) for word in ("good", "day", "guten", "Tag")))
    keys = "source_vocabulary: words, target_vocabulary: words"
    outcome = cli.run(*prepare_arguments(tmp_path, FILES, settings=keys), "--json")
    if line.startswith("{}"):
        assert json.loads(outcome.out)["unknown_rate"] == 0
    else:
        assert (outcome.code, "words:1: " in outcome.err) == (2, True)


@pytest.mark.parametrize(("count", "threads", "decoded"), [(1, 1, int), (1000, -1, list)])
def test_only_many_sentences_are_worth_starting_threads_for(tokenizer, monkeypatch, count, threads, decoded):
    """The search decodes each hypothesis alone, and starting threads for each would take longer than the search."""
    splitter = Mock(wraps=tokenizer._splitter)
    monkeypatch.setattr(tokenizer, "_splitter", splitter)
    assert tokenizer.decode_all(tokenizer.encode(["one"] * count)) == ["one"] * count
    assert splitter.encode.call_args.kwargs["num_threads"] == threads
    assert type(splitter.decode.call_args.args[0][0]) is decoded  # a flat list of ids starts no thread
