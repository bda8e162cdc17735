"""The files that a path stands for: a glob's, a folder's or an archive's, in a stable order.

Not by fsspec, which limits neither the size nor the number of members, and takes a cut tar file for a whole one.
"""

import fnmatch
import functools
import glob
import hashlib
import itertools
import re
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

from tfmp.config import Corpus
from tfmp.config.formats import is_glob, refusal_of_format, without_compression
from tfmp.data.readers.opening import MAX_LAYERS, File, first_bytes, open_bytes, open_seekable
from tfmp.data.readers.warnings import warn
from tfmp.errors import InputError

_MOST_MEMBERS, _MOST_OPEN = 100_000, 8
_HIDDEN = re.compile(r"(\.|~\$).*|.*\.(md|crc|md5|sha256)", re.I)
_ABOUT_THE_DATA = re.compile(r"(_[^.]*|readme|licen[cs]e|copying|dataset_infos?)(\.(txt|json|html?))?", re.I)
_SPLITS = [re.compile(rf"(?<![a-z])({names})(?![a-z])", re.I) for names in ("train", "dev|val|valid|validation|test")]


def shards_of(path: Path) -> list[Path]:
    """A name that exists is never taken for a glob."""
    if path.is_dir():
        base, found = path, list(path.rglob("*"))
    elif is_glob(path) and not path.exists():
        base = next(parent for parent in path.parents if parent.is_dir())
        found = [base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]  # noqa: PTH207
    else:
        return [path]
    shards = [each for each in found if not each.is_dir() and _is_data(str(each.relative_to(base)))]
    return sorted(shards, key=lambda each: _natural_order(str(each))) or [path]


def unpacked_files(path: Path, corpus: Corpus, is_training: bool, archives: "OpenArchives") -> list[File]:
    """With each archive's members in its place. They can be read until `archives` is closed."""
    shards, members, most_ratio = shards_of(path), corpus.members, corpus.max_unpack_ratio
    if not shards[0].is_file():  # a pipe, which can be read only once, or nothing
        return [File.of(shards[0], most_ratio)]
    files = [leaf for shard in shards for leaf in _leaves(File.of(shard, most_ratio), archives, 0)]
    chosen = [file for file in files if not members or _matches(file.name, members)]
    if not chosen:
        wanted = f"that `members: {members}` matches" if members else "of text"
        raise InputError(f"{path} has no file {wanted}. Its files are: {listed(files)}.")
    return chosen if members else _of_one_split(chosen, path, is_training)


def _of_one_split(files: list[File], path: Path, is_training: bool) -> list[File]:
    names = [file.label.removeprefix(str(path)) if path.exists() else PurePosixPath(file.name).name for file in files]
    train, held_out = ({f for f, name in zip(files, names, strict=True) if split.search(name)} for split in _SPLITS)
    if not (train - held_out and (left_out := held_out - train)):
        return files
    if not is_training:
        raise InputError(f"{path} holds both training and test files: {listed(files)}. Choose with `members`.")
    shown = listed([file for file in files if file in left_out])
    warn(f"{path} also holds test files, which are left out: {shown}. `members: '*'` trains on them too.")
    return [file for file in files if file not in left_out]


def without_copies(groups: Sequence[tuple[File, ...]]) -> list[tuple[File, ...]]:
    """Such as an archive beside what was unpacked from it. A group is one file with both sides, or a file a side."""
    names = [without_compression(PurePosixPath(group[0].name).name) for group in groups]
    counts, kept = Counter(names), dict[tuple[object, ...], tuple[File, ...]]()
    for name, group in zip(names, groups, strict=True):
        key = (name, *map(_digest, group)) if counts[name] > 1 else (name,)
        if (first := kept.setdefault(key, group)) is not group:
            warn(f"{group[0]} is a copy of {first[0]}, so it is left out.")
    return list(kept.values())


def _digest(file: File) -> bytes:
    with open_bytes(file) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def listed(files: Sequence[File]) -> str:
    return ", ".join(PurePosixPath(file.name).name for file in files[:8]) + ", ..." * (len(files) > 8) or "none"


