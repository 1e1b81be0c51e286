"""Exchanges a step's replicated gradients: an all-reduce before the verdict, and an all-gather of rows after it."""

import numpy as np

from evenkeel.jobs.embeddings.gradients import SparseGradient
from evenkeel.monitor.distributed.communicator import Communicator


class Exchange:
    """One buffer holds dense gradients, changes of moving statistics, and a row of numbers for each rank.

    A rank writes only its own row, so the sum hands every rank all rows unchanged, NaN included.
    """

    def __init__(self, comm: Communicator, dense: int, moving: int, slot_width: int, dims: list[int]) -> None:
        self._comm = comm
        self._dims = dims
        self._buffer = np.zeros(
            dense + moving + comm.world_size * (slot_width + 1 + 2 * len(dims)), np.float32
        )
        self.dense, self.moves, rest = np.split(self._buffer, [dense, dense + moving])
        self._rows = rest.reshape(comm.world_size, -1)
        self.slots = self._rows[:, :slot_width]
        self.shard_squares = self._rows[:, slot_width]
        """For each rank, the sum of squares of its shards' gradients, for clipping."""
        self._counts = self._rows[:, slot_width + 1 :]
        self._sparse: list[SparseGradient] = []

    def all_reduce(self, slot: tuple[float, ...], sparse: list[SparseGradient], shard_squares: float) -> None:
        self._sparse = sparse
        self._rows.fill(0)
        # In two halves, because float32 holds whole numbers only up to 2**24.
        counts = [half for gradient in sparse for half in divmod(len(gradient.rows), 1 << 16)]
        with np.errstate(over="ignore"):
            self._rows[self._comm.rank] = (*slot, shard_squares, *counts)
        self._comm.all_reduce(self._buffer)

    def sparse_by_rank(self) -> list[list[SparseGradient]]:
        if self._comm.world_size == 1 or not self._dims:
            return [self._sparse]
        halves = self._counts.astype(np.int64)
        counts = (halves[:, ::2] * (1 << 16) + halves[:, 1::2]).tolist()
        lengths = [sum(n * (dim + 1) for n, dim in zip(own, self._dims, strict=True)) for own in counts]
        mine = np.concatenate(
            [part for g in self._sparse for part in (g.rows.view(np.float32), g.sums.reshape(-1))]
        )
        received = self._comm.all_gather(mine, lengths)
        by_rank: list[list[SparseGradient]] = []
        start = 0
        for own in counts:
            by_rank.append([])
            for count, dim in zip(own, self._dims, strict=True):
                middle, end = start + count, start + count * (dim + 1)
                rows, sums = received[start:middle].view(np.int32), received[middle:end].reshape(count, dim)
                by_rank[-1].append(SparseGradient(rows, sums))
                start = end
        return by_rank
