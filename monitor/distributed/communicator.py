"""The collective operations between ranks. All ranks must call the same methods in the same order."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, cast

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, StorageError

T = TypeVar("T")


class Communicator(Protocol):
    rank: int
    world_size: int

    @property
    def calls(self) -> int:
        """How many collectives this rank has entered. In a hang, the rank with the fewest holds up the others."""

    @property
    def exchanged_bytes(self) -> int:
        """The bytes that this rank has sent plus those it has received, as `traffic.py` counts them."""

    def all_reduce(self, values: Array) -> None:
        """Sum a float32 array over the ranks, in place. All ranks get the same bits."""

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        """Join all ranks' float32 vectors in rank order, bit for bit. The result is valid until the next call."""

    def all_to_all(
        self, mine: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        """Cut a float32 vector into parts of `lengths`, and send each rank its part, bit for bit.

        Return the parts that arrived, joined in rank order, and their lengths. A caller that knows those passes
        them as `incoming`, which saves a round trip. The result is valid until the next call.
        """

    def broadcast(self, values: Array) -> None:
        """Overwrite a contiguous array with rank 0's."""

    def all_gather_object(self, mine: T) -> list[T]:
        """Return every rank's small Python value, in rank order."""


class SingleProcess:
    """The collectives of a job with one process."""

    rank = 0
    world_size = 1
    calls = 0
    exchanged_bytes = 0

    def all_reduce(self, values: Array) -> None:
        pass

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        return mine

    def all_to_all(
        self, mine: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        return mine, lengths

    def broadcast(self, values: Array) -> None:
        pass

    def all_gather_object(self, mine: T) -> list[T]:
        return [mine]


def all_gather_numbers(comm: Communicator, mine: Sequence[float]) -> Array:
    """Return a float32 matrix with each rank's numbers as a row. A number that is too large becomes infinite."""
    table = np.zeros((comm.world_size, len(mine)), np.float32)
    with np.errstate(over="ignore"):
        table[comm.rank] = mine
    comm.all_reduce(table)
    return table


def from_rank_zero(comm: Communicator, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone. Every rank gets its result, or raises its `InputError` or `StorageError`."""
    outcome: T | InputError | StorageError | None = None
    if comm.rank == 0:
        try:
            outcome = work()
        except (InputError, StorageError) as error:
            outcome = error
    outcome = comm.all_gather_object(outcome)[0]
    if isinstance(outcome, InputError | StorageError):
        raise outcome
    return cast(T, outcome)


def send(comm: Communicator, values: Array, words: int, *, source: int, target: int) -> Array:
    """Give one rank a copy of another's array of so many 4-byte words, as float32. The others get an empty one."""
    lengths, incoming = [0] * comm.world_size, [0] * comm.world_size
    if comm.rank == source:
        lengths[target] = words
    if comm.rank == target:
        incoming[source] = words
    mine = values.reshape(-1).view(np.float32)[: lengths[target]]
    return comm.all_to_all(mine, lengths, incoming)[0].copy()
