"""Reads cells as the files spell them, to show users and items by."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.headers import read_column_names
from evenkeel.jobs.data.cache.parts import CachedFile, Part, cache_file
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.cache.tables import Table, source_column_names
from evenkeel.jobs.data.catalogue import find_positions, gather_text, read_canonical
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.monitor.common.arrays import Array


def read_names(run: TrainedRun, rows: RowSet, feature: str, keys: Array) -> pa.Array:
    """Return the feature's whole cells, or else what was made of them. The cache already has the log's ids."""
    column, cells = run.features.columns[feature], None
    if column.kind != "id" or column.strip_zeros or isinstance(rows, NewRows):
        cells = read_verbatim(run, rows, column.name, keys)
    if cells is None and column.kind == "id":
        cells = read_canonical(rows, feature, keys)
    return pa.array([rows.cell(key, feature)[1] for key in keys.tolist()]) if cells is None else cells


def read_verbatim(run: TrainedRun, rows: RowSet, name: str, keys: Array) -> pa.Array | None:
    """Return a column of these rows or of the side rows that they join, or None if no file has it.

    Training does not keep such columns, so each is parsed on first use and then stays in the cache.
    """
    column = Column(name, "verbatim")
    for table, table_rows in rows.joined_rows(keys):
        if table.parts[0].has(column):
            return gather_text(table, table_rows, lambda part, part_rows: part.stored(column).take(part_rows))
        # New rows were parsed with all the wanted columns that they have.
        if isinstance(rows, NewRows) and table.name == "input":
            continue
        # One of the table's own columns helps the reader to find the same header, sheet or group again.
        names = [name, *source_column_names(table.columns.values())[:1]]
        cache = Cache(run.job.data.cache)
        parsed = {file.folder: again for file in table.files if (again := _parse_again(cache, file, names))}
        if parsed:
            return gather_text(table, table_rows, partial(_read_by_line, parsed, column))
    return None


def _parse_again(cache: Cache, file: CachedFile, names: list[str]) -> tuple[Table, Array] | None:
    """Return the columns as a table, with each row's line. Return None if the file is gone or lacks the first."""
    header = read_column_names(cache, file.path, file.options, names) if file.path.exists() else []
    if not has_column(header, names[0]):
        return None
    columns = [Column(name, "verbatim") for name in names if has_column(header, name)]
    table = Table("verbatim", [cache_file(cache, file.path, file.options, columns)], {}, {})
    return table, np.concatenate([np.empty(0, np.int64), *(part.lines for part in table.parts)])


def _read_by_line(
    parsed: dict[Path, tuple[Table, Array]], column: Column, part: Part, rows: Array
) -> pa.Array:
    if part.file.folder not in parsed:
        return pa.nulls(len(rows), pa.string())
    table, lines = parsed[part.file.folder]
    positions = find_positions(lines, part.lines[rows])
    return gather_text(table, positions, lambda again, again_rows: again.stored(column).take(again_rows))
