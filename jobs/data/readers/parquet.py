"""Reads Parquet files. A row's line is its number in the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers import nested, parquet_sizes, record_batches
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, rows_per_chunk
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("parquet",), (".parquet", ".pq"), (b"PAR1\x15",), is_text=False, is_typed=True)


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    return record_batches.column_names(schema(path), wanted)


def schema(path: Readable) -> pa.Schema:
    with _open_file(path) as (file, _):
        return file.schema_arrow


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    with _open_file(path) as (file, stream):
        stored = record_batches.find_nested_columns(path, file.schema_arrow, wanted)
        leaves = {leaf: name for name, column in stored.items() for leaf in column.leaves}
        rows, rows_read = rows_per_chunk(len(wanted)), 0
        if not options.legacy_types:
            rows = min(rows, parquet_sizes.rows_per_batch(path, stream, file.metadata, leaves))
        for batch in file.iter_batches(rows, columns=[file.schema.column(leaf).path for leaf in leaves]):
            cells = {
                name: nested.select_field(batch[own.path[0]], own.path[1:]) for name, own in stored.items()
            }
            yield from record_batches.plain_chunks(
                path, cells, np.arange(rows_read + 1, rows_read + len(batch) + 1)
            )
            rows_read += len(batch)
        if rows_read != file.metadata.num_rows:
            raise InputError(
                f"{path} is damaged: it has {rows_read:,} of its {file.metadata.num_rows:,} rows."
            )


@contextmanager
def _open_file(path: Readable) -> Iterator[tuple["pa.parquet.ParquetFile", BinaryIO]]:
    import pyarrow.parquet

    with (
        record_batches.open_file(path, "Parquet") as stream,
        pyarrow.parquet.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as file,
    ):
        yield file, stream
