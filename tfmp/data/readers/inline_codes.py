"""The text of a TMX or XLIFF segment: with its variables and entities, a tag for its formatting, and no deletions."""

import html
import re
from collections.abc import Mapping

from tfmp.data.readers.xml_units import Element, attributes_of, tag_of

_PAIRED, _PLACEHOLDERS = ("bpt", "ept", "it", "bx", "ex", "sc", "ec"), ("ph", "x", "ut")
_BREAK_TYPE = re.compile(r"(xlf:|x-(html-)?)?(lb|pb|br|tab)", re.I)
_FORMATTING_TYPE = re.compile(
    r"(xlf:|x-(html-)?)?(fmt|image|img|link|font|bold|italic|underlined?|[biu]|[ef]note|index)"
)
_BREAK = re.compile(r"</?(\w+:)?(br|cr|tab|hr|line-break|p|li)\b[^>]*>|\\(n|r|t|line|par|tab)\b|[\n\r\t]", re.I)
# Any other tag may be a variable, as <username> is. RTF's codes begin with a backslash.
_FORMATTING = re.compile(
    r"</[^>]*>|<(\w+:\w+|[abiusg]|em|strong|su[bp]|span|font|cf|div|img|code|[uo]l|h\d|[a-z]\d+)\b(?![^>]*name=)[^>]*>"
    r"|^[{}]*\\[a-z*].*|^[{}]$",
    re.I,
)
_WRAPPED = re.compile(r'<mq:\w+ [^>]*?\bval="([^"]*)"[^>]*>')  # as memoQ keeps the original code
_ENTITY = re.compile(r"&#?\w+;")


FORMATTING_TAG = re.compile(
    r"</?g_\w*>|<x_\w*/>"
)  # as this module writes them, named by what matches them across sides


def text_of(element: Element, originals: Mapping[str, str]) -> str:
    """`originals` has the codes that XLIFF 2 keeps apart from the text, by their ids."""
    text = element.text or ""
    return text + "".join(_inline(each, originals) + (each.tail or "") for each in element) if len(element) else text


def is_formatting(attributes: Mapping[str, str], code: str) -> bool:
    """Of a placeholder, which may also be a variable."""
    kinds = [attributes.get(key, "") for key in ("type", "ctype", "subtype", "subType")]
    code = code or attributes.get("equiv-text", "")
    is_typed = any(_BREAK_TYPE.fullmatch(kind) or _FORMATTING_TYPE.fullmatch(kind) for kind in kinds)
    return is_typed or bool(code and not _FORMATTING.sub("", _BREAK.sub("", code)).strip())


def is_deletion(element: Element) -> bool:
    return "deleted" in element.get("mtype", "") or element.get("{MQXliff}tctype") == "del"


def _inline(element: Element, originals: Mapping[str, str]) -> str:
    tag, attributes = tag_of(element), attributes_of(element)
    if tag == "cp":
        number = re.fullmatch(r"0*[1-9A-Fa-f][0-9A-Fa-f]{0,2}", attributes.get("hex", ""))
        return chr(int(number[0], 16)) if number else ""
    if tag not in (*_PAIRED, *_PLACEHOLDERS):
        text = "" if is_deletion(element) else text_of(element, originals)
        return f"<g_{_name(element)}>{text}</g_{_name(element)}>" if tag in ("g", "pc", "hi") and text.strip() else text
    kinds = [attributes.get(key, "") for key in ("type", "ctype", "subtype")]
    if any(map(_BREAK_TYPE.fullmatch, kinds)):
        return "\n"
    own = (element.text or "") + "".join(child.tail or "" for child in element)  # a <sub> is another flow of text
    codes = (attributes.get("equiv-text"), own, originals.get(attributes.get("dataref", "")), attributes.get("equiv"))
    code = next(filter(None, codes), attributes.get("disp", ""))
    code = _WRAPPED.sub(lambda wrapped: html.unescape(wrapped[1]), code)
    if tag in _PAIRED or any(map(_FORMATTING_TYPE.fullmatch, kinds)):
        form = "<g_{}>" if tag in ("bpt", "bx", "sc") else "</g_{}>" if tag in ("ept", "ex", "ec") else "<x_{}/>"
        return "\n" if code.isspace() or _BREAK.search(code) else form.format(_name(element))
    if not code:  # something stands here, and the file does not say what
        return f"{{{attributes.get('id') or attributes.get('x', '')}}}"
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), _FORMATTING.sub("", _BREAK.sub("\n", code)))


def _name(element: Element) -> str:
    """TMX pairs a <bpt> with its <ept> by `i`, and with the other side's by `x`."""
    own = attributes_of(element)
    if tag_of(element) == "ept" and "i" in own:
        openings = (attributes_of(each) for each in element.getparent().iter("{*}bpt"))
        own = next((each for each in openings if each.get("i") == own["i"]), own)
    return re.sub(
        r"\W", "", next((own[key] for key in ("x", "rid", "startref", "id", "i") if key in own), ""), flags=re.ASCII
    )
