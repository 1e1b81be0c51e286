"""Reads Parquet files. A row's line is its number in the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, find_columns, rows_per_chunk
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("parquet",), (".parquet", ".pq"), (b"PAR1\x15",), is_text=False)


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    return list(schema(path).names)


def schema(path: Path) -> pa.Schema:
    with _open_file(path) as file:
        return file.schema_arrow


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    with _open_file(path) as file:
        names = file.schema_arrow.names
        stored = {name: names[position] for name, position in find_columns(wanted, names, path).items()}
        rows_read = 0
        for batch in file.iter_batches(rows_per_chunk(len(wanted)), columns=list(set(stored.values()))):
            lines = np.arange(rows_read + 1, rows_read + len(batch) + 1)
            yield Chunk(lines, {name: batch.column(found) for name, found in stored.items()})
            rows_read += len(batch)
        if rows_read != file.metadata.num_rows:
            raise InputError(
                f"{path} is damaged: it has {rows_read:,} of its {file.metadata.num_rows:,} rows."
            )


@contextmanager
def _open_file(path: Path) -> Iterator["pa.parquet.ParquetFile"]:
    import pyarrow.parquet

    try:
        with (
            path.open("rb") as stream,
            pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is cut off, damaged or not Parquet: {error}") from None
