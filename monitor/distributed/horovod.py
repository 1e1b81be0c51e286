"""Collectives on Horovod: on the one that a user's script has started, and as the engine of a job."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from evenkeel.monitor.common.arrays import Array, as_bytes
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed import traffic
from evenkeel.monitor.distributed.mpi import MpiEngine

T = TypeVar("T")

# A broadcast holds two copies of what it carries, so a table goes in pieces.
_BROADCAST_BYTES = 1 << 24
_SETTINGS = {
    # A collective waits for the next cycle. With no pause at all, Horovod's thread takes half of the rank's core.
    "HOROVOD_CYCLE_TIME": "0.1",
    # A rank has one collective in flight, already fused.
    "HOROVOD_FUSION_THRESHOLD": "0",
    # The sparse rows differ in number each step, and a miss in the cache costs a round of its own.
    "HOROVOD_CACHE_CAPACITY": "0",
    # The launcher watches for hangs, and a slow save is not one.
    "HOROVOD_STALL_CHECK_DISABLE": "1",
}


class HorovodCommunicator:
    """Uses an initialised Horovod. Each op is named, so that none is ever paired with one of a script's."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.calls = self.exchanged_bytes = 0

    def all_reduce(self, values: Array) -> None:
        self.calls += 1
        self.exchanged_bytes += traffic.all_reduce_bytes(values.nbytes, self.world_size)
        # The public allreduce wraps this in casts and device scopes, which a plain sum has no use for.
        values[...] = self._horovod.mpi_ops._allreduce(values, name=f"evenkeel_all_reduce_{values.size}")

    def all_gather(self, mine: Array, lengths: Sequence[int]) -> Array:
        self.calls += 1
        self.exchanged_bytes += traffic.all_gather_bytes(lengths, self.rank)
        return np.asarray(self._horovod.allgather(mine, name="evenkeel_all_gather"))

    def all_to_all(
        self, mine: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        self.calls += 1
        received, splits = self._horovod.alltoall(
            mine, splits=np.array(lengths, np.int32), name="evenkeel_all_to_all"
        )
        arrived: list[int] = splits.numpy().tolist()
        self.exchanged_bytes += traffic.all_to_all_bytes(lengths, arrived, self.rank)
        return received.numpy(), arrived

    def broadcast(self, values: Array) -> None:
        self.calls += 1
        self.exchanged_bytes += traffic.broadcast_bytes(values.nbytes, self.rank, self.world_size)
        raw = as_bytes(values)
        for start in range(0, len(raw), _BROADCAST_BYTES):
            piece = raw[start : start + _BROADCAST_BYTES]
            received = self._horovod.broadcast(piece, root_rank=0, name="evenkeel_broadcast")
            if self.rank:
                piece[:] = received

    def all_gather_object(self, mine: T) -> list[T]:
        self.calls += 1
        return list(self._horovod.allgather_object(mine, name="evenkeel_all_gather_object"))

    @cached_property
    def _horovod(self) -> Any:
        import horovod.tensorflow as horovod

        if not horovod.is_initialized():
            horovod.init()
        if (horovod.rank(), horovod.size()) != (self.rank, self.world_size):
            raise InputError("Horovod and mpi4py use different MPIs. Run `evenkeel install-horovod --force`.")
        return horovod


class HorovodEngine(HorovodCommunicator):
    """Starts Horovod only when the first array is sent.

    Importing Horovod imports TensorFlow, which must wait until the rank has claimed its cores. So mpi4py joins the
    ranks and carries their Python objects, and Horovod starts later on the same MPI.
    """

    def __init__(self) -> None:
        for name, value in {"OMPI_MCA_mpi_yield_when_idle": "1", **_SETTINGS}.items():
            os.environ.setdefault(name, value)
        # Horovod calls MPI from a thread of its own.
        self._mpi = MpiEngine(thread_level="multiple")
        from mpi4py import MPI

        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise InputError("The horovod engine needs an MPI with MPI_THREAD_MULTIPLE. Use `--engine mpi`.")
        super().__init__(self._mpi.rank, self._mpi.world_size)

    def all_gather_object(self, mine: T) -> list[T]:
        self.calls += 1
        before, gathered = self._mpi.exchanged_bytes, self._mpi.all_gather_object(mine)
        self.exchanged_bytes += self._mpi.exchanged_bytes - before
        return gathered

    def close(self) -> None:
        if "_horovod" in vars(self):
            self._mpi.all_gather_object(None)
            self._horovod.shutdown()
        self._mpi.close()
