"""The communicator of a user's script: its Horovod if it has started one, and otherwise MPI."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import EXIT_STATUS
from evenkeel.monitor.distributed.communicator import Communicator, SingleProcess
from evenkeel.monitor.distributed.horovod import HorovodCommunicator
from evenkeel.monitor.distributed.mpi import MpiCommunicator, launched_ranks
from evenkeel.monitor.journal.heartbeats import launched_rank

T = TypeVar("T")

_POLL_SECONDS = 0.5


class ScriptCommunicator:
    """Adds a time-out: a rank that waits too long for the others prints the likely reason and exits."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self.calls = 0
        self.rank = launched_rank()
        self._timeout_seconds = self._next_timeout = timeout_seconds or math.inf
        self._waiting_since: float | None = None
        self._closed = threading.Event()
        if timeout_seconds:
            threading.Thread(target=self._watch, name="evenkeel-timeout", daemon=True).start()
        with self._waiting():
            self._comm = _connect()
        self.rank, self.world_size = self._comm.rank, self._comm.world_size

    @property
    def exchanged_bytes(self) -> int:
        return self._comm.exchanged_bytes

    def all_reduce(self, values: Array) -> None:
        with self._waiting():
            self._comm.all_reduce(values)

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        with self._waiting():
            return self._comm.all_gather(mine, lengths)

    def all_to_all(
        self, mine: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        with self._waiting():
            return self._comm.all_to_all(mine, lengths, incoming)

    def broadcast(self, values: Array) -> None:
        with self._waiting():
            self._comm.broadcast(values)

    def all_gather_object(self, mine: T) -> list[T]:
        with self._waiting():
            return self._comm.all_gather_object(mine)

    def allow_next_wait(self, seconds: float) -> None:
        """Give the next collective this long, as when another rank may still be saving or evaluating."""
        self._next_timeout = max(self._next_timeout, seconds)

    def abandon(self, status: int) -> None:
        """Let this rank exit alone. By default, mpi4py would wait for the others for ever."""
        if isinstance(self._comm, MpiCommunicator):
            from mpi4py.run import set_abort_status

            set_abort_status(status)

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.calls += 1
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since, self._next_timeout = None, self._timeout_seconds

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            timeout_seconds, since = self._next_timeout, self._waiting_since
            if since is not None and time.monotonic() - since > timeout_seconds:
                print(
                    f"evenkeel: rank {self.rank} has waited {timeout_seconds:g} s for the other ranks to call "
                    "the guard. Make the guard on every rank, and call it equally often on each. "
                    "If a rank is just slow, raise recovery.hang_seconds.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(EXIT_STATUS["failed"])


def _connect() -> Communicator:
    horovod = sys.modules.get("horovod.tensorflow")
    if horovod and horovod.is_initialized():
        if horovod.size() == 1:
            return SingleProcess()
        return _join_mpi_of(horovod) or HorovodCommunicator(horovod.rank(), horovod.size())
    if launched_ranks() == 1 and "mpi4py.MPI" not in sys.modules:
        return SingleProcess()
    from mpi4py import MPI

    # A communicator of our own, so that no collective is ever paired with one of the script's.
    return (
        MpiCommunicator(MPI.COMM_WORLD.Dup())
        if max(MPI.COMM_WORLD.size, launched_ranks()) > 1
        else SingleProcess()
    )


def _join_mpi_of(horovod: Any) -> Communicator | None:
    """Use the MPI that Horovod has started, if threads may share it. That saves a cycle of Horovod's in each step."""
    if not horovod.mpi_enabled() or not horovod.mpi_threads_supported():
        return None
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=False)
    from mpi4py import MPI

    # If mpi4py has loaded another MPI than Horovod's, that one is not initialised.
    world = (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) if MPI.Is_initialized() else None
    is_shared = all(horovod.allgather_object(world == (horovod.rank(), horovod.size()), name="evenkeel_join"))
    return MpiCommunicator(MPI.COMM_WORLD.Dup()) if is_shared else None
