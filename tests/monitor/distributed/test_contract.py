"""One contract for both engines, on three real ranks."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from support.common import MPIRUN, ROOT
from support.engines import AWKWARD_BITS, LONG, drawn, needs_horovod

RANKS = 3


@pytest.fixture(scope="module", params=["mpi", pytest.param("horovod", marks=needs_horovod)])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    program = [sys.executable, "-m", "support.engines", request.param, folder]
    command = [*MPIRUN, "-n", str(RANKS), *program]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]


@pytest.mark.long
def test_ranks_meet_and_claim_their_cores_before_tensorflow_is_imported(ranks):
    for rank, got in enumerate(ranks):
        assert (got["rank"], got["size"], got["imported_tensorflow_early"]) == (rank, RANKS, False)
        assert got["objects"] == [{"from": 0}, {"from": 1}, {"from": 2}]


def test_a_sum_has_the_same_bits_on_every_rank(ranks):
    np.testing.assert_allclose(ranks[0]["sum"], sum(drawn(rank, 100_001) for rank in range(RANKS)), atol=1e-5)
    assert len({got["sum"].tobytes() for got in ranks}) == 1


def test_a_sum_hands_on_each_ranks_slot_with_its_nan(ranks):
    expected = np.array([(0, 0.1, -1), (np.nan, np.inf, 2**24 - 1), (2, 0.1, -1)], np.float32)
    for got in ranks:
        np.testing.assert_array_equal(got["slots"], expected)


def test_concatenation_keeps_every_bit_of_equal_uneven_and_empty_parts(ranks):
    zero, one, two = ([*AWKWARD_BITS, rank] for rank in range(RANKS))
    for got in ranks:
        assert got["joined"] == [zero + one + two, one + two + two, []]


def test_an_all_to_all_keeps_every_bit_of_uneven_and_empty_parts(ranks):
    for to, got in enumerate(ranks):
        parts = [[*AWKWARD_BITS, 10 * rank + to] * rank * to for rank in range(RANKS)]
        expected = [word for part in parts for word in part], list(map(len, parts))
        assert got["dealt"] == [expected, expected, ([], [0] * RANKS)]


def test_what_a_rank_sends_to_itself_is_not_counted(ranks):
    part_bytes = 4 * 2 * (len(AWKWARD_BITS) + 1)
    assert [got["dealt_bytes"] for got in ranks] == [0, 4 * part_bytes, 4 * part_bytes]


def test_a_broadcast_carries_any_type_shape_and_length(ranks):
    for got in ranks:
        long, integers, empty, scalar = got["broadcast"]
        np.testing.assert_array_equal(long, drawn(0, LONG))
        assert (integers.tolist(), empty.shape, scalar.item()) == ([[2**62] * 3] * 2, (0, 4), 0)


def test_each_collective_counts_once(ranks):
    assert [got["calls"] for got in ranks] == [13] * RANKS


def test_mpi_ranks_sleep_while_they_wait_for_a_late_one(ranks):
    """Horovod waits in a thread of its own."""
    assert [got["slept"] for got in ranks[1:]] == [ranks[0]["engine"] == "mpi"] * 2
