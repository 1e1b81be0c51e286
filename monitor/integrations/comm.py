"""The other ranks of a user's script, reached through whatever the script itself uses."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import EXIT_STATUS
from evenkeel.monitor.distributed.communicator import Communicator, SingleProcess
from evenkeel.monitor.distributed.mpi import MpiCommunicator, launched_ranks
from evenkeel.monitor.journal.heartbeats import launched_rank

T = TypeVar("T")

_LOOK_SECONDS = 0.5


class _UsersHorovod:
    """Each op is named, so that none is ever paired with one of the script's."""

    def __init__(self, horovod: Any) -> None:
        self._horovod = horovod
        self.rank, self.world_size = horovod.rank(), horovod.size()

    def all_reduce(self, values: Array) -> None:
        values[...] = self._horovod.allreduce(
            values, op=self._horovod.Sum, name=f"evenkeel_sum_{values.size}"
        )

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        return np.asarray(self._horovod.allgather(mine, name="evenkeel_concatenate"))

    def broadcast(self, values: Array) -> None:
        raw = values.reshape(-1).view(np.uint8)
        raw[:] = self._horovod.broadcast(raw, root_rank=0, name="evenkeel_broadcast")

    def all_gather_object(self, mine: T) -> list[T]:
        return list(self._horovod.allgather_object(mine, name="evenkeel_gather"))


class ScriptCommunicator:
    """Collectives that give up: a rank that waits too long for the others says why that may be, and exits."""

    def __init__(self, patience_seconds: float | None) -> None:
        self.calls = 0
        self.rank = launched_rank()
        self._waiting_since: float | None = None
        self._closed = threading.Event()
        if patience_seconds:
            threading.Thread(
                target=self._watch, args=(patience_seconds,), name="evenkeel-peers", daemon=True
            ).start()
        with self._waiting():
            self._comm = _connect()
        self.rank, self.world_size = self._comm.rank, self._comm.world_size

    def all_reduce(self, values: Array) -> None:
        with self._waiting():
            self._comm.all_reduce(values)

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        with self._waiting():
            return self._comm.all_gather(mine, lengths)

    def broadcast(self, values: Array) -> None:
        with self._waiting():
            self._comm.broadcast(values)

    def all_gather_object(self, mine: T) -> list[T]:
        with self._waiting():
            return self._comm.all_gather_object(mine)

    def abandon(self, status: int) -> None:
        """This rank will exit alone. Left to itself, mpi4py would then wait for the others for ever."""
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
            self._waiting_since = None

    def _watch(self, patience_seconds: float) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            since = self._waiting_since
            if since is not None and time.monotonic() - since > patience_seconds:
                print(
                    f"evenkeel: rank {self.rank} has waited {patience_seconds:g} s for the other ranks to call "
                    "the guard. Make the guard on every rank, and call it equally often on each. "
                    "If a rank is just slow, raise recovery.hang_seconds.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(EXIT_STATUS["failed"])


def _connect() -> Communicator:
    horovod = sys.modules.get("horovod.tensorflow")
    if horovod and horovod.is_initialized():
        return _UsersHorovod(horovod) if horovod.size() > 1 else SingleProcess()
    if launched_ranks() == 1 and "mpi4py.MPI" not in sys.modules:
        return SingleProcess()
    from mpi4py import MPI

    # A communicator of our own, for the same reason as Horovod's names.
    return (
        MpiCommunicator(MPI.COMM_WORLD.Dup())
        if max(MPI.COMM_WORLD.size, launched_ranks()) > 1
        else SingleProcess()
    )
