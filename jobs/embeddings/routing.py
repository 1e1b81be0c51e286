"""Moves the rows of sharded tables, and their gradients, between their owners and the ranks that use them."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from evenkeel.jobs import kernels
from evenkeel.jobs.embeddings import shard_kernels
from evenkeel.jobs.embeddings.gradients import GradientAccumulator, SparseGradient
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table


class _Parts(NamedTuple):
    """Where a message has each table's records for each rank. Both matrices have a row a table, and a column a rank."""

    counts: Array
    starts: Array
    lengths: list[int]


class Router:
    """All tables share each message. A rank's part of one begins with the number of its records for each table."""

    def __init__(self, comm: Communicator, tables: Sequence[Table]) -> None:
        self._comm, self._tables = comm, tables
        self._dims = np.array([table.weights.shape[1] for table in tables])
        self._accumulators = [GradientAccumulator(dim) for dim in self._dims.tolist()]
        self._buffer = np.empty(0, np.float32)
        self._fetched = [kernels.aligned(1, dim) for dim in self._dims.tolist()]
        self.waited_seconds = 0.0
        """The time spent in collectives, which is mostly waiting for other ranks."""

    def fetch(self, rows: Sequence[Array]) -> list[Array]:
        """Return a matrix for each table that has these distinct rows from its row 1 on, valid until the next call.

        Every other rank must be in `fetch` or in `serve`.
        """
        requests = [SparseGradient(own, np.empty((len(own), 0), np.float32)) for own in rows]
        message, asked, owners = self._pack(requests)
        expected = _lay_out(asked.counts, self._dims, header=0)
        answers = self._answer(*self._all_to_all(message, asked.lengths), expected.lengths)
        for number, own in enumerate(owners):
            if len(self._fetched[number]) <= len(own):
                self._fetched[number] = kernels.aligned(2 * len(own), int(self._dims[number]))
            shard_kernels.unpack(own, expected.starts[number], answers, self._fetched[number][1:])
        return self._fetched

    def serve(self) -> None:
        """Answer other ranks' fetches, and return once every rank is in `serve`."""
        nothing = [0] * self._comm.world_size
        while True:
            # A rank that fetches sends at least its counts to every rank, so all ranks stop in the same round.
            requests, lengths = self._all_to_all(self._buffer[:0], nothing)
            if not any(lengths):
                return
            self._answer(requests, lengths, nothing)

    def send_gradients(self, gradients: Sequence[SparseGradient]) -> list[SparseGradient]:
        """Return the sum of all ranks' gradients for this rank's rows, by their place in the shard. Collective."""
        message, sent, _ = self._pack(gradients)
        received, lengths = self._all_to_all(message, sent.lengths)
        words, merged = received.view(np.int32), []
        parts = self._parse(words, lengths, 1 + self._dims)
        for accumulator, starts, counts in zip(self._accumulators, parts.starts, parts.counts, strict=True):
            accumulator.clear(int(counts.sum()))
            accumulator.count = shard_kernels.merge(words, received, starts, counts, *accumulator.buffers)
            merged.append(accumulator.result())
        return merged

    def _pack(self, records: Sequence[SparseGradient]) -> tuple[Array, _Parts, list[Array]]:
        """Return the message, its parts, and the owner of each table's rows."""
        placements = [table.placement for table in self._tables]
        owners = [placement.owner(own.rows) for placement, own in zip(placements, records, strict=True)]
        counts = np.array([np.bincount(own, minlength=self._comm.world_size) for own in owners])
        parts = _lay_out(counts, np.array([1 + own.sums.shape[1] for own in records]), header=len(records))
        message = self._send_buffer(sum(parts.lengths))
        words = message.view(np.int32)
        words[parts.starts[0] + np.arange(-len(records), 0)[:, None]] = counts
        for number, own in enumerate(records):
            local_rows = placements[number].to_local(own.rows)
            shard_kernels.pack(owners[number], local_rows, own.sums, parts.starts[number], words, message)
        return message, parts, owners

    def _parse(self, words: Array, lengths: Sequence[int], widths: Array) -> _Parts:
        """Locate the records of a message that has arrived. A rank that only serves has sent no part at all."""
        sizes, tables = np.array(lengths), len(self._tables)
        firsts, has_sent = sizes.cumsum() - sizes, sizes > 0
        counts = np.zeros((tables, len(sizes)), np.int64)
        counts[:, has_sent] = words[firsts[has_sent] + np.arange(tables)[:, None]]
        return _lay_out(counts, widths, header=tables * has_sent)

    def _answer(self, requests: Array, lengths: Sequence[int], expected: Sequence[int]) -> Array:
        words = requests.view(np.int32)
        asked = self._parse(words, lengths, np.ones_like(self._dims))
        parts = _lay_out(asked.counts, self._dims, header=0)
        message = self._send_buffer(sum(parts.lengths))
        for n, table in enumerate(self._tables):
            shard_kernels.answer(
                table.weights, words, asked.starts[n], asked.counts[n], parts.starts[n], message
            )
        return self._all_to_all(message, parts.lengths, expected)[0]

    def _send_buffer(self, length: int) -> Array:
        # With one process, what arrives is the very array that was sent, so that cannot be written again.
        if len(self._buffer) < length or self._comm.world_size == 1:
            self._buffer = np.empty(2 * length, np.float32)
        return self._buffer[:length]

    def _all_to_all(
        self, message: Array, lengths: Sequence[int], incoming: Sequence[int] | None = None
    ) -> tuple[Array, Sequence[int]]:
        started = perf_counter()
        result = self._comm.all_to_all(message, lengths, incoming)
        self.waited_seconds += perf_counter() - started
        return result


def _lay_out(counts: Array, widths: Array, header: int | Array) -> _Parts:
    """Place the ranks' parts end to end: in each `header` words, and then the records of one table after another."""
    sizes = counts * widths[:, None]
    ends = sizes.cumsum(axis=0) + header
    lengths = ends[-1]
    return _Parts(counts, ends - sizes + (lengths.cumsum() - lengths), lengths.tolist())
