"""What ranks send each other in the middle of a pass."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator


class Messages:
    """The all-to-all rounds of one pass. It keeps what arrived, so any one rank can run the pass again, alone."""

    def __init__(self, comm: Communicator, rounds: int, waited_seconds: float = 0.0) -> None:
        self._comm, self._rounds = comm, rounds
        self._received: list[Array] = []
        self.waited_seconds = waited_seconds
        """The time spent in collectives, which is mostly waiting for other ranks."""

    def exchange(self, number: int, rows: Array, counts: Array, incoming: Array) -> Array:
        """Send each rank its count of `rows`, and return the rows that arrive, in rank order.

        The first call for a round is collective. Later ones send nothing, and return the same rows.
        """
        if number == len(self._received):
            width, started = rows.shape[1], perf_counter()
            lengths: Sequence[list[int]] = [(own * width).tolist() for own in (counts, incoming)]
            received = self._comm.all_to_all(rows.reshape(-1), *lengths)[0]
            self.waited_seconds += perf_counter() - started
            self._received.append(received.reshape(-1, width).copy())
        return self._received[number]

    def exchange_nothing(self) -> None:
        """Take part in every round, on a rank that has no rows to run. Collective."""
        nothing = np.zeros(self._comm.world_size, np.int64)
        for number in range(self._rounds):
            self.exchange(number, np.empty((0, 1), np.float32), nothing, nothing)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_comm": None}
