"""Pairs from one file a side: plain lines, or the segments of WMT's SGML. Also finds such files by their names."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from xml.sax.saxutils import unescape

from tfmp.config import Corpus
from tfmp.config.formats import without_compression
from tfmp.data.readers.languages import known_language
from tfmp.data.readers.lines import read_lines
from tfmp.data.readers.opening import File
from tfmp.data.readers.records import MAX_RECORD_CHARACTERS, one_line
from tfmp.data.readers.shards import listed
from tfmp.data.readers.sides import BadRecordError, Sides
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

_SGML_START = re.compile(r"\s*(<(srcset|refset|tstset|mteval)[\s>]|<doc\s[^>]*docid)", re.I)
_SGML_PART = re.compile(r"<doc\s([^>]*)>|<seg(?:\s([^>]*))?>(.*?)</seg\s*>", re.I | re.S)
_OPUS_EXTRAS = re.compile(r".*\.(ids|xml|scores?|domain|yaml|metadata)", re.I)


def read_two_files(source: Path | File, target: Path | File, encoding: str | None = None) -> Iterator[tuple[str, str]]:
    (left, is_left_sgml), (right, is_right_sgml) = (_sniffed(read_lines(file, encoding)) for file in (source, target))
    if is_left_sgml and is_right_sgml:
        yield from _paired_segments(_segments(left, source), _segments(right, target), source, target)
    else:
        left = (text for _, text in _segments(left, source)) if is_left_sgml else left
        right = (text for _, text in _segments(right, target)) if is_right_sgml else right
        yield from _paired_lines(left, right, source, target)


def _sniffed(lines: Iterator[str]) -> tuple[Iterator[str], bool]:
    start = list(itertools.islice(lines, 1))
    if start and (not start[0].strip() or start[0].startswith("<?xml")):
        start += itertools.islice(lines, 3)
    return itertools.chain(start, lines), any(map(_SGML_START.match, start))


def _paired_lines(
    sources: Iterable[str], targets: Iterable[str], source: object, target: object
) -> Iterator[tuple[str, str]]:
    """Extra blank lines at the end of one file are no mismatch, if the text of both ends on the same line."""
    source_lines = target_lines = 0
    last_text = ("", "")
    for left, right in itertools.zip_longest(sources, targets):
        source_lines += left is not None
        target_lines += right is not None
        if (left and not left.isspace()) or (right and not right.isspace()):
            last_text = (left or "", right or "")
        if left is not None and right is not None:
            yield left, right
    if source_lines != target_lines and not all(map(str.strip, last_text)):
        raise InputError(
            f"{source} has {source_lines:,} lines and {target} has {target_lines:,}. Line N of one must "
            "translate line N of the other: add the missing lines, or remove the extra ones, blank ones too."
        )


def _segments(lines: Iterable[str], file: object) -> Iterator[tuple[str, str]]:
    """Each one's place and text. These files are not XML: their text has bare `&` and `<` in it."""
    document, pending = "", ""
    for number, line in enumerate(lines, 1):
        pending, end = f"{pending}{line}\n", 0
        for part in _SGML_PART.finditer(pending):
            if part[1] is not None:
                document = _attribute(part[1], "docid")
            elif re.search(r"<seg[\s>]", part[3], re.I):
                raise InputError(f"{file}:{number}: a <seg> begins before the last has ended. Close it with </seg>.")
            else:
                text = unescape(one_line(part[3]), {"&quot;": '"', "&apos;": "'"})
                yield f"segment {_attribute(part[2] or '', 'id')} of document {document}", text
            end = part.end()
        unclosed = re.compile(r"<seg[\s>]", re.I).search(pending, end)
        pending = pending[unclosed.start() :] if unclosed else ""
        if len(pending) > MAX_RECORD_CHARACTERS or pending.count("\n") > 100:
            break
    if pending:
        raise InputError(f"{file}:{number}: a <seg> never ends. Close it with </seg>, or fetch the file again.")


