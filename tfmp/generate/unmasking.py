"""Puts a sentence's inline codes into its translation: each once and properly nested, whatever the model wrote."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from tfmp.data.codes import CODE, STAND_IN, Code, Masked, find_codes, partners

_WRITTEN = re.compile(f"{STAND_IN}|{CODE.pattern}", re.ASCII)
_MAKES_CODES = re.compile(r"[<>{}%@$\\]|&(?=nbsp)|(?<=:)(?=//)|(?<=www)(?=\.)")
_SPACED_LETTER, _UNSPACED = re.compile(r"[^\W\u3000-\u9fff]"), re.compile(r"[\u3000-\u9fff]")


def unmasked(masked: Masked, output: str) -> tuple[str, list[str]]:
    """The text, and what had to be repaired."""
    plain, places, repairs = _taken_out(masked, output)
    codes, shown = masked.codes, [index for index, stand_in in enumerate(masked.stand_ins) if stand_in]
    dropped = [index for index in shown if index not in places]
    repairs += [f"{codes[index].text} was dropped, and is put back by its place in the source" for index in dropped]
    guessed = {index: _guess(masked, index, plain, places) for index in dropped}
    ranks = {index: rank for rank, index in enumerate(places)}
    offsets = places | guessed
    order = sorted(shown, key=lambda index: (offsets[index], ranks.get(index, index)))
    bounds = [0, *(offsets[index] for index in order), len(plain)]
    if not _nests(order, codes, paired := partners(codes)):
        tags = (index for index in shown if codes[index].kind != "word")
        order = [index if codes[index].kind == "word" else next(tags) for index in order]
        repairs += ["its tags did not nest, and are put in the source's order"] * (not dropped)
    texts = [plain[start:stop] for start, stop in itertools.pairwise(bounds)]
    for place, (first, second) in enumerate(itertools.pairwise(order), 1):
        had_text = masked.source[codes[first].stop : codes[second].start].strip() and second == first + 1
        if had_text and paired.get(first) == second and not texts[place].strip() and not dropped:
            repairs.append(f"{codes[first].text} has nothing inside it")
    wanted = Counter(code.text for code in codes)
    # The model's text can run into an address, or make a code with its neighbour.
    for apart, harmless in ((dropped, texts), (shown, texts), (shown, [_MAKES_CODES.sub(" ", text) for text in texts])):
        inner = _joined(masked, order, harmless, apart)
        text = masked.source[: masked.inner.start] + inner + masked.source[masked.inner.stop :]
        if Counter(code.text for code in find_codes(text, masked.ignored)) == wanted:
            break
    return text, repairs + ["signs that would have made another code are left out"] * (harmless != texts)


def _taken_out(masked: Masked, output: str) -> tuple[str, dict[int, int], list[str]]:
    """The text alone, where in it each code stood, in that order, and what was too much."""
    waiting, places, extra = masked.indices_by(masked.stand_ins), {}, []
    plain, done = "", 0
    for found in _WRITTEN.finditer(output):
        key = found[0].replace(" ", "") if found["number"] else found[0]
        if key in masked.ignored or (found["number"] and found[0] in masked.source):
            continue
        plain, done = plain + output[done : found.start()], found.end()
        if waiting[key]:
            places[waiting[key].popleft()] = len(plain)
            continue
        meant = next((code.text for code, own in zip(masked.codes, masked.stand_ins, strict=True) if own == key), key)
        extra.append(f"the model wrote {meant} once too often, which is left out")
        done += plain[-1:] == output[done : done + 1] == " "
    return plain + output[done:], places, extra


def _guess(masked: Masked, index: int, plain: str, places: dict[int, int]) -> int:
    """As far from the nearest code that is there as in the source, at a word's edge."""

    def in_source(index: int) -> int:
        before = (code for code in masked.codes[:index] if code.start >= masked.inner.start)
        return masked.codes[index].start - masked.inner.start - sum(len(code.text) for code in before)

    shown = (code for code, stand_in in zip(masked.codes, masked.stand_ins, strict=True) if stand_in)
    length = masked.inner.stop - masked.inner.start - sum(len(code.text) for code in shown)
    anchors, own = [(0, 0), (length, len(plain)), *((in_source(at), to) for at, to in places.items())], in_source(index)
    there, here = min(anchors, key=lambda anchor: abs(anchor[0] - own))
    wanted = here + (own - there) * len(plain) / max(1, length)
    edge = r"(?<=\w)(?!\w)|\Z" if masked.codes[index].kind == "closing" else r"(?<!\S)(?=\S)|(?<=\w)(?=\W*\Z)|\Z"
    edges = [found.start() for found in re.finditer(f"{edge}|(?<=[\u3000-\u9fff])", plain)]
    return min(edges, key=lambda place: abs(place - wanted))


