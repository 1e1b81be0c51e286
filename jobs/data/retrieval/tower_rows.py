"""Reads one tower's features for users or items: from rows of files, or from what a run has stored."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.cache.tables import Table, Tables
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.id_sets import IdIndex
from evenkeel.jobs.data.retrieval.raw_features import (
    CELLS,
    JOIN_KEY,
    OWNER,
    WEIGHTS,
    RawCells,
    encode,
    read_raw,
)
from evenkeel.jobs.data.retrieval.stored import NAME, StoredEntities
from evenkeel.jobs.data.retrieval.towers import TowerFeatures
from evenkeel.jobs.data.retrieval.verbatim import VerbatimReader
from evenkeel.jobs.data.row_ids import read_canonical, read_column, read_ids
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.monitor.common.arrays import Array


class TowerRows(Protocol):
    def read(self, keys: Array) -> Rows:
        """Return the rows as the model gets them. Only the tower's own features are meaningful."""

    def raw(self, keys: Array) -> RawCells:
        """Return the tower's raw features, and the keys of the joins."""

    def names(self, keys: Array) -> pa.Array:
        """Return the strings that the users or items are shown by."""


class FileRows:
    """Rows of the job's files, or of an input. Features that an input lacks come from `stored`, by id."""

    def __init__(
        self,
        rows: RowSet,
        features: FittedFeatures,
        tower: TowerFeatures,
        verbatim: VerbatimReader,
        stored: StoredEntities | None = None,
    ) -> None:
        self.rows, self._features, self._tower = rows, features, tower
        self._verbatim, self._stored = verbatim, stored
        self._absent = rows.absent if isinstance(rows, NewRows) else []

    def read(self, keys: Array) -> Rows:
        rows, layout = self.rows.read(keys), self._features.layout
        # A logged row has the history of its own time, and its user or item has the latest. An input says its time.
        histories = [] if isinstance(self.rows, NewRows) else self._features.histories
        for name in set(self._tower.features) & set(histories):
            owners, width = read_canonical(self.rows, name, keys), layout.features[name].width
            rows.cells(layout, name)[:] = self._features.history_indexes[name].latest(owners, width)
        if stored := self._read_stored(keys):
            completed = encode(self._features, self._absent, stored, len(keys))
            for name in self._absent:
                rows.cells(layout, name)[:] = completed.cells(layout, name)
        return rows

    def raw(self, keys: Array) -> RawCells:
        raw, joined = self._read_stored(keys), list(self.rows.joined_rows(keys))
        for table, table_rows in joined:
            for name in (name for name in self._tower.features if name in table.columns):
                raw |= read_raw(table, self._features.layout.features[name], table_rows, self._verbatim)
        table = joined[0][0]
        for name in (name for name in self._tower.features if name in table.histories):
            raw[OWNER + name] = read_column(table, table.histories[name].by, keys)
        return raw | {JOIN_KEY + key.name: read_column(table, key, keys) for key in self.rows.join_keys}

    def names(self, keys: Array) -> pa.Array:
        """Name the rows by their key features, or else by all features that are given."""
        given = [name for name in self._tower.features if name not in self._absent]
        cells = [
            self._read_names(name, keys)
            for name in [name for name in given if name in self._tower.key] or given
        ]
        return pc.binary_join_element_wise(*(own.fill_null("") for own in cells), ", ")

    def _read_names(self, feature: str, keys: Array) -> pa.Array:
        """Return the feature's whole cells, or else what was made of them. The cache already has the log's ids."""
        column, cells = self.rows.history_owner(feature) or self._features.columns[feature], None
        if column.kind != "id" or column.strip_zeros or isinstance(self.rows, NewRows):
            cells = self._verbatim.read(self.rows.joined_rows(keys), column.name)
        if cells is None and column.kind == "id":
            cells = read_canonical(self.rows, feature, keys)
        if cells is None:
            return pa.array([self.rows.cell(key, feature)[1] for key in keys.tolist()], pa.string())
        return cells

    def _read_stored(self, keys: Array) -> RawCells:
        if not (self._stored and self._absent):
            return {}
        raw = self._stored.take(
            self._stored.find(read_ids(self.rows, self._features.layout, self._tower.key, keys))
        )
        wanted = [prefix + name for name in self._absent for prefix in (CELLS, WEIGHTS, OWNER)]
        return {name: raw[name] for name in wanted if name in raw}


class StoredRows:
    """The users or items that a run has stored. A key is a position among them."""

    def __init__(self, stored: StoredEntities, features: FittedFeatures, tower: TowerFeatures) -> None:
        self._stored, self._features, self._tower = stored, features, tower

    def read(self, keys: Array) -> Rows:
        return encode(self._features, self._tower.features, self.raw(keys), len(keys))

    def raw(self, keys: Array) -> RawCells:
        return {name: cells for name, cells in self._stored.take(keys).items() if name != NAME}

    def names(self, keys: Array) -> pa.Array:
        return self._stored.take(keys, [NAME])[NAME]


class InheritedRows(StoredRows):
    """The parent's users or items. Where this run's side tables have a row for one, its features come from there."""

    def __init__(
        self,
        stored: StoredEntities,
        features: FittedFeatures,
        tower: TowerFeatures,
        tables: Tables,
        verbatim: VerbatimReader,
    ) -> None:
        super().__init__(stored, features, tower)
        self._tables, self._verbatim = tables, verbatim

    def raw(self, keys: Array) -> RawCells:
        raw = super().raw(keys)
        for name, history in self._features.histories.items():
            # A history may be newer than the parent.
            if name in self._tower.features and (owners := self._find_ids(raw, history.by.name)) is not None:
                raw.setdefault(OWNER + name, owners)
        for side, column, index, names in self._joins:
            if (ids := self._find_ids(raw, column)) is None:
                continue
            raw[JOIN_KEY + column], rows = ids, index.find(ids)
            for feature in (self._features.layout.features[name] for name in names):
                for name, cells in read_raw(side, feature, rows, self._verbatim).items():
                    raw[name] = _choose(rows >= 0, cells, raw[name]) if name in raw else cells
        return raw

    def _find_ids(self, raw: RawCells, column: str) -> pa.Array | None:
        """Return the ids of a column of the files, if it was stored as a join key or as a feature."""
        features = (
            name for name, own in self._features.columns.items() if (own.name, own.kind) == (column, "id")
        )
        names = [JOIN_KEY + column, *(CELLS + name for name in features)]
        return next((raw[name] for name in names if name in raw), None)

    @cached_property
    def _joins(self) -> Sequence[tuple[Table, str, IdIndex, list[str]]]:
        """Each side table that supplies the tower, with its key's column, an index of its keys, and those features."""
        return [
            (side, key.name, IdIndex(read_column(side, key, np.arange(side.rows))), names)
            for side, key in zip(self._tables.side_tables, self._tables.keys, strict=True)
            if (names := [name for name in self._tower.features if name in side.columns])
        ]


def _choose(takes_first: Array, first: pa.Array, second: pa.Array) -> pa.Array:
    positions = np.arange(len(first))
    return pa.concat_arrays([first, second]).take(np.where(takes_first, positions, len(first) + positions))
