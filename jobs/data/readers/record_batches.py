"""Shared code for the formats that PyArrow reads as record batches of whole columns: Parquet, ORC and Arrow IPC."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import SEEK_END
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import is_list
from evenkeel.jobs.data.readers import expansion, nested
from evenkeel.jobs.data.readers.chunk import Chunk, find_columns, has_column, rows_per_chunk
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

# Takes the names of the top-level columns to read.
BatchReader = Callable[[list[str]], Iterable[pa.RecordBatch]]
# Also takes how many rows a table should have at least.
TableReader = Callable[[list[str], int], Iterable[pa.Table]]


@contextmanager
def open_file(path: Readable, format_name: str) -> Iterator[BinaryIO]:
    """Yield the file. A failure to read, in the body of the `with`, becomes an `InputError`."""
    try:
        with path.open("rb") as file:
            yield file
    except (MemoryError, pa.ArrowCapacityError) as error:
        raise InputError(f"{path} has cells that are too large to read: {error}") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is cut off, damaged or not {format_name}: {error}") from None


def column_names(schema: pa.Schema, wanted: Sequence[str]) -> list[str]:
    return [column.name for column in _readable_columns(schema, wanted)]


def find_nested_columns(
    path: Readable, schema: pa.Schema, wanted: Sequence[str]
) -> dict[str, nested.NestedColumn]:
    readable = _readable_columns(schema, wanted)
    positions = find_columns(wanted, [column.name for column in readable], path)
    return {name: readable[position] for name, position in positions.items()}


def _readable_columns(schema: pa.Schema, wanted: Sequence[str]) -> list[nested.NestedColumn]:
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


def chunks(
    path: Readable, schema: pa.Schema, read_batches: BatchReader, wanted: Sequence[str]
) -> Iterator[Chunk]:
    """Yield the wanted columns, with nested types as in Parquet. Small batches are joined and large ones split."""
    yield from table_chunks(
        path, schema, lambda names, rows: _join_batches(path, read_batches(names), rows), wanted
    )


def table_chunks(
    path: Readable, schema: pa.Schema, read_tables: TableReader, wanted: Sequence[str]
) -> Iterator[Chunk]:
    """Yield the wanted columns of tables that are in memory. `path` only names them in messages."""
    stored = {name: own.path for name, own in find_nested_columns(path, schema, wanted).items()}
    top_level = list(dict.fromkeys(own[0] for own in stored.values())) or schema.names[:1]
    rows_read, step = 0, rows_per_chunk(len(wanted))
    for table in read_tables(top_level, step):
        for start in range(0, len(table), step):
            rows = table.slice(start, step)
            cells = {
                name: nested.select_field(rows[own[0]].combine_chunks(), own[1:])
                for name, own in stored.items()
            }
            yield from plain_chunks(path, cells, np.arange(rows_read, rows_read + len(rows)) + 1)
            rows_read += len(rows)


def _join_batches(path: Readable, batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Yield tables of at least so many rows, and refuse a file that expands past the limit."""
    with path.open("rb") as file:
        stored = file.seek(0, SEEK_END)
    pending: list[pa.RecordBatch] = []
    pending_rows = expanded = 0
    for batch in batches:
        # ORC and Arrow IPC have no checksums, and a damaged offset would be followed outside its buffer.
        batch.validate(full=True)
        expanded += sum(map(_decoded_bytes, batch.columns))
        expansion.check_expansion(
            path, stored, expanded, 0, "Check it for huge or endlessly repeated values."
        )
        pending.append(batch)
        pending_rows += len(batch)
        if pending_rows >= rows:
            yield pa.Table.from_batches(pending)
            pending, pending_rows = [], 0
    if pending:
        yield pa.Table.from_batches(pending)


def _decoded_bytes(cells: pa.Array) -> int:
    """Return the size of the cells once each code of a dictionary is replaced by its string."""
    if is_list(cells.type):
        return _decoded_bytes(cells.flatten())
    if pa.types.is_struct(cells.type):
        return sum(map(_decoded_bytes, cells.flatten()))
    if pa.types.is_dictionary(cells.type) and not pa.types.is_primitive(cells.type.value_type):
        lengths = pc.binary_length(cells.dictionary.cast(pa.large_binary()))
        return int(pc.sum(lengths.take(cells.indices)).as_py() or 0)
    return int(cells.nbytes)
