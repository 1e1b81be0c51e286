"""What ranks need of each other. Every method is called by all ranks, in the same order."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, cast

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

T = TypeVar("T")


class Communicator(Protocol):
    rank: int
    world_size: int

    def all_reduce(self, values: Array) -> None:
        """Sum a float32 array over the ranks. All get the same bits."""

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        """Every rank's float32 vector in rank order, bit for bit. Valid until the next call."""

    def broadcast(self, values: Array) -> None:
        """Overwrite a contiguous array with rank 0's."""

    def all_gather_object(self, mine: T) -> list[T]:
        """Every rank's small Python value, in rank order."""


class SingleProcess:
    """The collectives of a job with one process."""

    rank = 0
    world_size = 1

    def all_reduce(self, values: Array) -> None:
        pass

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        return mine

    def broadcast(self, values: Array) -> None:
        pass

    def all_gather_object(self, mine: T) -> list[T]:
        return [mine]


def from_rank_zero(comm: Communicator, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone. Every rank gets its result, or raises its `InputError`."""
    outcome: T | InputError | None = None
    if comm.rank == 0:
        try:
            outcome = work()
        except InputError as error:
            outcome = error
    outcome = comm.all_gather_object(outcome)[0]
    if isinstance(outcome, InputError):
        raise outcome
    return cast(T, outcome)
