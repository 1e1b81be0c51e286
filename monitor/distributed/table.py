"""One rank's rows of an embedding table, with what checks and checkpoints need to know about each row."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import xxhash

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.placement import Placement

BLOCK_VALUES = 1 << 22
"""How many values of a table are copied at once, which bounds the memory that reading or writing one takes."""


def weights_name(table: str) -> str:
    return f"weights/table/{table}"


def slots_name(table: str) -> str:
    return f"slots/table/{table}"


class Table:
    """The training loop makes one for each table, gives it to the guard, and calls `touch` before each update.

    `weights` has the shape (local rows, dim), and `slots` (slots, local rows, any width). Both are float32, and
    are the very arrays that the `TrainState` returns under `weights_name` and `slots_name`.

    For a sharded table, a loop may pass `updates_checksums`, and then sets `checksums` for the rows that it has
    updated. Otherwise a touched row's checksum is unknown until the next save.
    """

    def __init__(
        self,
        name: str,
        placement: Placement,
        weights: Array,
        slots: Array,
        *,
        updates_checksums: bool = False,
    ) -> None:
        self.name, self.placement, self.weights, self.slots = name, placement, weights, slots
        self.updates_checksums = updates_checksums
        self.width = weights.shape[1] + slots.shape[0] * slots.shape[2]
        """The number of values in a row: its weights, and then each slot."""
        self.touched = np.zeros(len(weights), bool)
        """Whether each row may differ from the last checkpoint that was saved or loaded."""
        self.checksums = np.zeros(len(weights), np.uint32)
        """Each row's `row_checksums`. The guard sets them whenever it resets or restores rows."""
        self.before_change: Callable[[Array], None] | None = None
        """A callback for rows that are about to change, while an experiment needs their present values kept."""
        self.id_of: Callable[[int], object] = lambda row: None
        """A function that gives the id of a row of the whole table for a message, or None if it has none."""
        self.is_tracked = placement.is_sharded
        """Whether the table is saved row by row. Only then are the `checksums` kept."""

    def shapes(self) -> dict[str, list[int]]:
        """Return the shape that each of the two arrays has with all rows of the table."""
        rows, (slots, _, width) = self.placement.rows, self.slots.shape
        return {
            weights_name(self.name): [rows, self.weights.shape[1]],
            slots_name(self.name): [slots, rows, width],
        }

    def touch(self, local_rows: Array) -> None:
        """Record that these distinct rows are about to change."""
        if self.before_change:
            self.before_change(local_rows)
        self.touched[local_rows] = True

    def read(self, local_rows: Array | slice) -> Array:
        """Return a copy of the rows, each with its `width` values."""
        if isinstance(local_rows, slice):
            return np.concatenate([self.weights[local_rows], *self.slots[:, local_rows]], axis=1)
        return np.concatenate([array.take(local_rows, 0) for array in (self.weights, *self.slots)], axis=1)

    def write(self, local_rows: Array, values: Array) -> None:
        """Overwrite rows with what `read` returned. This neither touches them nor sets their checksums."""
        start = 0
        for array in (self.weights, *self.slots):
            array[local_rows] = values[:, start : start + array.shape[1]]
            start += array.shape[1]

    def blocks(self) -> Iterator[slice]:
        """Yield all local rows, in runs that are small enough to copy."""
        rows, size = len(self.weights), max(1, BLOCK_VALUES // 16 // self.width)
        return (slice(start, min(start + size, rows)) for start in range(0, rows, size))

    def pieces(self, wanted: Array) -> Iterator[Array]:
        """Yield the local rows that a mask selects, shard by shard, in pieces that are small enough to copy."""
        step = len(self.placement.own_shards)
        if np.count_nonzero(wanted) * self.width > BLOCK_VALUES:
            pieces = (np.flatnonzero(wanted[turn::step]) * step + turn for turn in range(step))
            yield from filter(len, pieces)
        elif len(rows := np.flatnonzero(wanted)):
            yield rows[self.shard_order(rows)]

    def shard_order(self, local_rows: Array) -> Array:
        """Return the permutation that sorts rising local rows by their shard."""
        return np.argsort(local_rows % max(1, len(self.placement.own_shards)), kind="stable")

    def known_checksums(self, local_rows: Array | slice) -> tuple[Array, Array]:
        """Return the checksums of rows, and whether each is up to date."""
        return self.checksums[local_rows], (
            ~self.touched[local_rows] & self.is_tracked
        ) | self.updates_checksums

    def compute_checksums(self) -> None:
        """Set the checksums of all rows from their present values."""
        for block in self.blocks():
            self.checksums[block] = row_checksums(self.read(block))


def buffer_values(tables: Sequence[Table]) -> int:
    """Return how many values of its tables a rank may hold a copy of: an eighth, or one block if that is more."""
    return max(BLOCK_VALUES, sum(len(table.weights) * table.width for table in tables) // 8)


@cache
def checksum_factors(width: int) -> Array:
    """Return the uint64 factor of each value of a row. Checkpoints store the checksums, so these are fixed."""
    return np.array([xxhash.xxh3_64_intdigest(b"%d" % column) | 1 for column in range(width)], np.uint64)


def row_checksums(values: Array) -> Array:
    """Return each row's multiply-shift hash: the upper half of the 64-bit sum of its words times their factors."""
    sums = np.einsum("ij,j->i", values.view(np.uint32), checksum_factors(values.shape[1]))
    return np.asarray(sums >> np.uint64(32), np.uint32)
