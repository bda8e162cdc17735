import pytest

from tests.data.corpus_files import PAIRS, as_tmx, read, refusal, save


def test_an_old_memory_with_an_absent_dtd(tmp_path):
    content = as_tmx(PAIRS, ("EN-US", "DE-de"), '<!DOCTYPE tmx SYSTEM "tmx11.dtd">').replace("xml:lang", "lang")
    assert read(tmp_path / "a.tmx", content) == PAIRS


def test_one_side_s_formatting_notes_and_line_breaks_are_not_text(tmp_path):
    segment = '\n  <bpt i="1">&lt;b&gt;</bpt>One<ept i="1">&lt;/b&gt;</ept>\n  <hi>two</hi><![CDATA[ <3]]>'
    content = as_tmx([(segment, "x")], quote=str).replace("<seg>", "<note>no</note><seg>")
    assert read(tmp_path / "a.tmx", content) == [("One two <3", "x")]


def test_formatting_that_both_sides_have_becomes_tags_matched_across_them(tmp_path):
    source = '<bpt i="1" x="7">&lt;b&gt;</bpt>One<ept i="1">&lt;/b&gt;</ept> <ph x="8" type="image">i</ph> <ph>{0}</ph>'
    target = (
        '<ph x="8" type="image">i</ph> <bpt i="2" x="7">&lt;b&gt;</bpt>Eins<ept i="2">&lt;/b&gt;</ept> <ph>{0}</ph>'
    )
    wanted = [("<g_7>One</g_7> <x_8/> {0}", "<x_8/> <g_7>Eins</g_7> {0}")]
    assert read(tmp_path / "a.tmx", as_tmx([(source, target)], quote=str)) == wanted


def test_a_unit_without_one_language_is_an_empty_pair(tmp_path):
    content = as_tmx(PAIRS).replace('"de"', '"fr"', 1)
    assert read(tmp_path / "a.tmx", content) == [("", ""), *PAIRS[1:]]


def test_columns_choose_among_variants(tmp_path):
    content = as_tmx([("a", "b", "c")], ("en", "de-AT", "de-CH"))
    assert "'de-AT' and 'de-CH'" in refusal(tmp_path / "a.tmx", content)
    assert read(tmp_path / "a.tmx", content, source_column="en", target_column="de_ch") == [("a", "c")]


@pytest.mark.parametrize(("declared", "actual"), [("windows-1252", "cp1252"), ("UTF-16", "utf-8"), ("GB18030",) * 2])
def test_the_declared_encoding(tmp_path, declared, actual):
    content = as_tmx(PAIRS, prolog=f'<?xml version="1.0" encoding="{declared}"?>').encode(actual)
    assert read(tmp_path / "a.tmx", content) == PAIRS


@pytest.mark.parametrize(
    "doctype",
    [
        'SYSTEM "{dtd}"',
        '[<!ENTITY word SYSTEM "{text}">]',
        '[<!ENTITY % outer SYSTEM "{dtd}"> %outer;]',
        '[<!ENTITY half "ha"><!ENTITY word "&half;&half;">]',
    ],
)
def test_no_dtd_or_entity_is_loaded(tmp_path, doctype):
    files = {"dtd": save(tmp_path / "a.dtd", '<!ENTITY word "loaded">'), "text": save(tmp_path / "a.txt", "loaded")}
    content = as_tmx([("&word;", "x")], prolog=f"<!DOCTYPE tmx {doctype.format(**files)}>", quote=str)
    assert "needs a DTD" in refusal(tmp_path / "a.tmx", content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_tmx(PAIRS, ("en", "fr")), "the languages are 'en', 'fr'"),
        (as_tmx(PAIRS)[:-30], ":6: not well-formed"),
        ("\n\n" + as_tmx([("a & b", "c")], quote=str), ":5: not well-formed"),
        (as_tmx(PAIRS).replace("xml:lang", "name"), "needs `xml:lang`"),
        ("<html/>", "not <tmx>"),
        ("<tmx>" + "<a>" * 32, "over 32 levels"),
        (as_tmx([("a" * 2**21, "b")]), "over 1,048,576 characters"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_memory_is_refused(tmp_path, content, message):
    assert message in refusal(tmp_path / "a.tmx", content)


def test_comments_and_undeclared_prefixes_are_passed_over(tmp_path):
    content = as_tmx([("One<!-- a note --> two<?tool x?>.", "x")], quote=str).replace("<tu>", '<tu my:id="1"><!-- -->')
    assert read(tmp_path / "a.tmx", content) == [("One two.", "x")]
    assert ":1: not well-formed" in refusal(tmp_path / "a.tmx", "")
