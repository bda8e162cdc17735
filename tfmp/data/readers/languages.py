"""The names that files give to a language: `de`, `deu`, `de_AT`, `German`, `Deutsch`."""

import re

_NAMES = """
af afr afrikaans, am amh amharic, ar ara arb arabic, bg bul bulgarian, bn ben bengali, ca cat catalan,
cs ces cze czech čeština, cy cym welsh, da dan danish dansk, de deu ger german deutsch, el ell greek,
en eng english, es spa spanish español, et est estonian, eu eus basque, fa fas pes persian farsi,
fi fin finnish suomi, fr fra fre french français, ga gle irish, gu guj gujarati, ha hau hausa, he heb hebrew,
hi hin hindi, hr hrv croatian, hu hun hungarian magyar, id ind indonesian, ig ibo igbo, is isl icelandic,
it ita italian italiano, ja jpn japanese 日本語, kk kaz kazakh, km khm khmer, ko kor korean 한국어,
lt lit lithuanian, lv lav latvian, mr mar marathi, ms msa malay, ne nep nepali, nl nld dutch nederlands,
no nor norwegian norsk, pl pol polish polski, pt por portuguese português, ro ron romanian,
ru rus russian русский, sk slk slovak, sl slv slovenian, sr srp serbian, sv swe swedish svenska,
sw swa swh swahili, ta tam tamil, te tel telugu, th tha thai, tr tur turkish türkçe, uk ukr ukrainian,
ur urd urdu, vi vie vietnamese, xh xho xhosa, yo yor yoruba, zh zho cmn chinese 中文, zu zul zulu
"""
_CODES = {name: entry.split()[0] for entry in _NAMES.split(",") for name in entry.split()}
_FILLERS = {"text", "sentence", "sentences", "segment", "translation", "source", "target", "src", "tgt"}
_HEADING_WORDS = _FILLERS | {
    "word",
    "words",
    "phrase",
    "phrases",
    "texts",
    "segments",
    "translations",
    "translated",
    "sent",
    "txt",
}
_HEADING_WORDS |= {"original", "version", "language", "column", "corpus", "data", "reference", "in", "or", "and", "the"}
_LONGEST_LABEL = 5
_SUBTAG = re.compile(r"[a-z]{2}|\d{3}|latn|cyrl|arab|deva|hans|hant|jpan|hang")


def language_tag(name: str) -> tuple[str, ...]:
    """The code and its subtags, as in ("de", "at"); empty if `name` cannot be a language."""
    words = [word for word in re.split(r"[-_ ()]+", name.strip().casefold()) if word and word not in _FILLERS]
    if not words or not all(map(_SUBTAG.fullmatch, words[1:])):
        return ()
    if len(words) > 1 and not re.search("[-_(]", name):  # "it is" is a sentence
        return ()
    return (_CODES.get(words[0], words[0]), *words[1:])


def known_language(name: str) -> tuple[str, ...]:
    """As `language_tag`, but empty for a language that is not listed here."""
    tag = language_tag(name)
    return tag if tag and tag[0] in _CODES else ()


def languages_named_in(label: str) -> tuple[set[str], bool]:
    """The codes of the languages that a short label spells out, and whether all else in it is a heading's wording."""
    words = re.findall(r"[^\W\d_]+", label.casefold())
    if len(words) > _LONGEST_LABEL or re.search(r"[.!?]\s*$", label):
        return set(), False
    names = [word for word in words if word in _CODES and not (word.isascii() and len(word) <= 3)]
    if "_" in label and len(words) == 2 and set(words) & _HEADING_WORDS:  # as in `de_sent`
        names = [word for word in words if word in _CODES]
    return {_CODES[name] for name in names}, all(word in names or word in _HEADING_WORDS for word in words)
