"""The sparse gradient of a table, in which repeated rows are merged."""

from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.embeddings import kernels
from evenkeel.jobs.embeddings.pooling import empty_index
from evenkeel.monitor.common.arrays import Array, aligned


@dataclass(frozen=True, slots=True)
class SparseGradient:
    """Distinct rows of one table, and the gradient of each."""

    rows: Array
    sums: Array


class GradientAccumulator:
    """Sums gradients by row, and keeps the rows in the order of their first use. A result is valid until `clear`."""

    def __init__(self, dim: int) -> None:
        self._index, self._rows, self._sums = empty_index(0), np.empty(0, np.int32), aligned(0, dim)
        self.count = 0

    @property
    def buffers(self) -> tuple[Array, Array, Array]:
        """The hash table, the rows and the sums, as `kernels.accumulate` takes them."""
        return self._index, self._rows, self._sums

    def clear(self, most_rows: int) -> None:
        """Start a new sum, of at most this many distinct rows."""
        if len(self._rows) < most_rows:
            self._rows = np.empty(2 * most_rows, np.int32)
            self._sums = aligned(2 * most_rows, self._sums.shape[1])
        self._index, self.count = empty_index(most_rows), 0

    def add(self, ids: Array, first: int, width: int, pooling: int, gradients: Array, column: int) -> None:
        self.count = kernels.accumulate(
            ids, first, width, pooling, gradients, column, self._index, self._rows, self._sums, self.count
        )

    def result(self) -> SparseGradient:
        return SparseGradient(self._rows[: self.count], self._sums[: self.count])
