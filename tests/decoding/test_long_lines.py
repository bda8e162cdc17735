from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny_config
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.decoding.long_lines import join_parts, split_line


def parts_of(line, most_tokens):
    tokenizer = tokenizers_for(tiny_config().data).source
    parts = split_line(line, tokenizer, most_tokens)
    assert all(0 < len(ids) <= most_tokens for ids in parts)
    return [tokenizer.decode(ids) for ids in parts]


def test_a_line_is_cut_where_its_sentences_end():
    sentences = [
        "Dr. Lee paid on 3. May, e.g. in cash.",
        '"Why?"',
        "\u597d\u3002",
        "Fine!",
        "\u0418 \u0442. \u0434.",
        "The end",
    ]
    assert parts_of(" ".join(sentences), 99) == sentences


@given(st.text("ab .\u00e4\u4f60\u3002\U0001f9ea", max_size=200), st.integers(5, 30))
def test_no_character_is_lost_or_broken(line, most_tokens):
    assert "".join(parts_of(line, most_tokens)).replace(" ", "") == line.replace(" ", "")


def test_parts_are_joined_with_a_space_where_the_script_has_them():
    assert join_parts(["Ja.", "\u597d\u3002", "\u597d\u3002", "Nein."]) == "Ja. \u597d\u3002\u597d\u3002 Nein."
