"""The ranks of `evenkeel doctor`: `python -m evenkeel.jobs.host.doctor [JOB_AS_JSON]`.

With no job they test MPI and TensorFlow, and with one they compare its data.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evenkeel.jobs.process import end_with_parent
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.engines import start_engine
from evenkeel.monitor.journal.pipe import send_reply

LIBRARY_FIX = "Point MPI4PY_LIBMPI at the library of this mpirun, or leave cluster.mpirun out."
_VALUES, _ROUNDS = 1 << 18, 5


class Finding(NamedTuple):
    subject: str
    text: str
    fix: str | None = None
    """What the user should do. It is set exactly if the check failed."""
    is_blocking: bool = True
    """Whether a failure would only repeat itself in later checks."""


def _check_all_reduce(comm: Communicator) -> Finding:
    pattern, seconds, is_right = np.arange(_VALUES, dtype=np.float32) % 7, [], True
    expected = pattern * comm.world_size + sum(rank % 100 for rank in range(comm.world_size))
    for _ in range(_ROUNDS):
        values = pattern + comm.rank % 100
        started = time.perf_counter()
        comm.all_reduce(values)
        seconds.append(time.perf_counter() - started)
        is_right &= np.array_equal(values, expected)
    if not all(comm.all_gather_object(is_right)):
        return Finding("allreduce", "the sums are wrong", "Test the memory and the network, or another MPI.")
    ranks = counted(comm.world_size, "rank")
    return Finding("allreduce", f"1 MiB over {ranks} in {1000 * min(seconds):.1f} ms")


def _check_tensorflow(comm: Communicator) -> Finding:
    hosts, problem = comm.all_gather_object(socket.gethostname()), None
    if hosts.index(hosts[comm.rank]) == comm.rank:
        # The import runs in a subprocess, since it crashes on a processor that is too old.
        command = [sys.executable, "-P", "-c", "import tensorflow"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            problem = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    for host, found in zip(hosts, comm.all_gather_object(problem), strict=True):
        if found:
            return Finding("TensorFlow", f"does not load on {host}: {found}", "Install Evenkeel there again.")
    return Finding("TensorFlow", f"loads on {counted(len(set(hosts)), 'host')}")


def _check_data(comm: Communicator, job: Job) -> Iterator[Finding]:
    from evenkeel.jobs.data.dataset import Dataset
    from evenkeel.jobs.host import consistency, memory

    host, problem, fingerprint = socket.gethostname(), None, {}
    try:
        data = Dataset(job)
        fingerprint = consistency.fingerprint_job(job, data)
    except InputError as error:
        problem = f"on {host}: {error}"
    if problem := next(filter(None, comm.all_gather_object(problem)), None):
        yield Finding("data", problem, consistency.SAME_FILES)
        return
    if problem := consistency.find_mismatch(comm, fingerprint):
        yield Finding("data", problem, consistency.SAME_FILES)
    else:
        yield Finding("data", "prepared, and the same on every host")
    plan = memory.TablePlan(data.layout, job, comm.world_size, memory.gather_hosts(comm))
    if shortage := plan.find_shortage():
        yield Finding("memory", *shortage)
    else:
        yield Finding("memory", f"the embedding tables fit on every host: {plan.describe_memory()}")


def main() -> None:
    end_with_parent()
    job = Job.model_validate(json.loads(sys.argv[1])) if sys.argv[1:] else None
    try:
        comm = start_engine(job.engine if job else "mpi")
    except (InputError, ImportError, RuntimeError) as error:
        # mpi4py raises the last two if it cannot load the MPI library.
        fix = "Fix that, and try again." if isinstance(error, InputError) else LIBRARY_FIX
        send_reply(Finding("mpi4py", str(error), fix))
        # On any other status, mpirun could end the other ranks before one has reported.
        os._exit(0)
    if job is None and comm.rank == 0:
        send_reply(Finding("mpi4py", "matches this mpirun"))
    checks = (_check_all_reduce, _check_tensorflow)
    for finding in _check_data(comm, job) if job else (check(comm) for check in checks):
        if comm.rank == 0:
            send_reply(finding)
    comm.close()


if __name__ == "__main__":
    main()