def packed_format(file: File) -> str | None:
    """Of a file that is not text."""
    start = first_bytes(file)
    if start.startswith(b"PAR1"):
        return "parquet" if b"\x15" in start[4:6] or b"\0" in start else None
    if start[257:262] == b"ustar" and b"\0" in start[:257]:
        return "tar"
    if not start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return None
    with open_seekable(file) as (stream, _), _explaining(file, "zip"):
        return "xlsx" if "xl/workbook.xml" in zipfile.ZipFile(stream).namelist() else "zip"


def _leaves(file: File, archives: "OpenArchives", depth: int) -> Iterator[File]:
    kind = packed_format(file)
    if kind not in ("zip", "tar"):
        yield file
        return
    if refusal := refusal_of_format(file.name):  # such as a Word file, which is a zip too
        raise InputError(f"{file} {refusal}")
    if depth == MAX_LAYERS:
        raise InputError(f"{file} is an archive inside {MAX_LAYERS} others. Unpack it.")
    reader, packed_size = archives.open(file, kind)
    with _explaining(file, kind):
        entries = _entries(reader, file)
    size = sum(size for _, size, _ in entries)
    file.require_unpacks_within(size, packed_size)
    # What is left of the limit after this archive's own share, since limits multiply when they nest.
    ratio = max(1.0, file.most_ratio / max(1.0, size / max(1, packed_size)))
    for name, _, entry in sorted(entries, key=lambda each: _natural_order(each[0])):
        if _is_data(name):
            member = File(f"{file}/{name}", name, functools.partial(archives.open_member, file, kind, entry), ratio)
            yield from _leaves(member, archives, depth + 1)


class OpenArchives:
    """Those whose members are being read. Only the last few stay open, since a corpus may have thousands."""

    def __init__(self) -> None:
        self._open: dict[File, tuple[Any, int, ExitStack]] = {}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][-1].close()

    def open(self, file: File, kind: str) -> tuple[Any, int]:
        """Its reader, and its packed size."""
        if file not in self._open:
            with ExitStack() as held, _explaining(file, kind):
                stream, size = held.enter_context(open_seekable(file))
                reader = zipfile.ZipFile(stream) if kind == "zip" else tarfile.TarFile(fileobj=stream)
                self._open[file] = reader, size, held.pop_all()
        self._open[file] = self._open.pop(file)  # the newest comes last
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open)))[-1].close()
        return self._open[file][:2]

    def open_member(self, file: File, kind: str, entry: Any) -> Any:
        reader, _ = self.open(file, kind)
        if kind == "tar":
            return nullcontext(reader.extractfile(entry))
        try:
            return reader.open(entry)
        except (RuntimeError, NotImplementedError, ValueError) as error:  # a password, or a rare compression
            raise InputError(f"{file}/{entry.filename} cannot be unpacked ({error!s:.200}). Unpack it.") from error


@contextmanager
def _explaining(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, NotImplementedError, ValueError, OverflowError, OSError) as error:
        raise InputError(f"{file} is a damaged or incomplete {kind} file ({error}). Fetch it again.") from error


def _entries(archive: Any, file: File) -> list[tuple[str, int, Any]]:
    """Each file's name, size and entry. Folders, links and devices are left out."""
    is_zip = isinstance(archive, zipfile.ZipFile)
    entries = archive.infolist() if is_zip else list(itertools.islice(archive, _MOST_MEMBERS + 1))
    if len(entries) > _MOST_MEMBERS:
        raise InputError(f"{file} holds over {_MOST_MEMBERS:,} files. Join them into fewer.")
    if is_zip:
        return [(entry.filename, entry.file_size, entry) for entry in entries if not entry.filename.endswith("/")]
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
        raise tarfile.ReadError("it has no end mark")
    return [(entry.name, entry.size, entry) for entry in entries if entry.isfile()]


def _is_data(name: str) -> bool:
    *folders, base = PurePosixPath(name).parts or ("",)
    is_hidden = any(folder.startswith((".", "__MACOSX")) and folder != ".." for folder in folders)
    return not (is_hidden or _HIDDEN.fullmatch(base) or _ABOUT_THE_DATA.fullmatch(base))


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*/{pattern}")


def _natural_order(name: str) -> tuple[list[Any], str]:
    """`part-2` comes before `part-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))], name
