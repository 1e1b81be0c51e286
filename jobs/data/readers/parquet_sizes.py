"""Finds how large a Parquet file's columns are once decoded, without holding them in memory.

Dictionaries, run lengths, shared prefixes and compression each let a few kilobytes stand for gigabytes.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import is_list
from evenkeel.monitor.common.errors import InputError

MAX_EXPANSION = 1000
"""How many times its own size a file may be once decoded, if that is more than one batch."""
BATCH_BYTES = 1 << 28

_VALUE_BYTES = 4
# Strings that may be larger than this in one row group are measured, and others are estimated.
_ESTIMATED_BYTES = 1 << 24
_ROWS_OF_CODES, _ROWS_OF_STRINGS = 1 << 12, 1 << 7


def rows_per_batch(path: Path, stream: BinaryIO, metadata: Any, leaves: Mapping[int, str]) -> int:
    """Return how many rows take about `BATCH_BYTES`. Raise `InputError` if the file expands past the limit.

    `leaves` has the numbers of the Parquet columns that are read, each with its name for a message.
    """
    file_bytes = stream.seek(0, os.SEEK_END)
    limit, total, row_bytes = max(BATCH_BYTES, MAX_EXPANSION * file_bytes), 0, 1.0
    for leaf, name in leaves.items():
        largest_row = 0.0
        for size, rows in _decoded_sizes(stream, metadata, leaf):
            total, largest_row = total + size, max(largest_row, size / max(rows, 1))
            if total > limit:
                raise InputError(
                    f"{path} has {file_bytes:,} bytes, and with column {name} it expands to more than "
                    f"{limit >> 20:,} MB. The limit is {MAX_EXPANSION:,} times a file's size, or "
                    f"{BATCH_BYTES >> 20} MB if that is more. Check the column for huge or endlessly repeated values."
                )
        row_bytes += largest_row
    return max(1, int(BATCH_BYTES / row_bytes))


def _decoded_sizes(stream: BinaryIO, metadata: Any, leaf: int) -> Iterator[tuple[int, int]]:
    """Yield the bytes and the number of rows of each piece of a column. The cheapest to find come first."""
    column, groups = metadata.schema.column(leaf), map(metadata.row_group, range(metadata.num_row_groups))
    for number, group in enumerate(groups):
        chunk = group.column(leaf)
        stored = chunk.total_uncompressed_size
        yield max(stored, chunk.num_values * max(column.length, _VALUE_BYTES)), group.num_rows
        has_prefixes = "DELTA_BYTE_ARRAY" in chunk.encodings
        if column.physical_type != "BYTE_ARRAY" or chunk.num_values * stored <= _ESTIMATED_BYTES:
            continue
        if has_prefixes or chunk.has_dictionary_page:
            yield from _string_sizes(stream, metadata, number, leaf, as_codes=not has_prefixes)


def _string_sizes(
    stream: BinaryIO, metadata: Any, number: int, leaf: int, *, as_codes: bool
) -> Iterator[tuple[int, int]]:
    """Measure the strings of one row group. As codes in a dictionary, the repeated ones take no memory."""
    import pyarrow.parquet

    group, name = metadata.row_group(number), metadata.schema.column(leaf).path
    file = pyarrow.parquet.ParquetFile(
        stream, metadata=metadata, read_dictionary=[name] if as_codes else None, buffer_size=1 << 20
    )

    def batches(rows: int) -> Iterator[tuple[pa.Array, int]]:
        for batch in file.reader.iter_batches(rows, [number], [leaf], use_threads=False):
            yield _leaf_values(batch.column(0)), len(batch)

    if as_codes:
        # The first row comes with the whole dictionary, whose longest entry is nearly always short.
        first = next((values for values, _ in batches(1)), pa.nulls(0))
        if pa.types.is_dictionary(first.type) and len(first.dictionary):
            longest = pc.max(pc.binary_length(first.dictionary)).as_py()
            if longest * group.column(leaf).num_values <= max(_ESTIMATED_BYTES, 256 * group.num_rows):
                yield 0, group.num_rows
                return
    for values, rows in batches(_ROWS_OF_CODES if as_codes else _ROWS_OF_STRINGS):
        if pa.types.is_dictionary(values.type):
            yield pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0, rows
        else:
            yield values.nbytes, rows


def _leaf_values(cells: pa.Array) -> pa.Array:
    """Unwrap a column of which one leaf was read."""
    while cells.type.num_fields:
        cells = cells.values if is_list(cells.type) or pa.types.is_map(cells.type) else cells.field(0)
    return cells
