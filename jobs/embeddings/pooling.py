"""Pools table rows into a batch's embeddings, wherever those rows come from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.embeddings import kernels
from evenkeel.monitor.common.arrays import Array


@dataclass(frozen=True)
class TableLayout:
    """The shape of a whole table, and the features that read it."""

    name: str
    size: int
    dim: int
    uses: list[tuple[int, int, int, int]]
    """For each feature: its first column of ids, their number, its pooling, its first column of embeddings."""

    def most_rows(self, ids: Array) -> int:
        """Return the largest number of distinct rows that a batch of these ids could read."""
        return min(self.size, len(ids) * sum(width for _, width, _, _ in self.uses))


class Pooling:
    """Looks up and pools the embeddings of a layout's features. It keeps no state, and no method is collective."""

    def __init__(self, layout: Layout) -> None:
        columns = layout.embedded
        self.width = layout.embedded_width
        self.tables: list[TableLayout] = []
        for name in dict.fromkeys(layout.features[name].table for name in columns):
            sharing = [f for f in layout.features.values() if f.table == name]
            uses = [
                (layout.columns[f.name].start, f.width, _pooling_code(f), columns[f.name].start)
                for f in sharing
            ]
            size, dim = sharing[0].vocabulary_size or 0, sharing[0].dim or 0
            self.tables.append(TableLayout(str(name), size, dim, uses))

    def look_up(self, ids: Array, matrices: Mapping[str, Array]) -> Array:
        """Return the embeddings of a batch. For each table, `matrices` holds the rows that `ids` number."""
        embedded = np.zeros((len(ids), self.width), np.float32)
        for table in self.tables:
            for first, width, pooling, column in table.uses:
                kernels.look_up(matrices[table.name], ids, first, width, pooling, embedded, column)
        return embedded

    def fetch_and_look_up(self, ids: Array, read_rows: Callable[[str, Array], Array]) -> Array:
        """Look up without whole tables: `read_rows` gets a table's name and distinct rows, and returns them."""
        numbered, matrices = ids.copy(), {}
        for table in self.tables:
            rows = distinct_rows(table, ids, numbered)
            matrices[table.name] = np.zeros((1 + len(rows), table.dim), np.float32)
            matrices[table.name][1:] = read_rows(table.name, rows)
        return self.look_up(numbered, matrices)


def _pooling_code(feature: Feature) -> int:
    return (kernels.WEIGHTED_POOLINGS if feature.is_weighted else kernels.POOLINGS)[feature.pooling]


def distinct_rows(table: TableLayout, ids: Array, numbered: Array) -> Array:
    """Return the rows of a table that a batch reads, and renumber its ids from 1 on in `numbered`, a copy of `ids`."""
    rows, count = np.empty(table.most_rows(ids), np.int32), 0
    index = empty_index(len(rows))
    for first, width, _, _ in table.uses:
        count = kernels.number_distinct(ids, first, width, index, rows, count, numbered)
    return rows[:count]


def empty_index(most_rows: int) -> Array:
    """Return a hash table for the kernels, which stays less than half full."""
    return np.full(1 << (2 * most_rows).bit_length(), kernels.FREE, np.int32)
