"""Names a corpus by its content, so that caches and runs notice when it changes."""

from pathlib import Path

from tfmp.config import Corpus, DataConfig
from tfmp.config.formats import is_glob
from tfmp.data import demo
from tfmp.data.memo import remembered
from tfmp.data.readers.opening import unreadable
from tfmp.data.readers.shards import shards_of
from tfmp.data.readers.tfds import download_tfds, may_be_prepared, tfds_files
from tfmp.errors import InputError
from tfmp.files import digest_of, file_sha256

_REMEMBER_ABOVE_BYTES = 2**24


def is_present(corpus: Corpus, data: DataConfig) -> bool:
    if corpus.tfds:
        return may_be_prepared(corpus, data) and bool(tfds_files(corpus, data))
    return all(path.exists() for path in files_of(corpus))


def is_rereadable(corpus: Corpus) -> bool:
    """A pipe is not."""
    return all(path.is_file() for path in files_of(corpus))


def is_file_of(corpus: Corpus, path: Path) -> bool:
    return path.exists() and any(file.exists() and path.samefile(file) for file in files_of(corpus))


def ensure_present(corpus: Corpus, data: DataConfig) -> None:
    """Downloads a TFDS corpus, and refuses a missing file."""
    if corpus.tfds and not is_present(corpus, data):
        download_tfds(corpus, data)
    for path in files_of(corpus):
        if not path.is_file():
            problem = (
                "is not a regular file" if path.exists() else "matches no file" if is_glob(path) else "does not exist"
            )
            problem = "is a folder with no file of text" if path.is_dir() else problem
            raise InputError(
                f"The corpus file {path} {problem}. Correct it under `data` in the config; a relative path "
                "starts at that file's folder, or at the working directory in a preset or a flag."
            )


def corpus_digest(corpus: Corpus, data: DataConfig) -> str:
    """Covers the bytes and how they are read, and not where the files lie."""
    unread = {"name", "source", "target", "path", "weight", "max_unpack_ratio"}
    reading = corpus.model_dump(exclude=unread, exclude_none=True)
    if corpus.path:
        reading["read_as"] = corpus.file_format
    for key in ("source", "target", "path"):  # the names of a folder's files say how each is read
        if (path := getattr(corpus, key)) and (shards := shards_of(path)) != [path]:
            reading[key] = [shard.name for shard in shards]
    if corpus.generated:
        return digest_of([reading, demo.VERSION])
    files = tfds_files(corpus, data) if corpus.tfds else files_of(corpus)
    languages = None if corpus.source else corpus.languages(data)
    return digest_of([reading, languages, [_content_digest(path) for path in files]])


def files_of(corpus: Corpus) -> list[Path]:
    return [shard for path in (corpus.source, corpus.target, corpus.path) if path for shard in shards_of(path)]


def training_data_digest(data: DataConfig) -> str:
    """Of all that the user decides about the rows. If they change and this does not, tfmp reads them otherwise."""
    corpora = [(corpus_digest(corpus, data), corpus.weight) for corpus in data.train]
    filters = data.filters.model_dump(exclude_defaults=True)
    recipe = [corpora, filters, data.temperature, data.max_length, data.length_limits, data.truncate]
    return digest_of([*recipe, *filter(None, [glossary_digest(data), data.prompt])])


def glossary_digest(data: DataConfig) -> list[object] | None:
    """With the languages, which pick its columns and how its terms are inflected."""
    if data.glossary is None:
        return None
    return [[each.languages(data) for each in data.train], *map(_content_digest, shards_of(data.glossary))]


def _content_digest(path: Path) -> str:
    try:
        status = path.stat()
        if status.st_size < _REMEMBER_ABOVE_BYTES:
            return file_sha256(path)
        stamp = [path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return str(remembered("digests", stamp, lambda: file_sha256(path)))
    except OSError as error:
        raise unreadable(path, error) from error
