"""Translation sets from TensorFlow Datasets."""

import importlib.util
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tfmp.config import Corpus, DataConfig
from tfmp.data.readers.records import DROPPED
from tfmp.errors import InputError, TfmpError
from tfmp.files import file_lock
from tfmp.frameworks import import_framework
from tfmp.logs import log, waiting_for


def tfds_files(corpus: Corpus, data: DataConfig) -> list[Path]:
    """The files that identify a prepared set, or none if it has not been prepared."""
    with _explaining(corpus):
        builder = _builder(corpus, data)
        if not builder.is_prepared():
            return []
    return sorted(Path(builder.data_dir).glob("dataset_info.json"))


def may_be_prepared(corpus: Corpus, data: DataConfig) -> bool:
    """A quick look that spares importing TFDS when its folder lacks the set."""
    return (_root(data) / _set_name(corpus)).is_dir()


def download_tfds(corpus: Corpus, data: DataConfig) -> None:
    """One process fetches a set, and any other that wants it waits for that."""
    lock = _root(data) / f".{_set_name(corpus)}.tfmp-lock"
    with ExitStack() as held:
        with waiting_for(f"another process to download {corpus.tfds}"):
            held.enter_context(file_lock(lock))
        held.enter_context(_explaining(corpus))
        held.enter_context(redirect_stdout(sys.stderr))  # TFDS prints its progress, and stdout is for our result
        builder = _builder(corpus, data)
        if not builder.is_prepared():
            log.info(f"Downloading {corpus.tfds} to {builder.data_dir}; this happens once")
            builder.download_and_prepare(download_config=_tfds().download.DownloadConfig(try_download_gcs=False))


def read_tfds(corpus: Corpus, data: DataConfig) -> Iterator[tuple[str, str]]:
    with _explaining(corpus):
        builder = _builder(corpus, data)
        source, target = corpus.languages(data)
        features = builder.info.features
        # In a set such as ted_multi_translate, each example lists the languages that it has.
        varying = next((key for key in features.keys() if getattr(features[key], "languages", None)), None)  # noqa: SIM118
        varying = None if {source, target} <= set(features.keys()) else varying
        languages = features[varying].languages if varying else list(features.keys())
        if not {source, target} <= set(languages):
            raise InputError(
                f"{corpus.tfds} has the languages {', '.join(languages)}, not {source} "
                f"and {target}. Correct `data.source_language` and `data.target_language`."
            )
        import tensorflow as tf

        for shard in builder.info.splits[corpus.split or "train"].file_instructions:
            records = _records(shard.filename, builder.info.file_format)
            for record in itertools.islice(records, shard.skip, None if shard.take < 0 else shard.skip + shard.take):
                texts = _texts_by_language(tf.train.Example.FromString(record).features.feature, varying)
                yield (
                    (texts[source].decode(), texts[target].decode()) if source in texts and target in texts else DROPPED
                )


def _texts_by_language(example: Any, varying: str | None) -> dict[str | None, bytes]:
    if varying is None:
        return {key: value.bytes_list.value[0] for key, value in example.items() if value.bytes_list.value}
    languages, texts = (example[f"{varying}/{key}"].bytes_list.value for key in ("language", "translation"))
    return dict(zip(map(bytes.decode, languages), texts, strict=True))


def _records(path: str, file_format: Any) -> Iterator[bytes]:
    """Not through tf.data: it starts TensorFlow's runtime, which takes the GPUs and fixes the devices for good."""
    kind = getattr(file_format, "value", None) or "tfrecord"
    if kind == "tfrecord":
        import tensorflow as tf

        yield from tf.compat.v1.io.tf_record_iterator(path)
    elif kind == "array_record":
        from array_record.python.array_record_module import ArrayRecordReader

        with closing(ArrayRecordReader(path)) as reader:
            yield from (reader.read() for _ in range(reader.num_records()))
    else:
        raise InputError(f"{path} is stored as {kind}. Prepare the set as tfrecord or array_record.")


def _root(data: DataConfig) -> Path:
    return data.tfds_dir or Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _set_name(corpus: Corpus) -> str:
    return str(corpus.tfds).split("/")[0].split(":")[0]


def _tfds() -> Any:
    if not all(importlib.util.find_spec(name) for name in ("tensorflow", "tensorflow_datasets")):
        raise InputError(
            "Reading a TFDS corpus needs tensorflow and tensorflow-datasets, whichever backend trains. "
            "Install them, or point `data.train` at text files."
        )
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or TFDS asks the cloud's metadata service for credentials
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import_framework("tensorflow", "tensorflow")
    tfds = import_framework("tensorflow_datasets", "tensorflow")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # it calls its record iterator deprecated
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or a builder asks GCS for its metadata
    return tfds


def _builder(corpus: Corpus, data: DataConfig) -> Any:
    return _tfds().builder(corpus.tfds, data_dir=str(data.tfds_dir) if data.tfds_dir else None, try_gcs=False)


@contextmanager
def _explaining(corpus: Corpus) -> Iterator[None]:
    try:
        yield
    except TfmpError:
        raise
    except Exception as error:  # TFDS has no base class for its failures
        if "manual" in str(error).lower():  # its instructions say what to download, and where to put it
            raise InputError(f"{corpus} must be downloaded by hand. TFDS says:\n{str(error).strip()}") from error
        detail = next(iter(str(error).strip().splitlines()), "")[:300]
        raise InputError(
            f"TFDS cannot give {corpus}: {type(error).__name__}: {detail}\nCheck the name, the split and "
            "`data.tfds_dir`. With no internet here, run `tfmp prepare` elsewhere and copy that folder."
        ) from error
