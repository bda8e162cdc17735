import pytest

from tfmp.errors import InputError
from tfmp.generate.metrics import TextMetrics

CHINESE, THAI = "\u6211\u7231\u4f60", "\u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35"


def tokeniser_of(*arguments):
    try:
        return TextMetrics(*arguments).measure(["a"], ["a"])["bleu_signature"].split("tok:")[1].split("|")[0]
    except InputError as error:  # MeCab is an extra
        return str(error)


@pytest.mark.parametrize(
    ("languages", "tokeniser"),
    [
        (("zh-CN", "Chinese", "zho_Hant", "yue", "\u4e2d\u6587"), "zh"),
        (("ja", "Japanese", "jpn_Jpan"), "ja-mecab"),
        (("kor", "korean"), "ko-mecab"),
        (("th", "Thai", "dz", "Burmese"), "char"),
        (("de", "German", "yor", "target", None), "13a"),
    ],
)
def test_a_language_gets_its_tokeniser_by_code_or_by_name(languages, tokeniser):
    assert [language for language in languages if tokeniser not in tokeniser_of(language)] == []


def test_references_without_spaces_decide_where_the_language_says_nothing():
    assert [tokeniser_of("tgt", [text]) for text in (CHINESE, THAI, f"Das hei\u00dft {CHINESE}")] == [
        "zh",
        "char",
        "13a",
    ]


def test_training_goes_on_without_mecab():
    assert tokeniser_of("Japanese", [], True).startswith(("char", "ja-mecab"))


@pytest.mark.parametrize("blank", ["", " \u200b"])
def test_a_blank_reference_is_no_reference(blank):
    short, references = ["the dog runs in the"] * 2, ["the dog runs in the park with a red ball all day long"] * 2
    metrics = TextMetrics("en")
    alone, with_blanks = (metrics.measure(short, references, *more) for more in ((), [[blank] * 2]))
    assert (with_blanks["bleu"], with_blanks["chrf"]) == (alone["bleu"], alone["chrf"])
    compared = metrics.compare(short, references, [references, [blank] * 2])
    assert compared["bleu"]["difference"] == pytest.approx(alone["bleu"] - 100)
