"""An XLIFF job: the segments that wait for a translation, and the same file with them filled.

The file is edited as text, since no XML library writes back what it read byte for byte.
"""

import re
from collections.abc import Mapping, Sequence

from tfmp.data.xliff_segment import Segment, is_protected
from tfmp.data.xml_text import Node, XmlText, with_attributes
from tfmp.errors import InputError

_WAITING = re.compile("new|needs-translation|initial|NotStarted", re.IGNORECASE)
_DONE = re.compile("final|signed-off|reviewed", re.IGNORECASE)
_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
_REVIEW_2 = {"state": "translated", "subState": "tfmp:needs-review"}  # version 2 has no state of its own for it


class XliffJob:
    def __init__(self, content: bytes, name: str, target_language: str | None = None) -> None:
        """`target_language` is for a file that must state one and does not."""
        self.segments: list[Segment] = []
        self.left = 0  # segments that are translated already, locked, or not to be translated
        self._xml, self._name = XmlText(content, name), name
        self._edits: list[tuple[int, int, list[str | Segment]]] = []  # the stretch to replace, and with what
        root = self._xml.root
        if root.tag != "xliff":
            raise InputError(f"{name}:{root.line}: the document is <{root.tag}>, not <xliff>. Export it as XLIFF.")
        for unit in root.descendants():
            if unit.tag == "trans-unit":
                self._read_unit(unit)
            elif unit.tag == "segment" and unit.parent and unit.parent.tag == "unit":
                self._read_segment(unit, unit.parent)
        if root.attributes.get("version", "").startswith("2") and self.segments and "trgLang" not in root.attributes:
            if target_language is None:
                raise InputError(f"{name} has no `trgLang`, which XLIFF 2 needs with targets. Pass --target_language.")
            self._set(root, {"trgLang": target_language.replace("_", "-")})

    def filled(self, translations: Mapping[Segment, str]) -> bytes:
        edits = [
            (start, stop, "".join(part if isinstance(part, str) else part.as_xml(translations[part]) for part in parts))
            for start, stop, parts in self._edits
        ]
        return self._xml.edited(edits)

    def _read_unit(self, unit: Node) -> None:
        """XLIFF 1.2. Where a tool has cut the source into sentences, each is a segment."""
        source, target = unit.child("seg-source") or unit.child("source"), unit.child("target")
        if source is None:
            raise InputError(f"{self._name}:{unit.line}: this unit has no <source>. Export the file again.")
        sentences, done = _sentences(source), _sentences(target) if target else {}
        state = unit.attributes.get("mq:status") or (target.attributes.get("state", "") if target else "")
        locked = {each.attributes.get("id") for each in unit.descendants() if each.tag == "seg" and _is_locked(each)}
        waiting = {
            mid: each
            for mid, each in sentences.items()
            if mid.replace("_x0020_", " ") not in locked
            and not is_protected(each)
            and (_lacks_translation(done.get(mid), each) or (_WAITING.fullmatch(state) and done[mid].text == each.text))
        }
        is_whole = not (sentences and done) and not (_lacks_translation(target, source) or _WAITING.fullmatch(state))
        if _is_closed(unit, state) or is_whole or (sentences and not waiting):
            self.left += max(1, len(sentences))
            return
        self.left += len(sentences) - len(waiting)
        if target and done and waiting.keys() <= done.keys() and sentences:
            self._set(target, _REVIEW_1)
            for mid, each in waiting.items():
                self._fill(done[mid], {}, self._content(unit, each, {}))
        elif not _is_blank(source):
            kept = {each: self._xml.inner(done.get(mid, each)) for mid, each in sentences.items() if mid not in waiting}
            self._write_target(source, target, _REVIEW_1, self._content(unit, source, sentences, kept))

    def _read_segment(self, segment: Node, unit: Node) -> None:
        """XLIFF 2. A segment that states no state and has a target is taken to be translated."""
        source, target, state = segment.child("source"), segment.child("target"), segment.attributes.get("state", "")
        if source is None:
            raise InputError(f"{self._name}:{segment.line}: this segment has no <source>. Export the file again.")
        if _is_closed(segment, state) or not (_lacks_translation(target, source) or _WAITING.fullmatch(state)):
            self.left += 1
        elif not _is_blank(source):
            self._set(segment, _REVIEW_2)
            self._write_target(source, target, {}, self._content(unit, source, {}))

    def _content(
        self, unit: Node, source: Node, sentences: Mapping[str, Node], kept: Mapping[Node, str] | None = None
    ) -> list[str | Segment]:
        """What lies between its `sentences` is copied."""
        if not sentences:
            return [self._segment(unit, source)]
        parts: list[str | Segment] = []
        done = source.inner_start
        for each in sentences.values():
            inner = kept[each] if kept and each in kept else self._segment(unit, each)
            parts, done = [*parts, self._xml.between(done, each.inner_start), inner], each.inner_stop
        return [*parts, self._xml.between(done, source.inner_stop)]

    def _segment(self, unit: Node, source: Node) -> Segment | str:
        if _is_blank(source):
            return self._xml.inner(source)
        languages = (source.inherited("source-language", "srcLang"), source.inherited("target-language", "trgLang"))
        self.segments.append(Segment.of(source, self._xml, unit.attributes.get("id", ""), languages))
        return self.segments[-1]

    def _write_target(
        self, source: Node, target: Node | None, marks: Mapping[str, str], content: list[str | Segment]
    ) -> None:
        if target:
            self._fill(target, marks, content)
            return
        name = f"{source.name.removesuffix(source.tag)}target"
        own = {key: value for key, value in source.attributes.items() if key == "xml:space" or key.startswith("xmlns")}
        start = self._xml.indentation(source) + with_attributes(f"<{name}>", own | dict(marks))
        self._edits.append((source.stop, source.stop, [start, *content, f"</{name}>"]))

    def _fill(self, node: Node, marks: Mapping[str, str], content: list[str | Segment]) -> None:
        start = with_attributes(re.sub(r"\s*/>\Z", ">", self._xml.start_tag(node)), marks)
        self._edits.append((node.start, node.stop, [start, *content, f"</{node.name}>"]))

    def _set(self, node: Node, attributes: Mapping[str, str]) -> None:
        self._edits.append((node.start, node.inner_start, [with_attributes(self._xml.start_tag(node), attributes)]))


def _sentences(node: Node) -> dict[str, Node]:
    marks: Sequence[Node] = [each for each in node.descendants() if each.attributes.get("mtype") == "seg"]
    return {each.attributes.get("mid", str(place)): each for place, each in enumerate(marks)}


def _is_locked(node: Node) -> bool:
    """As Trados, memoQ and Phrase each say it."""
    return any(key.endswith("locked") and value in ("true", "locked", "yes") for key, value in node.attributes.items())


def _is_closed(unit: Node, state: str) -> bool:
    is_approved = unit.attributes.get("approved") == "yes" or bool(_DONE.fullmatch(state))
    return is_approved or unit.inherited("translate") == "no" or _is_locked(unit)


def _is_blank(node: Node) -> bool:
    return not node.text.strip() and all(each.tag == "mrk" for each in node.descendants())


def _lacks_translation(target: Node | None, source: Node) -> bool:
    """Tools leave a target with only the source's tags, and Symfony one with the source after two underscores."""
    if target is None or _is_blank(target):
        return True
    return (bool(source.text.strip()) and not target.text.strip()) or target.text == f"__{source.text}"
