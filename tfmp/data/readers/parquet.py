"""Pairs from Parquet, whose rows are read as JSON's records are."""

from collections.abc import Iterator
from typing import Any

from tfmp.config import Corpus
from tfmp.data.readers.json_records import read_records
from tfmp.data.readers.opening import File, open_seekable
from tfmp.data.readers.sides import Sides
from tfmp.errors import InputError

_BATCH_ROWS = 1024


def read_parquet(file: File, corpus: Corpus, sides: Sides) -> Iterator[tuple[str, str]]:
    return read_records(enumerate(_rows(file), 1), file, corpus, sides)


def _rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    with open_seekable(file) as (stream, packed_size):
        try:
            table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            file.require_unpacks_within(sum(group.total_byte_size for group in groups), packed_size)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"{file} is a damaged or incomplete Parquet file ({error!s:.200}). Fetch it again."
            ) from error
