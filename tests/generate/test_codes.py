"""Inline codes, from a line or a corpus to the model and back. No model is needed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.generate.outputs import CODES, WORDS, codes_of, counted, nested, nests, translated
from tfmp.data.codes import find_codes
from tfmp.generate.parts import join_parts, split_line
from tfmp.generate.unmasking import unmasked


@pytest.fixture(scope="module")
def codes():
    return codes_of()


@pytest.fixture(scope="module")
def verbatim():
    return codes_of("data.mask_codes=false")


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Hi {name}, {0:N2} of ${total} and {{ user.id }}", ["{name}", "{0:N2}", "${total}", "{{ user.id }}"]),
        ("%1$s took %.2f s, %(n)d%% and %@", ["%1$s", "%.2f", "%(n)d", "%@"]),
        ("See https://a.org/x_(y)?q=1, or (www.b.de).", ["https://a.org/x_(y)?q=1", "www.b.de"]),
        ("\u8bf7a.b+c@d.co.uk\u3002", ["a.b+c@d.co.uk"]),
        ('<a href="x>y" download>go</a><br/><0>', ['<a href="x>y" download>', "</a>", "<br/>", "<0>"]),
        (
            "%username% %#@files@ %.1lf %zu %,d %1$tY %02d",
            ["%username%", "%#@files@", "%.1lf", "%zu", "%,d", "%1$tY", "%02d"],
        ),
        ("{1>Save<1} $(APP) {größe}\\n", ["{1>", "<1}", "$(APP)", "{größe}", "\\n"]),
        (
            "müller@bücher.de, https://a.org/東京 and www.a.org를",
            ["müller@bücher.de", "https://a.org/東京", "www.a.org"],
        ),
        ('<color=#f00><a @click="x">', ["<color=#f00>", '<a @click="x">']),
        ("%50si a 50%ige, 5 % of, x < y and z > 1, <your name here>, {a set, b}, @me, <2de> <3", []),
    ],
)
def test_what_is_a_code(text, found):
    assert [code.text for code in find_codes(text)] == found


@pytest.mark.parametrize(
    ("source", "shown", "output", "wanted", "repairs"),
    [
        ("Click <b>Save</b>, {0}.", "Click _1_ Save _2_, _3_.", "_3_, _1_ Sichern _2_.", "{0}, <b>Sichern</b>.", 0),
        ("<p><b>All of it</b><br/></p>", "All of it", "Alles", "<p><b>Alles</b><br/></p>", 0),
        ("(<i>a</i>) <b>b</b> c", "(_1_ a _2_) _3_ b _4_ c", "_3_ B _4_ (_1_ A _2_) C", "<b>B</b> (<i>A</i>) C", 0),
        (
            "H<sub>2</sub>O now<br/>here",
            "H _1_ 2 _2_ O now _3_ here",
            "H _1_ 2 _2_ O da _3_ so",
            "H<sub>2</sub>O da<br/>so",
            0,
        ),
        (
            "A <b>red dog</b> runs.",
            "A _1_ red dog _2_ runs.",
            "Ein roter Hund rennt.",
            "Ein <b>roter Hund</b> rennt.",
            2,
        ),
        ("Write to a@b.org.", "Write to _1_.", "Schreiben Sie an.", "Schreiben Sie an a@b.org.", 1),
        ("x <b>y</b> z", "x _1_ y _2_ z", "X _2_ Y _1_ Z", "X <b>Y</b> Z", 1),
        ("x <b>y</b> z", "x _1_ y _2_ z", "X _1_ _2_ Y Z", "X <b></b>Y Z", 1),
        ("Hi %s, bye", "Hi _1_, bye", "Hallo _1_, _1_ tschüs", "Hallo %s, tschüs", 1),
        ("The www.a.de site", "The _1_ site", "Die _1_-Seite", "Die www.a.de -Seite", 0),
        ("Open a_1_b, {0}", "Open a_1_b, _2_", "a_1_b öffnen, _2_", "a_1_b öffnen, {0}", 0),
        ("Press <b>OK</b> now", "Press _1_ OK _2_ now", "\u6309_1_\u597d_2_\u5427", "\u6309<b>\u597d</b>\u5427", 0),
    ],
)
def test_what_the_model_sees_and_what_comes_of_its_output(codes, source, shown, output, wanted, repairs):
    masked = codes.mask(source, codes.find(source))
    text, made = unmasked(masked, output)
    assert (masked.text, text, len(made)) == (shown, wanted, repairs)


@pytest.mark.parametrize(
    "source", ["<b>a</b>/<b>b</b>", "Say <x/> <y/> ok", "Use <x/> .NET", "Files: .<b>txt</b> ok", "5\xa0<b>kg</b>\tnet"]
)
def test_a_model_that_copies_its_input_gives_the_source_back(codes, source):
    masked = codes.mask(source, codes.find(source))
    assert unmasked(masked, masked.text) == (source, [])


@settings(max_examples=150)
@given(nested([*WORDS, *CODES], ["<b>{}</b>", "<i>{}</i>", '<a href="x. Y">{}</a>']), st.booleans(), st.data())
def test_whatever_the_model_writes_each_code_comes_out_once_and_tags_nest(codes, verbatim, line, is_masked, data):
    result = translated(codes if is_masked else verbatim, line, data.draw)
    assert counted(result) == counted(line) and nests(result)


def test_sentences_end_among_tags_and_never_inside_one():
    line = '<p>See <a title="Hi. There">it</a>.</p><p>{0} left.<br/>Go to www.a.org. <b>Now.</b></p>'
    parts = split_line(line, codes=find_codes(line))
    assert parts.texts == [
        '<p>See <a title="Hi. There">it</a>.</p>',
        "<p>{0} left.",
        "<br/>Go to www.a.org.",
        "<b>Now.</b></p>",
    ]
    assert join_parts(*parts) == line
    assert all(counted(line) >= counted(part) for part in split_line(line, len, 4, find_codes(line)).texts)


def test_a_pair_teaches_only_the_codes_that_both_sides_have(codes):
    pair = "<p>Send {0} to <b>{1}</b> at www.a.com</p>", "<p>An <b>{1}</b> unter www.a.de {0} senden</p>"
    assert codes.mask_pair(*pair) == (
        "Send _1_ to _2_ _3_ _4_ at www.a.com",
        "An _2_ _3_ _4_ unter www.a.de _1_ senden",
    )
    assert codes.mask_pair(*pair, or_not=True) == pair


def test_a_model_s_own_tags_are_shown_as_they_are_and_only_its_markup_is_kept_in_place():
    codes, source = codes_of("data.special_tokens=[<polite>, <b>, </b>]"), "Go <polite> <b>now</b> {0}"
    masked = codes.mask(source, codes.find(source))
    assert masked.text == "Go <polite> <b>now</b> _1_"
    assert unmasked(masked, "Geh <b>jetzt _1_")[0] == "Geh <b>jetzt</b> {0}"
