"""Pairs from TMX, XLIFF 1.2 and 2, and WMT's XML test sets. The root element says which a file is."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from tfmp.config import Corpus
from tfmp.data.readers.inline_codes import FORMATTING_TAG, is_deletion, text_of
from tfmp.data.readers.opening import File
from tfmp.data.readers.records import BadRecords, Translations, pairs_by_language
from tfmp.data.readers.sides import Sides
from tfmp.data.readers.warnings import warn
from tfmp.data.readers.xml_units import Element, attributes_of, tag_of, xml_units
from tfmp.errors import InputError

_UNIT_TAGS = {"tmx": ("tu",), "xliff": ("trans-unit", "unit"), "dataset": ("doc",)}
# A target in one of these states is missing, refused, or the translation of an earlier source.
_UNFINISHED = re.compile(r"new|initial|needs-(translation|l10n|adaptation)|(x-)?rejected.*|draft|notstarted", re.I)
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_STATE_KEYS = ("state", "state-qualifier", "conf", "status")  # the last two are Trados's and memoQ's


def read_xml(file: File, corpus: Corpus, sides: Sides, keeps_formatting: bool) -> Iterator[tuple[str, str]]:
    """A unit that lacks either language is dropped."""
    root = ""

    def units() -> Iterator[tuple[int, Translations]]:
        nonlocal root
        readers = {"tmx": _tmx, "xliff": _xliff, "dataset": _wmt}
        for root, unit in xml_units(file, corpus.encoding, _UNIT_TAGS):
            for each in readers[root](unit, file):
                plain = [(language, FORMATTING_TAG.sub("", text)) for language, text in each]
                yield unit.sourceline, each if keeps_formatting and _are_tagged_alike(each, plain) else plain

    @functools.lru_cache(maxsize=256)
    def find(languages: tuple[str, ...]) -> tuple[int, int] | None:
        if root == "tmx" or len(languages) != 2:
            return sides.by_name(languages)
        # These have a source and a target, whose languages they may leave out.
        if (order := sides.by_direction(*languages)) and not languages[1] and sides.languages[1]:
            warn(f"{file} states no target language, so check that it has the languages that the config asks for.")
        return order

    return pairs_by_language(units(), find, sides, BadRecords(file, corpus))


def _are_tagged_alike(texts: Translations, plain: Translations) -> bool:
    """Formatting that one side lacks would teach a model to drop it, or to make it up."""
    tags = {tuple(sorted(FORMATTING_TAG.findall(text))) for _, text in texts}
    return len(tags) == 1 and all(text.strip() for _, text in plain)


def _tmx(unit: Element, file: File) -> Iterator[Translations]:
    found = []
    for child in unit:
        if (tag := tag_of(child)) == "tu":
            raise InputError(f"{file}:{child.sourceline}: a <tu> inside another. Close the first.")
        if tag == "tuv":
            if (language := child.get(_XML_LANG, child.get("lang"))) is None:
                raise InputError(f"{file}:{child.sourceline}: a <tuv> needs `xml:lang`. Correct it.")
            found.append((language, "\n".join(text_of(segment, {}) for segment in child if tag_of(segment) == "seg")))
    yield found


def _xliff(unit: Element, file: File) -> Iterator[Translations]:
    """Suggestions from a memory lie deeper than a unit's source and target, and are left out."""
    stated: dict[str, str] = {}
    for element in (unit, *unit.iterancestors()):  # the nearest that states a thing decides it
        stated = attributes_of(element) | stated
    languages = (
        stated.get("source-language") or stated.get("srclang", ""),
        stated.get("target-language") or stated.get("trglang", ""),
    )
    originals = {data.get("id"): text_of(data, {}) for data in unit.iterfind("{*}originalData/{*}data")}
    for segment in unit.iterfind("{*}segment") if tag_of(unit) == "unit" else [unit]:
        parts = {tag_of(child): child for child in segment}
        source, target = parts.get("source"), parts.get("target")
        if source is None or target is None or stated.get("translate") == "no" or _is_unfinished(segment, target):
            yield []
            continue
        own = [attributes_of(side).get("lang") or each for side, each in zip((source, target), languages, strict=True)]
        for texts in _finished_texts(parts, originals):
            yield list(zip(own, texts, strict=False))


def _finished_texts(parts: dict[str, Element], originals: dict[str, str]) -> Iterator[list[str]]:
    """A unit's source and target. If some of its sentences are unfinished, each sentence's, and none for those."""
    source, target = parts["seg-source" if "seg-source" in parts else "source"], parts["target"]
    sources, targets = (
        {m.get("mid"): m for m in each.iterfind(".//{*}mrk[@mtype='seg']")} for each in (source, target)
    )
    unfinished = {each.get("id") for each in parts.get("seg-defs", ()) if _is_unfinished(each)}
    unfinished |= {
        each.get("mid")
        for each in target.iterfind(".//{*}mrk[@mtype='seg']")
        if not FORMATTING_TAG.sub("", text_of(each, originals)).strip()
    }
    if targets:
        unfinished |= sources.keys() - targets.keys()
    if not unfinished:
        is_revised = any(map(is_deletion, source.iterdescendants()))
        yield [text_of(source if is_revised else parts["source"], originals), text_of(target, originals)]
        return
    for key in sources or [None]:
        is_finished = key in sources and key in targets and key not in unfinished
        yield [text_of(side[key], originals) for side in (sources, targets)] if is_finished else []


def _is_unfinished(*elements: Element) -> bool:
    return any(_UNFINISHED.fullmatch(each.get(key, "")) for each in map(attributes_of, elements) for key in _STATE_KEYS)


def _wmt(document: Element, file: File) -> Iterator[Translations]:
    """A document has its source and then each reference, whole. Systems' outputs are left out."""
    segments: dict[str, Translations] = defaultdict(list)
    languages = set()
    for side in document.iter("{*}src", "{*}ref"):
        if (language := attributes_of(side).get("lang", "")) in languages:
            warn(f"{file} has several references, and each document's first is read.")
            continue
        languages.add(language)
        for number, segment in enumerate(side.iter("{*}seg")):
            segments[segment.get("id", str(number))].append((language, text_of(segment, {})))
    yield from segments.values()
