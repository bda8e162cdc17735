"""Writes pairs in each format, with the standard library's writers, and reads them back through tfmp."""

import csv
import io
import json
from xml.sax.saxutils import escape

import pytest

from tfmp.config import Corpus, DataConfig
from tfmp.data.readers import read_pairs
from tfmp.errors import InputError

PAIRS = [
    ("Hello there.", "Hallo du."),
    ('"Yes," she said; then left.', "„Ja“, sagte sie; dann ging sie."),
    ("Tom & <Jerry> pay 3,50.", "Tom & <Jerry> zahlen 3,50 für Käse."),
    ("It is late.", "Es ist spät."),
]


def as_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue().replace("\r\n", "\n")


def as_tmx(pairs, languages=("en", "de"), prolog='<?xml version="1.0" encoding="UTF-8"?>\n', quote=escape):
    units = (
        "".join(
            f'<tuv xml:lang="{code}"><seg>{quote(text)}</seg></tuv>' for code, text in zip(languages, pair, strict=True)
        )
        for pair in pairs
    )
    return prolog + "<tmx><header/><body>\n" + "".join(f"<tu>{unit}</tu>\n" for unit in units) + "</body></tmx>\n"


def records(pairs):
    return [{"de": target, "en": source} for source, target in pairs]


WRITERS = {
    "plain.tsv": as_tsv,
    "header.tsv": lambda pairs: as_tsv([("id", "de", "en"), *((str(n), t, s) for n, (s, t) in enumerate(pairs))]),
    "plain.csv": as_csv,
    "header.csv": lambda pairs: as_csv([("en", "de"), *pairs]),
    "flat.jsonl": lambda pairs: "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records(pairs)),
    "nested_lines.json": lambda pairs: "".join(json.dumps({"id": 1, "translation": r}) + "\n" for r in records(pairs)),
    "array.json": lambda pairs: json.dumps(records(pairs), ensure_ascii=False, indent=1) + "\n",
    "nested_array.json": lambda pairs: json.dumps([{"translation": r} for r in records(pairs)]),
    "memory.tmx": as_tmx,
}


def as_xliff(pairs, languages=("en", "de")):
    units = "".join(
        f"<trans-unit><source>{escape(source)}</source><target>{escape(target)}</target>"
        "<alt-trans><source>a</source><target>guess</target></alt-trans></trans-unit>\n"
        for source, target in pairs
    )
    head = f'<xliff version="1.2"><file source-language="{languages[0]}" target-language="{languages[1]}"><body>\n'
    return f"{head}{units}</body></file></xliff>\n"


def as_xliff_2(pairs):
    units = "".join(
        f"<unit><segment><source><pc>{escape(source)}</pc></source><target>{escape(target)}</target></segment>"
        "<ignorable><source> </source></ignorable></unit>\n"
        for target, source in pairs
    )
    root = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="de-DE" trgLang="en">'
    return f"{root}<file>\n{units}</file></xliff>\n"


def as_wmt_xml(pairs):
    def side(tag, language, texts):
        segments = "".join(f'<seg id="{number}">{escape(text)}</seg>\n' for number, text in enumerate(texts))
        return f'<{tag} lang="{language}"><p>\n{segments}</p></{tag}>'

    documents = (list(zip(*pairs[start : start + 3], strict=True)) for start in range(0, len(pairs), 3))
    body = "".join(
        f"<doc>{side('src', 'en', sources)}{side('hyp', 'de', 'xyz')}{side('ref', 'de', targets)}</doc>"
        for sources, targets in documents
    )
    return f"<dataset>{body}</dataset>\n"


WRITERS |= {"old.xlf": as_xliff, "new.xliff": as_xliff_2, "wmt.xml": as_wmt_xml}


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, content, languages=("en", "de"), **keys):
    data = DataConfig(source_language=languages[0], target_language=languages[1])
    return list(read_pairs(Corpus(path=save(path, content), **keys), data))


def refusal(path, content, **keys):
    with pytest.raises(InputError) as caught:
        read(path, content, **keys)
    assert str(path) in str(caught.value)
    return str(caught.value)


def parallel_corpus(folder, pairs, name="train", **keys):
    source, target = (
        save(folder / f"{name}.{code}", "".join(pair[side] + "\n" for pair in pairs))
        for side, code in enumerate(("en", "de"))
    )
    return Corpus(source=source, target=target, **keys)


def prepare_arguments(folder, *entries, settings=""):
    """Each entry is the inside of a corpus's braces."""
    train = ", ".join(f"{{{entry}}}" for entry in entries)
    text = f"data: {{source_language: en, target_language: de, train: [{train}], {settings}}}\n"
    return ["prepare", "--config", save(folder / "config.yml", text)]
