"""Finds how large a Parquet file's columns are once decoded, without holding them in memory.

Dictionaries, run lengths, shared prefixes and compression each let a few kilobytes stand for gigabytes.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import is_list
from evenkeel.monitor.common.errors import InputError

MAX_EXPANSION, ALLOWED_BYTES = 1000, 1 << 28
"""Once decoded, a file may be so many times its own size, or so many bytes if that is more."""
BATCH_BYTES = 1 << 26

_VALUE_BYTES = 4
# An upper bound stands for a size if it is at most so many times the compressed bytes, far below the limit.
_ESTIMATED_EXPANSION = 100
_ROWS_OF_CODES, _ROWS_OF_STRINGS = 1 << 12, 1 << 7


def rows_per_batch(path: Path, stream: BinaryIO, metadata: Any, leaves: Mapping[int, str]) -> int:
    """Return how many rows take about `BATCH_BYTES`. Raise `InputError` if the file expands past the limit.

    `leaves` has the numbers of the Parquet columns that are read, each with its name for a message.
    """
    file_bytes = stream.seek(0, os.SEEK_END)
    limit, total, row_bytes = max(ALLOWED_BYTES, MAX_EXPANSION * file_bytes), 0, 1.0
    sizes = _DecodedSizes(stream, metadata, leaves)
    for leaf, name in leaves.items():
        largest_row = 0.0
        for size, rows in sizes.of_leaf(leaf):
            total, largest_row = total + size, max(largest_row, size / max(rows, 1))
            if total > limit:
                raise InputError(
                    f"{path} has {file_bytes:,} bytes, and with column {name} it expands to more than "
                    f"{limit >> 20:,} MB. The limit is {MAX_EXPANSION:,} times a file's size, or "
                    f"{ALLOWED_BYTES >> 20} MB if that is more. Check the column for huge or endlessly repeated values."
                )
        row_bytes += largest_row
    return max(1, int(BATCH_BYTES / row_bytes))


class _DecodedSizes:
    """Strings are read as codes in a dictionary where that is possible, so that repeated ones take no memory."""

    def __init__(self, stream: BinaryIO, metadata: Any, leaves: Iterable[int]) -> None:
        from pyarrow.parquet import ParquetFile

        self._metadata, names = metadata, [metadata.schema.column(leaf).path for leaf in leaves]
        self._as_codes, self._as_strings = (
            ParquetFile(stream, metadata=metadata, read_dictionary=own, buffer_size=1 << 20, pre_buffer=False)
            for own in (names, None)
        )

    def of_leaf(self, leaf: int) -> Iterator[tuple[int, int]]:
        """Yield the bytes and the number of rows of each piece of a column. What the metadata shows comes first."""
        column = self._metadata.schema.column(leaf)
        for number in range(self._metadata.num_row_groups):
            group = self._metadata.row_group(number)
            chunk = group.column(leaf)
            yield (
                max(chunk.total_uncompressed_size, chunk.num_values * max(column.length, _VALUE_BYTES)),
                group.num_rows,
            )
            if column.physical_type == "BYTE_ARRAY":
                yield from self._of_strings(number, leaf)

    def _of_strings(self, number: int, leaf: int) -> Iterator[tuple[int, int]]:
        group = self._metadata.row_group(number)
        chunk = group.column(leaf)
        has_prefixes = "DELTA_BYTE_ARRAY" in chunk.encodings
        if not (has_prefixes or any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings)):
            return
        file, step, longest = self._as_strings, _ROWS_OF_STRINGS, chunk.total_uncompressed_size
        # The first row comes with the whole dictionary, whose longest entry is nearly always short.
        first = None if has_prefixes else next(_read_leaf(self._as_codes, number, leaf, 1), (None, 0))[0]
        if isinstance(first, pa.DictionaryArray):
            file, step = self._as_codes, _ROWS_OF_CODES
            longest = pc.max(pc.binary_length(first.dictionary)).as_py() or longest
        if longest * chunk.num_values <= _ESTIMATED_EXPANSION * chunk.total_compressed_size:
            yield longest * chunk.num_values, group.num_rows
            return
        for values, rows in _read_leaf(file, number, leaf, step):
            if isinstance(values, pa.DictionaryArray):
                yield pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0, rows
            else:
                yield values.nbytes, rows


def _read_leaf(file: Any, group: int, leaf: int, rows: int) -> Iterator[tuple[pa.Array, int]]:
    """Yield the values of one Parquet column, without the lists and structs around them, and their number of rows."""
    for batch in file.reader.iter_batches(rows, [group], [leaf], use_threads=False):
        cells = batch.column(0)
        while cells.type.num_fields:
            cells = cells.values if is_list(cells.type) or pa.types.is_map(cells.type) else cells.field(0)
        yield cells, len(batch)
