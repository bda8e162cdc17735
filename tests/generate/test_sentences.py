# ruff: noqa: RUF001
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny_config
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.generate.parts import join_parts, split_line
from tfmp.generate.sentences import is_visible
from tfmp.generate.source_tags import SourceTags
from tfmp.generate.translation import Translation, best_joined

# A bar marks the end of a sentence.
EXAMPLES = [
    "Dr. Smith gave 3.5 mg, e.g. in tea.| Prof. Dr. Lee did not.",
    'He asked: "Why?"| Nobody knew!|  "Why?" she said.',
    "J. K. Rowling met the U.S. Army on Jan. 5 at No. 10.| It rained.",
    "Take vitamin C.| Never take more than 4.| Children take 2.",
    "We sell pens, ink, etc. and paper.| 40 people work here.",
    "Am 3. Mai, z. B. beim 21. Geburtstag, d. h. am 3. 5. 2020, kam er.| Sie nicht.",
    "1. Open the lid.| 2. Fill it.| 🙂 Done! 🙂",
    "See example.com/a.B or file.TXT... and wait.| <b>Stop.</b>| <i>Go.</i>",
    "take two tablets.| never take four .| keep them dry",
    "« Viens ! »| Il est venu.| ¿Qué?| ¡Nada!",
    "Это т. е. дом А. С. Пушкина.| Τι είναι;| Σπίτι.",
    "今天下雨。|他说：“好！”|价格是3.5元？|好",
    "「行こう。」と言った。|はい。",
    "यह घर है।| वह बड़ा है।| هل هذا بيت؟| نعم.| 집입니다.| 큽니다.",
    "สวัสดีครับ| ผมชื่อ สมชาย",
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_line_is_cut_where_its_sentences_end(example):
    assert split_line(example.replace("|", "")).texts == [sentence.strip() for sentence in example.split("|")]


@given(st.text("aB .\t\x01\u200bä你。\U0001f9ea", max_size=200), st.integers(1, 30))
def test_the_parts_fit_and_with_their_gaps_make_the_line(line, most):
    texts, gaps = split_line(line, len, most)
    assert all(0 < len(text) <= most for text in texts)
    assert "".join(map(str.__add__, gaps, [*texts, ""])) == line


@pytest.mark.parametrize("unit", [".", " ", "a.", ". ", '."', "1. ", "a", "\u200b", ". <a"])
def test_a_long_line_of_one_sign_takes_little_time(unit):
    began = time.process_time()
    split_line("A" + unit * 20_000)
    assert time.process_time() - began < 3


def test_spacing_is_kept_but_a_single_space_follows_the_script():
    texts = ["Ja.", "好。", "好。", "Nein.", "So."]
    assert join_parts(texts, ["  ", "", " ", " ", "\t\n", " "]) == "  Ja. 好。好。 Nein.\t\nSo. "


def test_the_n_best_of_a_line_are_the_best_combinations():
    first, second = (
        [Translation(text, -1, score) for text, score in each.items()]
        for each in ({"A": -1, "B": -2, "C": -9}, {"x": -1, "y": -5})
    )
    found = best_joined([first, second], ["", " ", ""])
    assert found == [Translation("A x", -2, -1), Translation("B x", -2, -1.5), Translation("A y", -2, -3)]


def test_what_is_visible():
    assert not is_visible(" \u200b\ufeff\u00ad\u200f\u2060\0\u3164\ufe0f\u2800\U000e0041")
    assert all(map(is_visible, ".a\u0301\ue000"))


def test_tags_that_begin_a_line_are_told_from_its_text_and_from_markup():
    source = tokenizers_for(tiny_config().data).source
    tags = SourceTags.of(tiny_config('data.special_tokens=["<polite>", "<b>", "</b>"]'), source)
    assert tags.split("<polite> >>deu<< <b> Go.", "") == ("<polite> >>deu<< ", "<b> Go.")
    assert tags.split("task: Go.", "task: ") == tags.split("Go.", "task: ") == ("task: ", "Go.")
