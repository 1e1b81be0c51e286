"""Collectives on MPI, through mpi4py."""

import os
import pickle
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from evenkeel.monitor.common.arrays import Array, as_bytes
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed import traffic

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

# MPI counts in 32 bits.
_BROADCAST_BYTES = 1 << 28
# Ranks that keep pace wait less than this, and sleeping would only slow them down.
_SPIN_SECONDS = 0.003
_LONGEST_SLEEP_SECONDS = 0.002
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    """Return the number of ranks from the environment, where it is known before MPI has started."""
    return int(next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), 1))


class MpiCommunicator:
    def __init__(self, world: "Intracomm") -> None:
        from mpi4py import MPI

        if world.size == 1 and launched_ranks() > 1:
            raise InputError(
                f"{launched_ranks()} processes were started, but each is rank 0 of 1: the launcher and mpi4py come "
                "from different MPIs.\nUse the mpirun beside evenkeel, point MPI4PY_LIBMPI at your MPI's library, "
                "or give srun --mpi=pmix."
            )
        self._world, self._in_place = world, MPI.IN_PLACE
        self.rank, self.world_size = world.rank, world.size
        self.calls = self.exchanged_bytes = 0
        self._received = np.empty(0, np.float32)

    def all_reduce(self, values: Array) -> None:
        self._enter()
        self.exchanged_bytes += traffic.all_reduce_bytes(values.nbytes, self.world_size)
        self._world.Allreduce(self._in_place, values)

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        self._enter()
        self.exchanged_bytes += traffic.all_gather_bytes(lengths, self.rank)
        received = self._receive_buffer(sum(lengths))
        self._world.Allgatherv(mine, (received, lengths))
        return received

    def all_to_all(
        self, mine: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        self._enter()
        if incoming is None:
            counts = np.array(lengths, np.int32)
            self._world.Alltoall(counts.copy(), counts)
            incoming = counts.tolist()
        self.exchanged_bytes += traffic.all_to_all_bytes(lengths, incoming, self.rank)
        received = self._receive_buffer(sum(incoming))
        self._world.Alltoallv((mine, lengths), (received, incoming))
        return received, incoming

    def broadcast(self, values: Array) -> None:
        self._enter()
        self.exchanged_bytes += traffic.broadcast_bytes(values.nbytes, self.rank, self.world_size)
        raw = as_bytes(values)
        for start in range(0, len(raw), _BROADCAST_BYTES):
            self._world.Bcast(raw[start : start + _BROADCAST_BYTES])

    def all_gather_object(self, mine: T) -> list[T]:
        self._enter()
        # Pickled here, so that the sizes are known.
        parts = self._world.allgather(pickle.dumps(mine, pickle.HIGHEST_PROTOCOL))
        self.exchanged_bytes += traffic.all_gather_bytes(list(map(len, parts)), self.rank, item_bytes=1)
        return list(map(pickle.loads, parts))

    def _enter(self) -> None:
        """Count a collective, and return once all ranks have reached it.

        MPI waits by polling, which takes a whole core, or a container's quota, from the rank that is waited for.
        """
        self.calls += 1
        arrival, started = self._world.Ibarrier(), time.perf_counter()
        while not arrival.Test():
            if (waited := time.perf_counter() - started) > _SPIN_SECONDS:
                time.sleep(min(waited / 50, _LONGEST_SLEEP_SECONDS))

    def _receive_buffer(self, length: int) -> Array:
        if len(self._received) < length:
            self._received = np.empty(2 * length, np.float32)
        return self._received[:length]


class MpiEngine(MpiCommunicator):
    """The default engine. It starts MPI, and uses all of the job's ranks."""

    def __init__(self, thread_level: Literal["funneled", "multiple"] = "funneled") -> None:
        import mpi4py

        # The first import of MPI fixes the thread level. A rank that fails must not wait for the others at exit.
        mpi4py.rc(thread_level=thread_level, finalize=False)
        from mpi4py import MPI

        super().__init__(MPI.COMM_WORLD)
        self._finalize = MPI.Finalize

    def close(self) -> None:
        self._world.Barrier()
        self._finalize()
