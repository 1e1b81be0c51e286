"""Reads any rows of a table as model inputs: joined, looked up in the vocabularies and normalised."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.cache.tables import HistoryColumns, Table, Tables
from evenkeel.jobs.data.features import PADDING_ROW, UNKNOWN_ROW, Layout, Rows
from evenkeel.jobs.data.preprocessing.histories import HistoryIndex, read_users_and_times
from evenkeel.jobs.data.preprocessing.joins import NO_MATCH
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.preprocessing.statistics import read_numbers, take_windows
from evenkeel.jobs.data.preprocessing.task_labels import TaskLabels
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import EMPTY_CELL, counted


@dataclass(frozen=True)
class RowSetContext:
    """The tables and fitted state that all of a job's row sets share."""

    tables: Tables
    layout: Layout
    remaps: Remaps
    label_encoder: LabelEncoder
    task_labels: TaskLabels
    history_indexes: dict[str, HistoryIndex]
    histories: dict[str, HistoryColumns]


class RowSet:
    def __init__(
        self, table: Table, fitted: RowSetContext, weighting: RowWeighting, masked_keys: Array
    ) -> None:
        self.size = table.rows
        self.masked_keys = masked_keys
        """The sorted keys of the rows that reading has quarantined, and of those in files that the user excluded."""
        self._table = table
        self._tables, self._layout = fitted.tables, fitted.layout
        self._remaps, self._label_encoder = fitted.remaps, fitted.label_encoder
        self._task_labels, self._histories = fitted.task_labels, fitted.histories
        self._weighting, self._history_indexes = weighting, fitted.history_indexes

    def read(self, keys: Array) -> Rows:
        """Read the rows with these keys, including masked ones. `Rows.without(masked_keys)` drops those."""
        rows = Rows.blank(self._layout, len(keys))
        rows.keys[:] = keys
        for name, feature in self._layout.features.items():
            if name not in self._table.columns and feature.kind != "ids":
                rows.cells(self._layout, name)[:] = UNKNOWN_ROW if feature.has_ids else np.nan
        joined = np.empty((len(self._tables.side_tables), len(keys)), np.int64)
        for number, part_rows, positions in self._table.pieces(keys):
            part = self._table.parts[number]
            rows.labels[positions] = labels = self._label_encoder.encode(part, part_rows)
            rows.weights[positions] = self._weighting.weights(part, part_rows, labels)
            if self._layout.tasks:
                rows.numbers[positions, self._layout.task_labels] = self._task_labels.read(part, part_rows)
            self._fill(rows, positions, self._table, number, part_rows)
            for name in self._table.histories:
                rows.cells(self._layout, name)[positions] = self._read_history(name, number, part_rows)
            for join in range(len(joined)):
                joined[join, positions] = self._side_rows(join, number, part_rows)
        for side, side_rows in zip(self._tables.side_tables, joined, strict=True):
            for number, part_rows, positions in side.pieces(side_rows):
                self._fill(rows, positions, side, number, part_rows)
        with np.errstate(over="ignore"):
            for name, feature in self._layout.features.items():
                if not feature.has_ids:
                    cells = rows.cells(self._layout, name)
                    cells[:] = feature.normalize(cells)
        return rows

    def read_labels(self, keys: Array) -> Array:
        """Return only the labels of the rows with these keys."""
        labels = np.empty(len(keys), np.float32)
        for number, part_rows, positions in self._table.pieces(keys):
            labels[positions] = self._label_encoder.encode(self._table.parts[number], part_rows)
        return labels

    def history_owner(self, feature: str) -> Column | None:
        """Return the column `by` of a history, if the feature is one and these rows have that column."""
        history = self._histories.get(feature)
        return history.by if history and all(part.has(history.by) for part in self._table.parts[:1]) else None

    @property
    def join_keys(self) -> list[Column]:
        return self._tables.keys

    def joined_rows(self, keys: Array) -> Iterator[tuple[Table, Array]]:
        """Yield the set's own table with `keys`, then each side table with the rows that those keys join."""
        yield self._table, keys
        for join, side in enumerate(self._tables.side_tables):
            side_rows = np.empty(len(keys), np.int64)
            for number, part_rows, positions in self._table.pieces(keys):
                side_rows[positions] = self._side_rows(join, number, part_rows)
            yield side, side_rows

    def place(self, key: int) -> tuple[str, int]:
        """Return the row's file and line."""
        number, row = self._table.find(key)
        part = self._table.parts[number]
        return str(part.file.path), int(part.lines[row])

    def first_keys_of_files(self) -> Array:
        table = self._table
        is_first = [
            not number or part.file is not table.parts[number - 1].file
            for number, part in enumerate(table.parts)
        ]
        return np.asarray(table.starts[:-1][is_first])

    def keys_of_file(self, key: int) -> range:
        """Return the keys of all rows in the same file as this one."""
        starts = np.append(self.first_keys_of_files(), self.size)
        number = int(np.searchsorted(starts, key, side="right"))
        return range(int(starts[number - 1]), int(starts[number]))

    def cell(self, key: int, feature: str) -> tuple[str, str]:
        """Return the column of a feature or of a task's label, and the row's value there as text for a message."""
        table = self._table
        number, row = table.find(key)
        if task := self._layout.task_of_label.get(feature):
            label = self._task_labels.tasks[task].column
            return label.name, _format_cell(table.parts[number].cell(label, row))
        if feature in table.histories:
            items = np.count_nonzero(self._read_history(feature, number, np.array([row])))
            return feature, f"({counted(int(items), 'earlier item')})"
        for join, side in enumerate(self._tables.side_tables):
            if feature in side.columns:
                side_row = int(self._side_rows(join, number, np.array([row]))[0])
                if side_row == NO_MATCH:
                    return side.columns[feature].name, f"(no row in {side.files[0].path.name})"
                table, (number, row) = side, side.find(side_row)
        column = table.columns[feature]
        cell = table.parts[number].cell(column, row)
        if column.tokens and cell:
            cell = column.tokenizer.join(cell).replace("\n", " ")
        if table.parts[number].has(column.item_weights):
            pairs = zip(cell, table.parts[number].cell(column.item_weights, row), strict=True)
            # The largest weights come first, since the text is cut and they are the likeliest to do harm.
            cell = [f"{name}:{weight:g}" for name, weight in sorted(pairs, key=lambda pair: -abs(pair[1]))]
        return column.name, _format_cell(cell)[:80]

    def _read_history(self, name: str, number: int, part_rows: Array) -> Array:
        users, times = read_users_and_times(self._table, name, number, part_rows, self._remaps)
        return self._history_indexes[name].before(users, times, self._layout.features[name].width)

    def _side_rows(self, join: int, number: int, part_rows: Array) -> Array:
        codes = self._table.parts[number].values(self._tables.keys[join])[part_rows]
        return np.asarray(self._remaps.of(self._table, join)[number][codes])

    def _fill(self, rows: Rows, positions: Array, table: Table, number: int, part_rows: Array) -> None:
        part = table.parts[number]
        for name, column in table.columns.items():
            feature = self._layout.features[name]
            if not feature.has_ids:
                values = read_numbers(part, column, feature.width, part_rows)
            elif feature.boundaries is not None:
                values = feature.bucketize(read_numbers(part, column, 1, part_rows))
            elif feature.kind == "id":
                values = self._remaps.of(table, name)[number][part.values(column)[part_rows]][:, None]
            else:
                values = _read_id_lists(
                    part, column, self._remaps.of(table, name)[number], feature.width, part_rows
                )
                if feature.is_weighted:
                    values = np.hstack(
                        [values, _read_weights(part, column, values, part_rows).view(np.int32)]
                    )
            rows.cells(self._layout, name)[positions] = values


