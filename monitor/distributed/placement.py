"""Where the rows of an embedding table live: on every rank, or each on the one rank that owns it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenkeel.monitor.common.arrays import Array

_MIN_SHARDS, _MAX_SHARD_VALUES = 64, 1 << 22


@dataclass(frozen=True)
class Placement:
    """Row `r` is in the logical shard `r % shards`, and shard `s` belongs to rank `s % owners`.

    A rank holds its rows in rising order, and a row's position among them is its local row. A replicated table
    is the case of one owner, in which every rank plays that owner and local rows equal rows.
    """

    rows: int
    shards: int
    """The number of logical shards. It follows from the table's size, and never from the number of ranks."""
    owners: int = 1
    rank: int = 0
    is_sharded: bool = False

    @classmethod
    def replicated(cls, rows: int, dim: int) -> "Placement":
        return cls(rows, _shard_count(rows, dim))

    @classmethod
    def sharded(cls, rows: int, dim: int, rank: int, world_size: int) -> "Placement":
        return cls(rows, _shard_count(rows, dim), world_size, rank, is_sharded=True)

    @cached_property
    def own_shards(self) -> Array:
        return np.arange(self.rank, self.shards, self.owners)

    @cached_property
    def shard_sizes(self) -> Array:
        """The number of rows in each shard of the table."""
        return (self.rows - np.arange(self.shards) + self.shards - 1) // self.shards

    @property
    def local_size(self) -> int:
        """The number of rows that this rank holds."""
        return int(self.shard_sizes[self.own_shards].sum())

    def owner(self, rows: Array) -> Array:
        """Return the rank that owns each row."""
        return np.asarray(rows % self.shards % self.owners)

    def to_local(self, rows: Array) -> Array:
        """Return the local row of each row, on whichever rank owns it."""
        depth, shard = np.divmod(rows, self.shards)
        turn, owner = np.divmod(shard, self.owners)
        return np.asarray(depth * ((self.shards - owner + self.owners - 1) // self.owners) + turn)

    def to_global(self, local_rows: Array) -> Array:
        """Return the table's row for each of this rank's local rows."""
        depth, turn = np.divmod(np.asarray(local_rows, np.int64), max(1, len(self.own_shards)))
        return np.asarray(depth * self.shards + turn * self.owners + self.rank)

    def local_range(self, start: int, stop: int) -> slice:
        """Return the local rows of those rows from `start` to before `stop` that this rank holds."""
        depths, shards = np.divmod(np.minimum([start, stop], self.rows), self.shards)
        return slice(*(depths * len(self.own_shards) + np.searchsorted(self.own_shards, shards)).tolist())


def _shard_count(rows: int, dim: int) -> int:
    """Return a power of two that keeps a shard's weights within 16 MB, so that one can be held in a buffer."""
    return max(_MIN_SHARDS, 1 << (max(0, rows * dim - 1) // _MAX_SHARD_VALUES).bit_length())
