"""What is flagged in a translation, and how a glossary's terms are found."""

import pytest

from tests.support import tiny_config
from tfmp.data.examples import Examples
from tfmp.data.glossary import Glossary, read_glossary
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.errors import InputError
from tfmp.generate.numbers import changed_number
from tfmp.generate.review import Review

EN_DE = ("en", "de")
TERMS = [("dog", "Köter"), ("dog house", "Zwinger"), ("IT", "EDV"), ("car", "Wagen"), ("car", "PKW"), ("C++", "C++")]


@pytest.mark.parametrize(
    ("source", "translation", "language", "is_changed"),
    [
        ("$12,480.75", "12.480,75 $", "de", False),
        ("$12,480.75", "1.080,75 $", "de", True),
        ("12,480.75", "12\u202f480,75", "fr", False),
        ("12,480.75", "12\u2019480.75", "de-CH", False),
        ("1,500 mg", "1,500 mg", "de", True),
        ("1,500 mg", "1,500 mg", None, False),
        ("1.5 mg", "15 mg", "de", True),
        ("1,250,000", "12,50,000", "hi", False),
        ("in 2019", "\u0662\u0660\u0661\u0669", "ar", False),
        ("3 dogs and two cats", "drei Hunde und 2 Katzen", "de", True),
        ("3 dogs", "drei Hunde", "de", False),
        ("at 5:30 p.m. on 9/28/2019", "am 28.09.2019 um 17.30 Uhr", "de", False),
        ("1.5 million", "150\u4e07", "zh", False),
        ("Set to 10 V", "Auf 0 V stellen", "de", True),
        ("-20 to 5-10", "20 bis 5-10", "de", True),
        ("Take .5 mg", "5 mg nehmen", "de", True),
        ("$5 million", "5 Milliarden $", "de", True),
        ("$5m for 200 staff", "5 Mio. $ für 20.000 Leute", "de", True),
        ("2.5 billion at 9:00", "2.500 Millionen um 9", "de", False),
        ("It costs $100", "Es kostet Geld", "de", True),
        ("room 214", "Raum", "de", True),
        ("a room", "Raum 214", "de", True),
    ],
)
def test_a_number_may_change_its_separators_and_not_its_value(source, translation, language, is_changed):
    assert bool(changed_number(source, translation, ("en", language))) == is_changed


@pytest.mark.parametrize(
    ("source", "translation", "kinds"),
    [
        ("The pump must be off. Then open the red valve.", "Die Pumpe muss aus sein. Dann das rote Ventil öffnen.", []),
        ("The pump must be off. Then open the red valve.", "Die Pumpe muss aus sein.", ["omission"]),
        ("Before you open the valve, make sure that the pump is off and has cooled.", "Ventil öffnen.", ["omission"]),
        ("Before you open the valve, make sure that the pump is off.", "打开阀门前请确认泵已关闭。", []),
        ("It is good.", "Es ist gut und es ist gut und es ist gut und es ist gut.", ["loop"]),
        ("It is good.", "Es ist gutututututut.", ["loop"]),
        ("Go, go, go, go, go, go!", "Los, los, los, los, los, los!", []),
        ("See www.a.org/17 and {3}.", "Siehe www.a.org/17 und {3}.", []),
        ("Two dogs sit in cars.", "Zwei Straßenkötern sitzen im PKW.", []),
        ("Two dogs sit in cars.", "Zwei Hunde sitzen im Wagen.", ["term"]),
    ],
)
def test_what_is_flagged(source, translation, kinds):
    (found,) = Review(Glossary(TERMS, EN_DE)).check([source], [translation], EN_DE)
    assert [problem.kind for problem in found] == kinds


def test_the_usual_length_follows_the_job_and_the_summary_names_the_first_lines():
    review, source = Review(), "The quick brown fox jumps over the lazy dog and then runs far away into the woods"
    wordy = [" ".join(f"w{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(words)) for words in (45, 22)]
    assert Review().check([source], wordy[1:], EN_DE) == [[]]
    for line, problems in enumerate(review.check([source] * 25, [wordy[0]] * 20 + [wordy[1]] * 5, EN_DE), 1):
        review.count(line, problems)
    assert review.summary() == "5 of 25 line(s) are flagged: 5 with a likely omission (lines 21, 22, 23, ...)"


def test_a_term_is_found_inflected_longest_first_and_not_inside_another_word_or_a_code():
    source = "Dogs and a dog house, it cares for IT cards at www.dog.com in C++ cars"
    found = [(source[term.start : term.stop], term.text) for term in Glossary(TERMS, EN_DE).find(source)]
    assert found == [("Dogs", "dog"), ("dog house", "dog house"), ("IT", "IT"), ("C++", "C++"), ("cars", "car")]
    assert [term.start for term in Glossary([("\u9600\u95e8", "valve")], ("zh", "en")).find("\u5f00\u9600\u95e8")] == [
        1
    ]


@pytest.mark.parametrize(
    "table",
    [
        "dog,Köter\ncar,Wagen\n",
        "Term;Translation\r\n\r\ndog;Köter\r\ncar;Wagen\r\ncat;\r\n",
        "No.,German (Germany),French (France),English (United States)\n1,Köter,a,dog\n2,Wagen,b,car\n",
        "id,German,English\n1,Köter,dog\n2,Wagen,car\n",
    ],
)
def test_a_glossary_is_any_table(table, tmp_path):
    (path := tmp_path / "terms.csv").write_text(table)
    glossary = read_glossary(path, EN_DE)
    assert len(glossary) == 2 and [term.translations for term in glossary.find("dog car")] == [("Köter",), ("Wagen",)]
    with pytest.raises(InputError, match="no file"):
        read_glossary(tmp_path / "none.csv", EN_DE)


@pytest.mark.parametrize(
    ("language", "term", "forms", "others"),
    [
        ("de", "Ventil", "Ventile Sicherheitsventilen Ventilgehäuse", "Ventilator"),
        ("de", "Auto", "Autos Polizeiauto", "Autor"),
        ("de", "Halt", "Halts Zwischenhalt", "Inhalt"),
        ("de", "Öl", "Motoröl Öle", "Köln"),
        ("pl", "zawór", "zaworu", "zawód"),
        ("ko", "키", "키를", "커"),
    ],
)
def test_a_translation_may_be_inflected_or_in_a_compound_and_no_other_word_will_do(language, term, forms, others):
    glossary = Glossary([("x", term)], ("en", language))
    (found,) = glossary.find("x")
    assert [word for word in f"{forms} {others}".split() if glossary.form_in(word, found)] == forms.split()


def test_training_marks_most_terms_whose_translation_the_target_has_up_to_a_share(tmp_path):
    (path := tmp_path / "terms.tsv").write_text("car\tWagen\ncar\tPKW\ndog\tKöter\n")
    data = tiny_config(f"data.glossary={path}").data
    examples = Examples(data.train[0], data, tokenizers_for(data))
    sources = [examples.of((f"{n} cars, a dog", f"{n} PKWs, ein Hund"))[0].partition(" ")[2] for n in range(100)]
    assert set(sources) == {"| cars | PKW |, a dog", "cars, a dog"} and 60 < examples.marked_pairs < 90
    for n in range(100, 3000):
        examples.of((f"{n} cars", f"{n} PKWs"))
    assert examples.marked_pairs == pytest.approx(200 + 3000 / 6, abs=2)
