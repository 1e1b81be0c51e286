"""The default engine: mpi4py on all of the job's ranks."""

import mpi4py

from evenkeel.monitor.distributed.mpi import MpiCommunicator


class MpiEngine(MpiCommunicator):
    def __init__(self) -> None:
        # Only the main thread calls MPI. A rank that fails must not wait for the others on its way out.
        mpi4py.rc(thread_level="funneled", finalize=False)
        from mpi4py import MPI

        super().__init__(MPI.COMM_WORLD)
        self._finalize = MPI.Finalize

    def close(self) -> None:
        self._world.Barrier()
        self._finalize()


def start() -> MpiEngine:
    return MpiEngine()
