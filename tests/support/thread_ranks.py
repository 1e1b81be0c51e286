"""Threads that stand for ranks, for what needs several ranks and no MPI."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np


class ThreadRanks:
    calls = exchanged_bytes = 0

    def __init__(self, rank, size, barrier, board):
        self.rank, self.world_size, self._barrier, self._board = rank, size, barrier, board

    def all_gather_object(self, mine):
        # As under MPI, each rank gets its own copy.
        self._board[self.rank] = pickle.dumps(mine)
        self._barrier.wait()
        gathered = list(self._board)
        self._barrier.wait()
        return list(map(pickle.loads, gathered))

    def all_reduce(self, values):
        values[...] = sum(self.all_gather_object(values))

    def broadcast(self, values):
        values[...] = self.all_gather_object(values)[0]

    def all_gather(self, mine, lengths):
        parts = self.all_gather_object(mine)
        assert list(map(len, parts)) == list(lengths)
        return np.concatenate(parts)

    def all_to_all(self, mine, lengths, incoming=None):
        parts = [own[self.rank] for own in self.all_gather_object(np.split(mine, np.cumsum(lengths)))]
        return np.concatenate(parts), list(map(len, parts))


def on_ranks(size, work):
    """Each rank is a thread, so `work` must build its own model: layers reuse their buffers between calls."""
    barrier, board = threading.Barrier(size, timeout=120), [None] * size

    def run(rank):
        try:
            return work(ThreadRanks(rank, size, barrier, board))
        except threading.BrokenBarrierError:
            # The error of the rank that left is the one to show.
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    assert not barrier.broken, "a rank waited in a collective that another never reached"
    return results