def _read_id_lists(part: Part, column: Column, remap: Array, width: int, rows: Array) -> Array:
    codes, offsets = part.values(column), part.offsets(column)
    ends = offsets[rows + 1]
    starts = offsets[rows] if column.tokens else np.maximum(offsets[rows], ends - width)
    ids: Array = (
        remap.take(take_windows(codes, starts, width), mode="clip")
        if len(codes)
        else np.empty((len(rows), width), np.int32)
    )
    if (lengths := ends - starts).min(initial=width) < width:
        ids[np.arange(width) >= lengths[:, None]] = PADDING_ROW
    return ids


def _read_weights(part: Part, column: Column, ids: Array, rows: Array) -> Array:
    """Return the weight of each of `ids`. A part whose lists are all empty may have no weights."""
    if not part.has(column.item_weights):
        return np.zeros(ids.shape, np.float32)
    offsets, width = part.offsets(column), ids.shape[1]
    weights = take_windows(
        part.values(column.item_weights), np.maximum(offsets[rows], offsets[rows + 1] - width), width
    )
    weights[ids == PADDING_ROW] = 0
    return weights


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_cell, value)) or EMPTY_CELL
    if value is None or value != value:
        return EMPTY_CELL
    return f"{value:g}" if isinstance(value, float) else str(value)