def _attribute(attributes: str, name: str) -> str:
    found = re.search(rf"""\b{name}\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", attributes, re.I)
    return found[found.lastindex or 0] if found else "?"


def _paired_segments(
    sources: Iterable[tuple[str, str]], targets: Iterable[tuple[str, str]], source: object, target: object
) -> Iterator[tuple[str, str]]:
    for left, right in itertools.zip_longest(sources, targets, fillvalue=("its end", "")):
        if left[0] != right[0]:
            raise InputError(
                f"{source} has {left[0]} where {target} has {right[0]}. Give the two sides of one test set, with one "
                "reference."
            )
        yield left[1], right[1]


def language_of(name: str) -> tuple[str, str]:
    """A file's name without its language, and that, as in `Europarl.de-en.de`, `train_de.txt` and `de/train.txt`."""
    bare = re.sub(r"\.(txt|sgml?)$", "", without_compression(name), flags=re.I)
    folder, _, base = bare.rpartition("/")
    outer, _, parent = folder.rpartition("/")
    stem, dot, suffix = base.rpartition(".")
    dotted = (f"{folder}/{re.sub('-(src|ref)$', '', stem)}", suffix if dot else "")
    others = [(f"{folder}/{base.rpartition('_')[0]}", base.rpartition("_")[2])]
    others += [(f"{outer}/*/{base}", parent)] * (not dot)
    return next((each for each in (dotted, *others) if known_language(each[1])), dotted)


def matched_files(sources: list[File], targets: list[File], corpus: Corpus) -> list[tuple[File, File]]:
    """By their names, since two globs need not sort alike. Only names with nothing in common go by their order."""

    def key(file: File) -> str:
        stem, language = language_of(file.label)
        return PurePosixPath(stem if known_language(language) else without_compression(file.label)).name

    def numbers(file: File) -> list[int]:
        return [int(number) for number in re.findall("[0-9]{1,18}", PurePosixPath(without_compression(file.name)).name)]

    ours, theirs = [key(file) for file in sources], [key(file) for file in targets]
    pairs = list(zip(sources, targets, strict=False))
    if len(sources) == len(targets) == 1:
        return pairs
    if corpus.source == corpus.target:
        raise InputError(
            f"{corpus.source} is both the source and the target, and has several files. Give it as `path`."
        )
    if sorted(ours) == sorted(theirs):
        waiting = defaultdict(list)
        for name, file in zip(theirs, targets, strict=True):
            waiting[name].append(file)
        return [(file, waiting[name].pop(0)) for name, file in zip(ours, sources, strict=True)]
    if len(sources) != len(targets) or set(ours) & set(theirs) or any(numbers(a) != numbers(b) for a, b in pairs):
        raise InputError(
            f"The files of {corpus.source} and {corpus.target} do not match one to one: {listed(sources)}, against "
            f"{listed(targets)}. Give one target for each source, with the same name but for its language."
        )
    return pairs


def sides_by_name(files: Sequence[File], sides: Sides, whole: object) -> list[tuple[File, File]]:
    """The files that are named for the two languages, as Moses corpora are. None if the files are not of that kind."""
    groups: dict[str, list[tuple[str, File]]] = defaultdict(list)
    for file in files:
        stem, language = language_of(file.label)
        if not _OPUS_EXTRAS.fullmatch(file.name) and (known_language(language) or sides.asks_for(language)):
            groups[stem].append((language, file))
    if not any(len(group) > 1 for group in groups.values()):
        return []
    pairs = []
    for stem, group in groups.items():
        languages = [language for language, _ in group]
        try:
            found = sides.by_name(languages)
        except BadRecordError as error:
            raise InputError(f"{stem}: {error} `members` chooses among the files.") from error
        if not found:
            raise InputError(f"{stem}: {sides.not_among(languages, 'languages')} `members` chooses among the files.")
        pairs.append((group[found[0]][1], group[found[1]][1]))
    grouped = {file.label for group in groups.values() for _, file in group}
    if others := [file for file in files if file.label not in grouped and not _OPUS_EXTRAS.fullmatch(file.name)]:
        warn(f"{whole} is read by its files for each language, and these others are left out: {listed(others)}.")
    return pairs


def warnings_about_names(source: Path, target: Path, sides: Sides) -> Iterator[str]:
    if source.exists() and target.exists() and source.samefile(target):
        yield f"{source} is both the source and the target, so the model learns to copy. Check `target`."
    languages = [language_of(path.name)[1] for path in (source, target)]
    if all(languages) and sides.are_swapped(languages[0], languages[1], or_both=True):
        yield (
            f"By their names, {source} and {target} are the wrong way round for {sides.source} to {sides.target}. "
            "Swap them. To train in that direction too, list them in order with `reverse: true`."
        )
