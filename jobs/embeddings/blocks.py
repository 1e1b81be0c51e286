"""Moves a whole table to or from its owners in blocks of consecutive rows, so that no process holds all of it."""

from collections.abc import Iterator

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.placement import Placement
from evenkeel.monitor.distributed.table import Table

_BLOCK_VALUES = 1 << 20


def block_rows(width: int) -> int:
    """Return the number of rows in a block. It is even."""
    return 2 * max(1, _BLOCK_VALUES // 2 // width)


def scatter_rows(placement: Placement, first: int, values: Array, comm: Communicator) -> Array:
    """Send the rows from `first` on to their owners. Return those that arrive here, in rank order. Collective."""
    owners = placement.owner(np.arange(first, first + len(values)))
    lengths = np.bincount(owners, minlength=comm.world_size) * values.shape[1]
    message = values.take(np.argsort(owners, kind="stable"), 0).reshape(-1)
    return comm.all_to_all(message, lengths.tolist())[0].reshape(-1, values.shape[1])


def gather_weights(table: Table, comm: Communicator) -> Iterator[Array]:
    """Yield a table's weights on rank 0, in the order of its rows. Other ranks must iterate too. Collective."""
    placement, dim = table.placement, table.weights.shape[1]
    if placement.owners == 1:
        yield table.weights
        return
    for start in range(0, placement.rows, block_rows(dim)):
        stop = min(start + block_rows(dim), placement.rows)
        mine = table.weights[placement.local_range(start, stop)].reshape(-1)
        received = comm.all_to_all(mine, [len(mine), *[0] * (comm.world_size - 1)])[0]
        if comm.rank == 0:
            block = np.empty((stop - start, dim), np.float32)
            block[np.argsort(placement.owner(np.arange(start, stop)), kind="stable")] = received.reshape(
                -1, dim
            )
            yield block
