"""Sources with inline codes, and anything at all that a model might make of them."""

import re
from collections import Counter

from hypothesis import strategies as st

from tfmp.config import load_config
from tfmp.data.codes import Codes, find_codes
from tfmp.data.tokenizer import Tokenizers
from tfmp.data.tokenizer_training import tokenizers_for
from tfmp.generate.parts import join_parts, split_line
from tfmp.generate.unmasking import unmasked

WORDS = ["Open", "the", "file", "now.", "Then", "it", "(fast)", "50%", "\u6587\u4ef6", "a&b", ","]
CODES = ["{0}", "%1$s", "{name}", "%d", "{{ x }}", "https://a.org/b?c=1&d", "me@a.org", "<br/>", '<img alt="A. B"/>']
JUNK = [
    "<",
    ">",
    "</b>",
    "<b>",
    "{",
    "}",
    "%",
    "s",
    "@",
    "x.org",
    "www.",
    "://",
    "_",
    "_7_",
    "_ 1_",
    "&",
    "]]>",
    "\x01",
    "<g1>",
]


def codes_of(*settings):
    data = load_config([{"data": {"train": {"generated": "demo", "split": "test"}, "vocab_size": 400}}], settings).data
    tokenizers: Tokenizers = tokenizers_for(data)
    return Codes(data, tokenizers)


def nested(leaves, wrappers):
    def wrapped(inner):
        return st.builds(str.format, st.sampled_from(wrappers), st.lists(inner, min_size=1, max_size=3).map(" ".join))

    return st.lists(st.recursive(st.sampled_from(leaves), wrapped, max_leaves=6), min_size=1, max_size=5).map(" ".join)


def any_output(stand_ins):
    pieces = st.sampled_from([*WORDS, *JUNK, *CODES, *[" "] * 12, *[each for each in stand_ins if each] * 8])
    return st.lists(pieces, max_size=14).map("".join)


def translated(codes, line, draw):
    """As the generator does it, sentence by sentence."""
    parts = split_line(line, codes=codes.find(line))
    masked = [codes.mask(text, codes.find(text)) for text in parts.texts]
    return join_parts([unmasked(each, draw(any_output(each.stand_ins)))[0] for each in masked], parts.gaps)


def counted(text):
    return Counter(code.text for code in find_codes(text))


def nests(text):
    opened = []
    for closes, name in re.findall(r"<(/?)([abi])\b[^<>]*>", " ".join(code.text for code in find_codes(text))):
        if not closes:
            opened.append(name)
        elif not opened or opened.pop() != name:
            return False
    return not opened
