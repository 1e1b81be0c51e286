"""What every engine must do, as one rank under mpirun: `-m support.engines ENGINE FOLDER` writes what it got."""

import pickle
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from evenkeel.jobs.process import claim_cores
from evenkeel.monitor.distributed.engines import horovod_problem, start_engine
from support.processes import wait_until

# As float32: zero, denormal numbers, a signalling and a quiet NaN with payloads, and negative zero.
AWKWARD_BITS = [0, 1, 12345, 0x7F800001, 0x7FC12345, 0x80000000]
LONG = (1 << 22) + 5

needs_horovod = pytest.mark.skipif(bool(horovod_problem()), reason="run `evenkeel install-horovod`")


def drawn(rank, size):
    return np.random.default_rng(rank).standard_normal(size, np.float32)


def exercise(engine):
    rank, size = engine.rank, engine.world_size
    claim_cores(engine)
    got = {
        "engine": sys.argv[1],
        "rank": rank,
        "size": size,
        "imported_tensorflow_early": "tensorflow" in sys.modules,
    }
    before = engine.calls
    got["objects"] = engine.all_gather_object({"from": rank})

    got["sum"] = drawn(rank, 100_001)
    engine.all_reduce(got["sum"])
    got["slots"] = np.zeros((size, 3), np.float32)
    got["slots"][rank] = (np.nan, np.inf, 2**24 - 1) if rank == 1 else (rank, 0.1, -1)
    engine.all_reduce(got["slots"])

    got["joined"] = []
    for copies in ([1] * size, range(size), [0] * size):
        mine = np.array([*AWKWARD_BITS, rank] * copies[rank], np.uint32).view(np.float32)
        lengths = [(len(AWKWARD_BITS) + 1) * n for n in copies]
        got["joined"].append(engine.all_gather(mine, lengths).view(np.uint32).tolist())

    got["dealt"], exchanged = [], engine.exchanged_bytes
    # Rank r sends rank t a part of r * t copies. Then nobody sends anything.
    for factor, is_known in ((1, False), (1, True), (0, False)):
        parts = [[*AWKWARD_BITS, 10 * rank + to] * rank * to * factor for to in range(size)]
        mine = np.array([word for part in parts for word in part], np.uint32).view(np.float32)
        lengths = list(map(len, parts))
        received, incoming = engine.all_to_all(mine, lengths, lengths if is_known else None)
        got["dealt"].append((received.view(np.uint32).tolist(), list(incoming)))
    got["dealt_bytes"] = engine.exchanged_bytes - exchanged

    got["broadcast"] = [drawn(rank, LONG), np.full((2, 3), 2**62 + rank), np.empty((0, 4)), np.array(rank)]
    for array in got["broadcast"]:
        engine.broadcast(array)
    got["calls"] = engine.calls - before

    got["slept"] = sleeps_while_rank_zero_is_late(engine)
    return got


def sleeps_while_rank_zero_is_late(engine):
    signs, sleep = [Path(sys.argv[2]) / f"{rank}.slept" for rank in range(engine.world_size)], time.sleep

    def sleep_with_a_sign(seconds):
        signs[engine.rank].touch()
        sleep(seconds)

    if engine.rank == 0 and sys.argv[1] == "mpi":
        wait_until(lambda: all(sign.exists() for sign in signs[1:]), seconds=60)
    elif engine.rank == 0:
        sleep(0.5)
    with mock.patch("time.sleep", sleep_with_a_sign):
        engine.all_reduce(np.zeros(1, np.float32))
    return signs[engine.rank].exists()


if __name__ == "__main__":
    engine = start_engine(sys.argv[1])
    (Path(sys.argv[2]) / f"{engine.rank}.pickle").write_bytes(pickle.dumps(exercise(engine)))
    engine.close()
