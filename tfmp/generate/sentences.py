"""Where sentences end: one table of rules, which Python and the SavedModel both apply.

A library cannot run inside a TensorFlow graph, but RE2 can. So the patterns keep to what RE2 and `regex` read alike:
no lookaround, and no `\\s`, `\\w`, `\\d`, `\\b` or `$`. They rewrite a copy of the line, of which only the places of
the cuts are used.
"""
# ruff: noqa: RUF001

import itertools

import regex

CUT = "\x01"
_SPACES = "\\p{Z}\t-\r\x1c-\x1f\x85\u200b\u2060\ufeff"
SPACE = f"[{_SPACES}]"
# Beside spaces and controls: joiners, fillers, variation selectors and the blank Braille cell.
VISIBLE = (
    "[^\\p{Z}\\p{Cc}\\p{Cf}\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
UNSPACED = "[\u3000-\u9fff\uff00-\uff9f]"  # Chinese and Japanese


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# These come before a name or an example, and so end no sentence.
_TITLES = _any_of(
    "Dr Drs Mr Mrs Ms Mx Messrs Prof Rev Fr Hon Pres Gov Sen Rep Gen Adm Col Maj Capt Cpl Lt Sgt Det Insp Supt "
    "Hr Hrn Dipl Ing Mag Mme Mlle MM Sra Srta Dra Dott Sig Avv Dhr Mevr Doc "
    "dr mr mrs prof mgr vs cf viz bzw vgl ggf inkl zzgl bzgl evtl sog bspw approx incl excl "
    "e\\.g i\\.e z\\.B d\\.h проф ул им тов"
)
# These may end a sentence, and more often do not.
_SHORT_FORMS = _any_of(
    "St Mt Ft Jr Sr Inc Ltd Co Corp Bros Dept Univ Ave Blvd Rd Ph\\.D ca med dept corp govt млрд "
    "\\p{Lu} (?:\\p{L}\\.){1,5}\\p{L} [zudvгт]"
)
_BEFORE_NUMBERS = _any_of(
    "Nos? [Nn]r [Aa]rt Abs Abb [Ff]igs? [Vv]ol [Cc]h [Cc]hap [Ss]ec [Ee]q [Tt]ab [Tt]el [Rr]ef Kap Bd Rs pp? al "
    "[Mm]ax [Mm]in est Jan Feb Mar Apr Jun Jul Aug Sept? O[ck]t Nov De[cz] стр рис [0-9]{1,2}"
)
# German puts a full stop after an ordinal, and a capital on the noun that follows.
_BEFORE_ORDINALS = _any_of("[AaIi]m [VvZz][ou]m [Zz]ur [Bb]eim [Dd]e[mnrs] [Dd]ie [Dd]as (?:[Ss]ein|[Ii]hr)e[mnrs]?")
_MONTHS = _any_of("Januar Jänner Februar März April Mai Juni Juli August September Oktober November Dezember")
# After a short form or an initial, these show that a new sentence has begun.
_FIRST_WORDS = _any_of(
    "The This That These Those There They Then He She It We You I His Her Its Our Your Their My But And However If "
    "When What Why How In On At For After Do Never Always Please Keep Take Use "
    "Der Die Das Er Sie Es Wir Ich Ein Eine Aber Dann Le La Les Il Elle Nous Je El Los Las"
)

_WORD_START = f"(?:^|[^\\p{{L}}\\p{{M}}\\p{{N}}'’°{CUT}])"
_CLOSERS = "(?:[\"')\\]»«›‹”“’‘」』）】》*_]|</[A-Za-z0-9]+>|\\[[0-9]+\\]| [»”])*"
_OPENERS = f"{SPACE}(?:<[A-Za-z][^<>]*>|[^\\p{{L}}\\p{{N}},;:{CUT}]){{0,40}}"  # quotes, dashes and tags
_CAPITAL = "[\\p{Lu}\\p{Lt}\\p{Lo}\\p{N}\u10d0-\u10ff]"  # or a letter of a script that has none
# Chinese and Japanese, the Indic scripts, Urdu, Armenian, Ethiopic, Myanmar, Khmer and Tibetan.
_SURE_ENDS = "。｡！？।॥۔؟։።፧။។៕།"

# Each pattern and its replacement, in order. A full stop that ends nothing becomes a hyphen.
RULES = (
    (CUT, "-"),
    (f"({_WORD_START}{_TITLES})\\.", "\\1-"),
    (f"\\.({SPACE}+{_FIRST_WORDS}[ ,'’])", "!\\1"),
    (f"({_WORD_START}{_SHORT_FORMS})\\.({SPACE}?\\p{{Lu}})\\.", "\\1-\\2-"),
    (f"({_WORD_START}{_SHORT_FORMS})\\.", "\\1-"),
    (f"({_WORD_START}{_BEFORE_NUMBERS})\\.({SPACE}+[0-9]{{1,2}})\\.({SPACE}+[0-9])", "\\1-\\2-\\3"),
    (f"({_WORD_START}{_BEFORE_NUMBERS})\\.({SPACE}+[0-9])", "\\1-\\2"),
    (f"({_WORD_START}{_BEFORE_ORDINALS}{SPACE}[0-9]{{1,3}})\\.", "\\1-"),
    (f"([0-9])\\.({SPACE}+{_MONTHS})", "\\1-\\2"),
    (f"([.!?…‼⁉]{_CLOSERS}|\\p{{Greek}}[;\u037e])({_OPENERS}{_CAPITAL})", f"\\1{CUT}\\2"),
    # Text without capitals: after a whole word, or a mark that stands apart as in tokenised text.
    ("( \\p{Ll}{4,}[.!?]|[\\p{L}\\p{N}] [.!?])( +\\p{Ll})", f"\\1{CUT}\\2"),
    (f"([{_SURE_ENDS}]+[」』）】》”’)]*)", f"\\1{CUT}"),
    ("([\\p{Han}\\p{Hiragana}\\p{Katakana}][.．!?]+)([\\p{Han}\\p{Hiragana}\\p{Katakana}])", f"\\1{CUT}\\2"),
    (f"([」』）]){CUT}(と|って)", "\\1\\2"),  # Japanese goes on after a quotation
    ("(ครับ|ค่ะ|คะ)( )", f"\\1{CUT}\\2"),  # Thai has no full stop, but these particles end a sentence
    # What has no letter, such as a list's number or a smiley, is no sentence of its own.
    (f"((?:^|{CUT})[^\\p{{L}}{CUT}]*){CUT}", "\\1"),
    (f"{CUT}([^\\p{{L}}{CUT}]*)\\z", "\\1"),
)
_COMPILED = [(regex.compile(pattern.replace("\\z", "\\Z")), replacement) for pattern, replacement in RULES]
_VISIBLE = regex.compile(VISIBLE)


def sentence_ends(line: str) -> list[int]:
    """The place after each sentence but the last."""
    for pattern, replacement in _COMPILED:
        line = pattern.sub(replacement, line)
    return list(itertools.accumulate(map(len, line.split(CUT)[:-1])))


def is_visible(text: str) -> bool:
    return bool(_VISIBLE.search(text))
