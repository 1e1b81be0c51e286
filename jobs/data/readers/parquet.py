"""Reads Parquet files. A row's line is its number in the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers import nested, parquet_sizes
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, find_columns, has_column, rows_per_chunk
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("parquet",), (".parquet", ".pq"), (b"PAR1\x15",), is_text=False, is_typed=True)


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    return [column.name for column in readable_columns(schema(path), wanted)]


def schema(path: Readable) -> pa.Schema:
    with _open_file(path) as (file, _):
        return file.schema_arrow


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    with _open_file(path) as (file, stream):
        readable = readable_columns(file.schema_arrow, wanted)
        positions = find_columns(wanted, [column.name for column in readable], path)
        stored = {name: readable[position] for name, position in positions.items()}
        leaves = {leaf: name for name, column in stored.items() for leaf in column.leaves}
        rows, rows_read = rows_per_chunk(len(wanted)), 0
        if not options.legacy_types:
            rows = min(rows, parquet_sizes.rows_per_batch(path, stream, file.metadata, leaves))
        for batch in file.iter_batches(rows, columns=[file.schema.column(leaf).path for leaf in leaves]):
            cells = {
                name: nested.select_field(batch[own.path[0]], own.path[1:]) for name, own in stored.items()
            }
            yield from plain_chunks(path, cells, np.arange(rows_read + 1, rows_read + len(batch) + 1))
            rows_read += len(batch)
        if rows_read != file.metadata.num_rows:
            raise InputError(
                f"{path} is damaged: it has {rows_read:,} of its {file.metadata.num_rows:,} rows."
            )


def readable_columns(schema: pa.Schema, wanted: Sequence[str]) -> list[nested.NestedColumn]:
    return [own for own in nested.nested_columns(schema) if own.is_listed or has_column(wanted, own.name)]


def plain_chunks(path: Readable, cells: dict[str, pa.Array], lines: Array) -> Iterator[Chunk]:
    """Yield a batch as one chunk, or as several if its sparse vectors would be too large once they are dense."""
    widths = {name: nested.sparse_width(column) for name, column in cells.items()}
    for name, width in widths.items():
        nested.check_vector_size(width, name, str(path))
    step = rows_per_chunk(sum(widths.values()))
    for start in range(0, len(lines), step):
        own_lines, plain, malformed = lines[start : start + step], {}, dict[int, str]()
        for name, column in cells.items():
            plain[name], invalid = nested.to_plain(column.slice(start, step))
            malformed |= dict.fromkeys(own_lines[invalid].tolist(), f"has an invalid vector in column {name}")
        if malformed:
            is_valid = ~np.isin(own_lines, list(malformed))
            own_lines, plain = own_lines[is_valid], {k: v.filter(is_valid) for k, v in plain.items()}
        yield Chunk(own_lines, plain, malformed)


@contextmanager
def _open_file(path: Readable) -> Iterator[tuple["pa.parquet.ParquetFile", BinaryIO]]:
    import pyarrow.parquet

    try:
        with (
            path.open("rb") as stream,
            pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file, stream
    except (MemoryError, pa.ArrowCapacityError) as error:
        raise InputError(f"{path} has cells that are too large to read: {error}") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is cut off, damaged or not Parquet: {error}") from None
