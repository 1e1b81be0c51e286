"""Tells apart the users and the items of rows, by 64-bit ids.

An item is a distinct value of the feature `model.item_id`, whether or not the vocabulary has it. Users are told apart
in the same way. Run folders store these ids, so the hash functions must not change.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.cache.store import map_columns, write_columns
from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.farmhash import fingerprint64
from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.monitor.common.arrays import Array

NO_ID = 0
_BLOCK_CELLS = 1 << 18
_COLUMNS = "columns.arrow"
_TEXT = pa.string()


class FeatureArrays(Protocol):
    @property
    def ids(self) -> Array: ...

    @property
    def numbers(self) -> Array: ...


def hash_features(rows: FeatureArrays, layout: Layout, names: Sequence[str]) -> Array:
    """Return a 64-bit hash of each row's features as the model sees them, so all unknown ids are alike."""
    hashes = np.zeros(len(rows.ids), np.uint64)
    for name in names:
        cells = (rows.ids if layout.features[name].has_ids else rows.numbers)[:, layout.spans[name]]
        # Adding zero makes -0.0 and 0.0 alike.
        bits = (cells + 0).view(np.uint32).astype(np.uint64)
        hashes += bits @ _multipliers(name, bits.shape[1])
    return hashes


@cache
def _multipliers(name: str, width: int) -> Array:
    return hash_integers(np.arange(width), xxhash.xxh32_intdigest(name.encode())) | np.uint64(1)


def gather_cells(
    table: Table, rows: Array, read: Callable[[Part, Array], pa.Array], kind: pa.DataType = _TEXT
) -> pa.Array:
    """Return the cells that `read` gives for these rows, part by part. A negative row gives null."""
    pieces, order, count = [pa.array([], kind)], np.full(len(rows), -1), 0
    for number, part_rows, positions in table.pieces(rows):
        pieces.append(read(table.parts[number], part_rows).cast(kind))
        order[positions] = count + np.arange(len(positions))
        count += len(positions)
    return pa.concat_arrays(pieces).take(pa.array(order, mask=order < 0))


def read_column(table: Table, column: Column, rows: Array) -> pa.Array:
    """Return a column's cells as text, as the cache has them. The items of a list are joined by spaces."""

    def read(part: Part, part_rows: Array) -> pa.Array:
        cells = part.stored(column).take(part_rows)
        is_list = column.kind in ("ids", "numbers")
        return pc.binary_join(cells.cast(pa.list_(_TEXT)), " ") if is_list else cells

    return gather_cells(table, rows, read)


def read_canonical(rows: RowSet, feature: str, keys: Array) -> pa.Array | None:
    """Return a feature's cells as text, before any vocabulary. Return None if no file has its column.

    A history gives the ids of its column `by`, which say whose it is.
    """
    for table, table_rows in rows.joined_rows(keys):
        if column := rows.history_owner(feature) or table.columns.get(feature):
            return read_column(table, column, table_rows)
    return None


def hash_cells(cells: pa.Array) -> Array:
    """Return the id of each cell that `read_canonical` gives, or `NO_ID` for an empty one."""
    cells = cells.fill_null("")
    return np.where(pc.binary_length(cells).to_numpy() > 0, fingerprint64(cells), np.uint64(NO_ID))


def read_ids(rows: RowSet, layout: Layout, features: Sequence[str], keys: Array) -> Array:
    """Return a 64-bit id for the item or user that `features` name in each row, or `NO_ID` for an empty cell."""
    is_one_cell = len(features) == 1 and not layout.features[features[0]].is_weighted
    cells = read_canonical(rows, features[0], keys) if is_one_cell else None
    return hash_features(rows.read(keys), layout, features) if cells is None else hash_cells(cells)


def usable_keys(rows: RowSet, layout: Layout, features: Sequence[str]) -> Iterable[Array]:
    """Yield the keys of all usable rows in blocks, from the last row to the first."""
    size = max(1, _BLOCK_CELLS // sum(layout.features[name].width for name in features))
    for stop in range(rows.size, 0, -size):
        keys = np.arange(max(stop - size, 0), stop)[::-1]
        yield keys[find_positions(rows.masked_keys, keys) < 0]


def find_positions(sorted_ids: Array, ids: Array) -> Array:
    """Return the position of each id in `sorted_ids`, or -1."""
    if not len(sorted_ids):
        return np.full(len(ids), -1)
    positions = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    return np.where(sorted_ids[positions] == ids, positions, -1)


@dataclass(frozen=True)
class DistinctIds:
    """Sorted ids, each with the key of one row and its count of rows. Memory does not grow with the rows."""

    ids: Array
    keys: Array
    counts: Array

    @classmethod
    def collect(cls, blocks: Iterable[tuple[Array, Array]]) -> "DistinctIds":
        """Collect blocks of ids and keys. Each id keeps the first key that comes with it."""
        parts = [cls(np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int64))]
        for ids, keys in blocks:
            parts.append(cls(ids, keys, np.ones(len(keys), np.int64)))
            if sum(len(part.ids) for part in parts[1:]) > len(parts[0].ids):
                parts = [cls._merge(parts)]
        return cls._merge(parts)

    @classmethod
    def _merge(cls, parts: list["DistinctIds"]) -> "DistinctIds":
        ids = np.concatenate([part.ids for part in parts])
        distinct, firsts, positions = np.unique(ids, return_index=True, return_inverse=True)
        counts = np.bincount(positions, np.concatenate([part.counts for part in parts])).astype(np.int64)
        return cls(distinct, np.concatenate([part.keys for part in parts])[firsts], counts)


def cache_arrays(data: Dataset, key: list[str], compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    """Return arrays of equal length that follow from the data. Only the first process computes them."""

    def write(folder: Path) -> dict[str, Any]:
        write_columns(folder / _COLUMNS, {name: pa.array(values) for name, values in compute().items()})
        return {}

    batch = map_columns(data.derived(key, write) / _COLUMNS)
    return {name: batch[name].to_numpy() for name in batch.schema.names}
