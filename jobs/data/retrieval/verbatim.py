"""Reads cells as the files spell them, to show users and items by."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.headers import read_column_names
from evenkeel.jobs.data.cache.ingest import cache_file
from evenkeel.jobs.data.cache.parts import CachedFile, Part
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.cache.tables import Table, source_column_names
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.row_ids import find_positions, gather_cells, read_column
from evenkeel.monitor.common.arrays import Array


class VerbatimReader:
    """Training keeps no column as the file spells it, so each is parsed on first use and then stays in the cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._parsed: dict[tuple[Table, str], dict[Path, Table]] = {}

    def read(self, joined: Iterable[tuple[Table, Array]], name: str) -> pa.Array | None:
        """Return a column of the first of these tables that has it, for the rows beside it. Else return None."""
        column = Column(name, "verbatim")
        for table, rows in joined:
            if table.parts and table.parts[0].has(column):
                return read_column(table, column, rows)
            # New rows were parsed with all the wanted columns that they have.
            if table.name != "input" and (parsed := self._parse(table, name)):
                return gather_cells(table, rows, partial(_read_by_line, parsed, column))
        return None

    def _parse(self, table: Table, name: str) -> dict[Path, Table]:
        if (table, name) not in self._parsed:
            # One of the table's own columns helps the reader to find the same header, sheet or group again.
            names = [name, *source_column_names(table.columns.values())[:1]]
            again = {file.folder: _parse_again(self._cache, file, names) for file in table.files}
            self._parsed[table, name] = {folder: own for folder, own in again.items() if own}
        return self._parsed[table, name]


def _parse_again(cache: Cache, file: CachedFile, names: list[str]) -> Table | None:
    """Return the columns as a table, or None if the file is gone, has changed or lacks the first of them."""
    header = read_column_names(cache, file.path, file.options, names) if file.path.exists() else []
    if not has_column(header, names[0]):
        return None
    columns = [Column(name, "verbatim") for name in names if has_column(header, name)]
    again = cache_file(cache, file.path, file.options, columns)
    has_changed = again.fingerprint != file.index.get("fingerprint", again.fingerprint)
    return None if has_changed else Table("verbatim", [again], {}, {})


def _read_by_line(parsed: dict[Path, Table], column: Column, part: Part, rows: Array) -> pa.Array:
    if not (table := parsed.get(part.file.folder)):
        return pa.nulls(len(rows), pa.string())
    lines, positions = part.lines[rows], np.full(len(rows), -1)
    for again, span in table.spans():
        if again.rows and again.lines[0] <= lines.max() and lines.min() <= again.lines[-1]:
            found = find_positions(again.lines, lines)
            positions = np.where(found < 0, positions, span.start + found)
    return read_column(table, column, positions)
