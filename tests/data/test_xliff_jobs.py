"""Filling an XLIFF file, and telling it from the other files that people try to translate."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from tests.generate.outputs import codes_of, nested, translated
from tfmp.data.input_formats import input_format
from tfmp.data.xliff import XliffJob
from tfmp.errors import InputError

REVIEW = 'state="needs-review-translation" state-qualifier="mt-suggestion"'
VERSION_1 = """<?xml version='1.0' encoding='{}'?>
<!-- as a tool wrote it -->
<xliff version='1.2' xmlns="urn:oasis:names:tc:xliff:document:1.2" xmlns:sdl="s">
 <file source-language="en" target-language="de" original="a&apos;s"><body>
{}
 </body></file>
</xliff>"""
KEPT = "<ph id='1'>b</ph> <mrk mtype='protected'>c</mrk>"
INLINE = f"<source>a {KEPT} <g id='2'>d</g></source>"
VERSION_2 = '<xliff version="2.0" srcLang="en"{}><file id="f">{}</file></xliff>'


def filled(content, language=None):
    job = XliffJob(content, "job.xlf", language)
    return job.filled(
        {each: re.sub(r"(?<![\w</{])[a-z]+", lambda word: word[0].upper(), each.text) for each in job.segments}
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "\r\n  <source>a &amp; b</source>\r\n  <note/>",
            f"\r\n  <source>a &amp; b</source>\r\n  <target {REVIEW}>A &amp; B</target>\r\n  <note/>",
        ),
        (
            "<source> a </source><target xml:lang='de' />",
            f"<source> a </source><target xml:lang='de' {REVIEW}> A </target>",
        ),
        ("<source>a</source><target state='new'>a</target>", f"<source>a</source><target {REVIEW}>A</target>"),
        (
            "<source><![CDATA[a <b>\u00e4\u20ac]]></source><target/>",
            f"<source><![CDATA[a <b>\u00e4\u20ac]]></source><target {REVIEW}>A &lt;b&gt;\u00e4\u20ac</target>",
        ),
        ("<source>a\n    b\nc</source><target/>", f"<source>a\n    b\nc</source><target {REVIEW}>A B\nC</target>"),
        (f"{INLINE}<target/>", f"{INLINE}<target {REVIEW}>A {KEPT} <g id='2'>D</g></target>"),
        ("<source>a&#10; b</source><target><g/></target>", f"<source>a&#10; b</source><target {REVIEW}>A\n B</target>"),
        ("<source>a</source><target>done</target>", None),
        ("<source>a</source><target state='final'/>", None),
        ("<source> </source>", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_only_a_waiting_target_changes_in_version_1(before, after, encoding):
    others = "<group translate='no'><trans-unit id='2'><source>b</source></trans-unit></group>"
    others += "<trans-unit id='3' approved='yes'><source>c</source><alt-trans><target/></alt-trans></trans-unit>"
    given, wanted = (
        VERSION_1.format(encoding.removesuffix("-sig"), f"<trans-unit id='1'>{unit}</trans-unit>{others}").encode(
            encoding
        )
        for unit in (before, after or before)
    )
    assert filled(given) == wanted


def test_a_tool_s_sentences_are_filled_one_by_one_and_a_locked_one_is_left():
    def unit(target):
        marks = "".join(f"<mrk mtype='seg' mid='{n}'>{text}</mrk> " for n, text in enumerate("abc"))
        body = f"<seg-source><g id='1'>{marks}</g></seg-source>{target}"
        body += "<sdl:seg-defs><sdl:seg id='2' locked='true'/></sdl:seg-defs>"
        return VERSION_1.format("utf-8", f"<trans-unit id='1'><source>a b c</source>{body}</trans-unit>").encode()

    def target(marks, *texts):
        return (
            f"<target{marks}><g id='1'>"
            + "".join(f"<mrk mtype='seg' mid='{n}'>{t}</mrk> " for n, t in enumerate(texts))
            + "</g></target>"
        )

    assert filled(unit("")) == unit(target(f" {REVIEW}", "A", "B", "c"))
    assert filled(unit(target("", "done", "", ""))) == unit(target(f" {REVIEW}", "done", "B", ""))
    assert filled(unit(target(" state='new'", "done"))) == unit(target(f" {REVIEW}", "done", "B", "c"))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("a <x id='START_LINK_1'/>b<x id='CLOSE_LINK'/> <x id='INTERPOLATION'/>", "a <g1>b</g1> {x2}"),
        ("a <sm id='m' translate='no'/>Acme Drive<em startRef='m'/> b", "a {x1} b"),
        ("a <mrk mtype='x-mq-tc' mq:tctype='del'>red</mrk>blue", "a <x1/>blue"),
    ],
)
def test_what_the_model_is_given_of_inline_elements(source, text):
    content = VERSION_1.format("utf-8", f"<trans-unit><source>{source}</source></trans-unit>").encode()
    assert [each.text for each in XliffJob(content, "job.xlf").segments] == [text]


def test_version_2_marks_the_segment_and_gets_the_target_language_that_it_needs():
    unit = '<unit id="u"><segment{}><source>a</source>{}</segment><ignorable><source>i</source></ignorable>'
    unit += "<segment><source>b</source><target>done</target></segment></unit>"
    given = VERSION_2.format("", unit.format("", "")).encode()
    marked = unit.format(' state="translated" subState="tfmp:needs-review"', "<target>A</target>")
    assert filled(given, "de") == VERSION_2.format(' trgLang="de"', marked).encode()
    with pytest.raises(InputError, match="--target_language"):
        filled(given)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<xliff>\n<file></xliff>", "job.xlf:3: not well-formed"),
        (b'<!DOCTYPE x [<!ENTITY a "b">]><xliff>&a;</xliff>', "&a; needs a DTD"),
        (b'<!DOCTYPE x SYSTEM "x.dtd"><xliff>&a;</xliff>', "&a; needs a DTD"),
        (b"<tmx/>", "is <tmx>"),
    ],
)
def test_a_file_that_cannot_be_filled_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        filled(content)


LEAVES = [
    "Open it",
    "now.",
    "Then go",
    "&lt;b&gt;",
    "{x1}",
    "&lt;/g2&gt;",
    "%s",
    "www.a.org/",
    "a &amp; b",
    "<x id='1'/>",
    "<ph id='2'>&lt;br&gt;</ph>",
    "<bx id='3'/>",
    "<ex id='3'/>",
]


@pytest.fixture(scope="module")
def codes():
    return codes_of()


@given(st.lists(nested(LEAVES, ["<g id='4'>{}</g>", "<mrk mtype='term'>{}</mrk>"]), min_size=1, max_size=2), st.data())
def test_whatever_the_model_writes_the_file_parses_and_only_gains_targets(codes, sources, data):
    units = "".join(f"<trans-unit id='{n}'><source>{text}</source></trans-unit>" for n, text in enumerate(sources))
    job = XliffJob(given := VERSION_1.format("utf-8", units).encode(), "job.xlf")
    result = job.filled({segment: translated(codes, segment.text, data.draw) for segment in job.segments})
    assert re.sub(rb"<target .*?</target>", b"", result, flags=re.DOTALL) == given
    for source, target in etree.fromstring(result).iter("{*}trans-unit"):
        assert Counter(each.tag for each in source.iterdescendants()) == Counter(
            each.tag for each in target.iterdescendants()
        )


@pytest.mark.parametrize(
    ("name", "start", "named"),
    [
        ("stdin", "\ufeff1\r\n00:00:01,000 --> 00:00:02,000\r\nHi", "SRT"),
        ("a.txt", '# comment\n#: a.c:1\nmsgid ""', "PO"),
        ("A.DOCX", "PK", "DOCX"),
        ("a.srt.gz", "", "SRT"),
        ("page", "<!doctype html>", "HTML"),
        ("a.xml", '<?xml version="1.0"?>\n<tmx version="1.4">', "TMX"),
        ("en", '{\n "hello": "Hi"', "JSON"),
    ],
)
def test_another_structured_file_is_refused_by_name(name, start, named):
    with pytest.raises(InputError, match=f"{named}.*--input_format lines"):
        input_format(name, start.encode("utf-16" if named == "PO" else "utf-8"))


def test_lines_may_begin_with_a_code_and_xliff_may_have_any_name():
    starts = ("<b>Hi</b>", "{name} left", "1\n2", "#tag hit\r\n" * 60, "[1] Ann")
    assert {input_format(name, start.encode()) for start in starts for name in ("a.ts", "a.arb", "json")} == {"lines"}
    assert input_format("a.xml", VERSION_1.encode()) == input_format("a.SDLXLIFF", b"") == "xliff"
