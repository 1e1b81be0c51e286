"""Cores and threads are set on purpose, whatever mpirun would do by itself."""

import json
import os
import sys

import pytest

from evenkeel.jobs.process import share_of_cores
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.launcher.cluster.cluster import Cluster
from evenkeel.launcher.cluster.processes import run_with_timeout

CORES = sorted(os.sched_getaffinity(0))
RANK = """
import json, os
from evenkeel.monitor.distributed.mpi import MpiEngine
from evenkeel.jobs.process import claim_cores
comm, given = MpiEngine(), sorted(os.sched_getaffinity(0))
claim_cores(comm)
found = comm.all_gather_object([given, sorted(os.sched_getaffinity(0)), int(os.environ["TF_NUM_INTRAOP_THREADS"])])
if comm.rank == 0:
    print("found", json.dumps(found), flush=True)
comm.close()
"""


def launched(ranks):
    status, output = run_with_timeout(
        Cluster.find(ClusterSpec(), ranks).command([sys.executable, "-c", RANK]), 120
    )
    assert status == 0, output
    return zip(*json.loads(output.partition("found ")[2].splitlines()[0]), strict=True)


@pytest.fixture
def two_cores(monkeypatch):
    if len(CORES) < 2:
        pytest.skip("there is only one core")
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    os.sched_setaffinity(0, CORES[:2])
    yield CORES[:2]
    os.sched_setaffinity(0, CORES)


def test_two_ranks_are_given_all_cores_and_take_half_each(two_cores):
    given, taken, threads = launched(2)
    assert given == (two_cores, two_cores)
    assert sorted(taken) == [two_cores[:1], two_cores[1:]]
    assert threads == (1, 1)


def test_more_ranks_than_cores_start_and_are_not_pinned(two_cores):
    _, taken, threads = launched(3)
    assert (taken, threads) == ((two_cores,) * 3, (1, 1, 1))


def test_a_large_host_is_split_evenly():
    assert [share_of_cores(list(range(10)), rank, 3) for rank in range(3)] == [
        [0, 1, 2],
        [3, 4, 5],
        [6, 7, 8],
    ]
