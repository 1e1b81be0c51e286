"""A communicator for ranks that may need each other between two collectives."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator

T = TypeVar("T")


class ServingCommunicator:
    """Calls `serve` before each collective, which answers other ranks' requests until all ranks have called it.

    Ranks look up rows of sharded tables unevenly: one bisects its batch, or has a validation batch more, while the
    others already wait for its result. Through this communicator they go on answering as they wait. A rank must
    not change its shard between another's look-ups, so a collective must come between such work and any update.
    """

    def __init__(self, comm: Communicator, serve: Callable[[], None]) -> None:
        self._comm, self._serve = comm, serve
        self.rank, self.world_size = comm.rank, comm.world_size

    @property
    def calls(self) -> int:
        return self._comm.calls

    @property
    def exchanged_bytes(self) -> int:
        return self._comm.exchanged_bytes

    def all_reduce(self, values: Array) -> None:
        self._serve()
        self._comm.all_reduce(values)

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        self._serve()
        return self._comm.all_gather(mine, lengths)

    def all_to_all(
        self, mine: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        self._serve()
        return self._comm.all_to_all(mine, lengths, incoming)

    def broadcast(self, values: Array) -> None:
        self._serve()
        self._comm.broadcast(values)

    def all_gather_object(self, mine: T) -> list[T]:
        self._serve()
        return self._comm.all_gather_object(mine)
