"""Moves the rows of sharded tables, and their gradients, between their owners and the ranks that use them."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from evenkeel.jobs.embeddings import shard_kernels
from evenkeel.jobs.embeddings.gradients import GradientAccumulator, SparseGradient
from evenkeel.monitor.common.arrays import Array, aligned
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table


class Router:
    """All tables share each message. A rank's part of one begins with the number of its records for each table."""

    def __init__(self, comm: Communicator, tables: Sequence[Table]) -> None:
        self._comm, self._tables = comm, tables
        self._dims = np.array([table.weights.shape[1] for table in tables])
        self._request_widths, self._gradient_widths = np.ones_like(self._dims), 1 + self._dims
        self._accumulators = [GradientAccumulator(dim) for dim in self._dims.tolist()]
        self._buffer = np.empty(0, np.float32)
        self._fetched = [aligned(1, dim) for dim in self._dims.tolist()]
        self.waited_seconds = 0.0
        """The time spent in collectives, which is mostly waiting for other ranks."""

    def fetch(self, rows: Sequence[Array]) -> list[Array]:
        """Return a matrix for each table that has these distinct rows from its row 1 on, valid until the next call.

        Every other rank must be in `fetch` or in `serve`.
        """
        no_values = np.empty((max(map(len, rows)), 0), np.float32)
        message, lengths, counts, owners = self._pack(rows, [no_values] * len(rows), self._request_widths)
        starts, expected = shard_kernels.lay_out(counts, self._dims, 0)
        answers = self._answer(*self._all_to_all(message, lengths), expected.tolist())
        for number, own in enumerate(owners):
            if len(self._fetched[number]) <= len(own):
                self._fetched[number] = aligned(2 * len(own), int(self._dims[number]))
            shard_kernels.unpack(own, starts[number], answers, self._fetched[number][1:])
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
        rows, sums = [own.rows for own in gradients], [own.sums for own in gradients]
        received, lengths = self._all_to_all(*self._pack(rows, sums, self._gradient_widths)[:2])
        words = received.view(np.int32)
        counts, starts = shard_kernels.read_counts(words, np.array(lengths), self._gradient_widths)
        for n, accumulator in enumerate(self._accumulators):
            accumulator.clear(sum(counts[n].tolist()))
            accumulator.count = shard_kernels.merge(
                words, received, starts[n], counts[n], *accumulator.buffers
            )
        return [accumulator.result() for accumulator in self._accumulators]

    def _pack(
        self, rows: Sequence[Array], contents: Sequence[Array], widths: Array
    ) -> tuple[Array, list[int], Array, list[Array]]:
        """Return the message, the lengths of its parts, their counts of records, and the owners of the rows."""
        counts = np.zeros((len(rows), self._comm.world_size), np.int64)
        places = [
            shard_kernels.locate(rows[n], own.placement.shards, counts[n])
            for n, own in enumerate(self._tables)
        ]
        starts, sizes = shard_kernels.lay_out(counts, widths, len(rows))
        lengths = sizes.tolist()
        message = self._send_buffer(sum(lengths))
        words = message.view(np.int32)
        shard_kernels.write_counts(counts, starts, words)
        for n, (owners, local_rows) in enumerate(places):
            shard_kernels.pack(owners, local_rows, contents[n], starts[n], words, message)
        return message, lengths, counts, [owners for owners, _ in places]

    def _answer(self, requests: Array, incoming: Sequence[int], expected: Sequence[int]) -> Array:
        words = requests.view(np.int32)
        counts, starts = shard_kernels.read_counts(words, np.array(incoming), self._request_widths)
        targets, sizes = shard_kernels.lay_out(counts, self._dims, 0)
        lengths = sizes.tolist()
        message = self._send_buffer(sum(lengths))
        for n, table in enumerate(self._tables):
            shard_kernels.answer(table.weights, words, starts[n], counts[n], targets[n], message)
        return self._all_to_all(message, lengths, expected)[0]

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