def _nests(order: Sequence[int], codes: Sequence[Code], paired: dict[int, int]) -> bool:
    """Pairs may change places, but not the pair that they lie in. Tags whose partner is elsewhere keep their order."""

    def outline(order: Sequence[int]) -> tuple[dict[int, list[int]], list[int]] | None:
        around, opened, lone = {}, list[int](), []
        for index in (index for index in order if codes[index].kind in ("opening", "closing")):
            if index not in paired:
                lone.append(index)
            elif codes[index].kind == "closing" and (not opened or opened.pop() != paired[index]):
                return None
            around[index] = opened[-1:]
            if index in paired and codes[index].kind == "opening":
                opened.append(index)
        return around, lone

    return outline(order) == outline(sorted(order))


def _joined(masked: Masked, order: Sequence[int], texts: Sequence[str], apart: Sequence[int]) -> str:
    """`apart` are the variables and addresses that need spaces of their own."""
    stretches, runs = [texts[0]], list[list[Code]]()  # a run of tags lies between each two stretches
    for index, text in zip(order, texts[1:], strict=True):
        if (code := masked.codes[index]).kind == "word":
            before = " " * (index in apart and not stretches[-1][-1:].isspace())
            after = " " * (index in apart and not re.match(r"\s|[.,;:!?]+(\s|\Z)", text))
            stretches[-1] += before + code.text + after + text
        elif runs and not stretches[-1].strip():
            runs[-1].append(code)
            stretches[-1] += text
        else:
            runs.append([code])
            stretches.append(text)
    result = stretches[0]
    for run, after in zip(runs, stretches[1:], strict=True):
        result = result.rstrip() + _spaced(run, result, after, masked.source) + after.lstrip()
    return result.strip()


def _spaced(run: Sequence[Code], before: str, after: str, source: str) -> str:
    """Tags hug what they enclose. One that stands alone has the spaces that it had in the source."""
    left, right = before[-1:].isspace(), after[:1].isspace()
    had_left, had_right = source[run[0].start - 1 : run[0].start], source[run[-1].stop : run[-1].stop + 1]
    ends_clause = bool(re.match(r"\s*[.,;:!?](?!\w)", after))
    if all(code.kind == "empty" for code in run):
        between = (source[first.stop : second.start] for first, second in itertools.pairwise(run))
        inner = "".join(gap * gap.isspace() + code.text for gap, code in zip(["", *between], run, strict=True))
        if all(_UNSPACED.match(each) for each in (had_left, had_right)):
            had_left, had_right = " " * left, " " * right
        outer = [each * (each.isspace() and (left or right)) for each in (had_left, had_right)]
        return outer[0] + inner + outer[1] * (not ends_clause)
    is_in_word = all(
        _SPACED_LETTER.match(source[code.start - 1 : code.start])
        and _SPACED_LETTER.match(source[code.stop : code.stop + 1])
        for code in run
    )
    is_glued = not (left or had_left.isalnum()) and before.endswith(had_left)  # as in and/<b>or</b>
    parts_words = (left or right) and not (is_glued or re.match(r"\s*[^\w\s]", after) or before.endswith(tuple('(["/')))
    is_outside = (left and run[0].kind != "closing") or (right and run[-1].kind != "opening")
    texts = [code.text for code in run]
    if (parts_words or is_outside) and not is_in_word and before.strip() and after.strip():
        place = next((at for at, code in enumerate(run) if code.kind == "opening"), len(run))
        own = had_right if place == len(run) else had_left
        texts.insert(place, own if own.isspace() else " ")
    return "".join(texts)
