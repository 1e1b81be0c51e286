"""The sparse tables, behind a narrow interface: look up, take gradients, merge, update."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs import kernels
from evenkeel.jobs.data.features import FIRST_ID_ROW, Layout
from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.monitor.common.arrays import Array, Arrays

_INITIAL_STDDEV = 0.05


@dataclass(frozen=True, slots=True)
class SparseGradient:
    """Distinct rows of one table, and the gradient of each."""

    rows: Array
    sums: Array


class _GradientAccumulator:
    """Sums gradients by row. Its result is valid until it is healthy."""

    def __init__(self, most_rows: int, dim: int) -> None:
        self._index = np.empty(1 << (2 * most_rows).bit_length(), np.int32)
        self._rows = np.empty(most_rows, np.int32)
        self._sums = kernels.aligned(most_rows, dim)
        self._count = 0

    def clear(self) -> None:
        self._index.fill(kernels.FREE)
        self._count = 0

    def add(self, ids: Array, first: int, width: int, pooling: int, gradients: Array, column: int) -> None:
        self._count = kernels.accumulate(
            ids, first, width, pooling, gradients, column, self._index, self._rows, self._sums, self._count
        )

    def result(self) -> SparseGradient:
        return SparseGradient(self._rows[: self._count], self._sums[: self._count])


@dataclass(frozen=True)
class _Table:
    name: str
    weights: Array
    slots: Array
    uses: list[tuple[int, int, int, int]]
    """For each feature: its first column of ids, their number, its pooling, its first column of embeddings."""
    own: _GradientAccumulator
    all_ranks: _GradientAccumulator


class Embeddings:
    def __init__(self, layout: Layout, optimizer: Optimizer, capacity: int, ranks: int) -> None:
        self._optimizer = optimizer
        columns = layout.embedded
        self.width = layout.embedded_width
        self._tables: list[_Table] = []
        for name in dict.fromkeys(layout.features[name].table for name in columns):
            sharing = [f for f in layout.features.values() if f.table == name]
            size, dim = sharing[0].vocabulary_size or 0, sharing[0].dim or 0
            weights = kernels.aligned(size, dim)
            uses = [
                (layout.columns[f.name].start, f.width, kernels.POOLINGS[f.pooling], columns[f.name].start)
                for f in sharing
            ]
            most = capacity * sum(feature.width for feature in sharing)
            mergers = (
                _GradientAccumulator(min(most, size), dim),
                _GradientAccumulator(min(most * ranks, size), dim),
            )
            self._tables.append(_Table(str(name), weights, optimizer.slots_for(weights), uses, *mergers))
        self.dims = [table.weights.shape[1] for table in self._tables]

    def reset(self, seed: int, pretrained: Mapping[str, tuple[Array, Array]]) -> None:
        """Initialise the tables. Padding and the unknown id start at zero, so that an unseen id has no effect."""
        for number, table in enumerate(self._tables):
            np.random.default_rng([seed, number]).random(dtype=np.float32, out=table.weights)
            table.weights[:] -= 0.5
            table.weights[:] *= _INITIAL_STDDEV * math.sqrt(12)
            table.weights[:FIRST_ID_ROW] = 0
            if table.name in pretrained:
                rows, vectors = pretrained[table.name]
                table.weights[rows] = vectors
            self._optimizer.reset(table.slots)

    def arrays(self) -> Arrays:
        weights = {f"weights/table/{table.name}": table.weights for table in self._tables}
        return weights | {f"slots/table/{table.name}": table.slots for table in self._tables}

    def look_up(self, ids: Array) -> Array:
        embedded = np.zeros((len(ids), self.width), np.float32)
        for table in self._tables:
            for first, width, pooling, column in table.uses:
                kernels.look_up(table.weights, ids, first, width, pooling, embedded, column)
        return embedded

    def gradients(self, ids: Array, embedding_grads: Array) -> list[SparseGradient]:
        """Return the sparse gradient of each table. The result is valid until the next call."""
        for table in self._tables:
            table.own.clear()
            for first, width, pooling, column in table.uses:
                table.own.add(ids, first, width, pooling, embedding_grads, column)
        return [table.own.result() for table in self._tables]

    def touched(self, gradients: list[SparseGradient]) -> list[tuple[str, Array, Array]]:
        """Return the name and the weights of each table, with the rows that have a gradient."""
        return [
            (table.name, table.weights, own.rows) for table, own in zip(self._tables, gradients, strict=False)
        ]

    def merged(self, by_rank: list[list[SparseGradient]]) -> list[SparseGradient]:
        if len(by_rank) == 1:
            return by_rank[0]
        for number, table in enumerate(self._tables):
            table.all_ranks.clear()
            for gradients in by_rank:
                table.all_ranks.add(
                    gradients[number].rows.reshape(-1, 1), 0, 1, kernels.SUM, gradients[number].sums, 0
                )
        return [table.all_ranks.result() for table in self._tables]

    def update(self, gradients: list[SparseGradient]) -> int:
        """Apply the gradients, and return how many values are not finite afterwards."""
        return sum(
            self._optimizer.update(table.weights, table.slots, gradient.sums, gradient.rows, decays=True)
            for table, gradient in zip(self._tables, gradients, strict=True)
        )
