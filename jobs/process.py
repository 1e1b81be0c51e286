"""Sets up a rank's process: its CPU affinity, its threads, and its end when its parent dies."""

import ctypes
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from evenkeel.jobs import matmul
from evenkeel.jobs.cgroups import core_quota
from evenkeel.monitor.distributed.communicator import Communicator

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def end_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel signal this process when its parent dies. Otherwise ranks outlive a killed mpirun."""
    _prctl(_PR_SET_PDEATHSIG, int(how), 0, 0, 0)


def claim_cores(comm: Communicator) -> list[int]:
    """Collective, before TensorFlow is imported. Ranks that may run on the same cores split them evenly."""
    allowed = sorted(os.sched_getaffinity(0), key=_topology_key)
    places = comm.all_gather_object((socket.gethostname(), allowed))
    sharing = [rank for rank, place in enumerate(places) if place == places[comm.rank]]
    assigned = share_of_cores(allowed, sharing.index(comm.rank), len(sharing))
    # With more ranks than cores, pinning would make the ranks that share a core everyone's stragglers.
    if len(sharing) <= len(allowed):
        os.sched_setaffinity(0, assigned)
    use_threads(max(1, min(len(assigned), core_quota() // len(sharing))))
    return assigned


def share_of_cores(cores: list[int], index: int, ranks: int) -> list[int]:
    each = max(1, len(cores) // ranks)
    start = index * each % len(cores)
    return cores[start : start + each]


def use_threads(threads: int) -> None:
    """Size the thread pools of TensorFlow, OpenMP and `matmul`, except where the user has set a variable."""
    for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = os.environ.get(name) or str(threads)
    os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    matmul.set_threads(int(os.environ["OPENBLAS_NUM_THREADS"]))
    os.environ["KERAS_BACKEND"] = "tensorflow"


def _topology_key(core: int) -> tuple[int, ...]:
    """Return a key that sorts the threads of a core, and the cores of a socket, next to each other."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError, ValueError):
        return *(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), core
    return 0, 0, core
