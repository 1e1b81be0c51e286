"""The sparse tables, behind a narrow interface: look up, take gradients, merge, update."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import numpy as np

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.embeddings import kernels, shard_kernels
from evenkeel.jobs.embeddings.blocks import gather_weights
from evenkeel.jobs.embeddings.gradients import GradientAccumulator, SparseGradient
from evenkeel.jobs.embeddings.initial_values import initialize
from evenkeel.jobs.embeddings.pooling import Pooling, distinct_rows
from evenkeel.jobs.embeddings.routing import Router
from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.monitor.common.arrays import Array, Arrays, aligned
from evenkeel.monitor.distributed.communicator import Communicator, SingleProcess
from evenkeel.monitor.distributed.placement import Placement
from evenkeel.monitor.distributed.serving import ServingCommunicator
from evenkeel.monitor.distributed.table import Table, checksum_factors, slots_name, weights_name

T = TypeVar("T")


class Embeddings:
    """One rank's rows of all tables: every row of a replicated table, and its own rows of a sharded one.

    Each row's gradient is summed in the same order in both cases, so the weights do not depend on the placement.
    """

    def __init__(
        self,
        layout: Layout,
        optimizer: Optimizer,
        comm: Communicator | None = None,
        sharded: Collection[str] = (),
    ) -> None:
        comm = comm or SingleProcess()
        self._optimizer, self._pooling = optimizer, Pooling(layout)
        self.width = self._pooling.width
        self.tables: list[Table] = []
        for own in self._pooling.tables:
            placement = (
                Placement.sharded(own.size, own.dim, comm.rank, comm.world_size)
                if own.name in sharded
                else Placement.replicated(own.size, own.dim)
            )
            weights = aligned(placement.local_size, own.dim)
            slots = optimizer.slots_for(weights)
            self.tables.append(
                Table(own.name, placement, weights, slots, updates_checksums=placement.is_sharded)
            )
        self._replicated, self._shards = self.split(self.tables)
        self._sharded_layouts = self.split(self._pooling.tables)[1]
        self.replicated_dims = [table.weights.shape[1] for table in self._replicated]
        self._own = [GradientAccumulator(own.dim) for own in self._pooling.tables]
        self._all_ranks = [GradientAccumulator(dim) for dim in self.replicated_dims]
        self._router = Router(comm, self._shards)
        self.comm: Communicator = ServingCommunicator(comm, self._router.serve) if self._shards else comm
        """The communicator for every collective that may follow a `look_up` which not all ranks make."""

    @property
    def waited_seconds(self) -> float:
        """The time so far that this rank has spent in the collectives of sharded tables."""
        return self._router.waited_seconds

    def split(self, by_table: list[T]) -> tuple[list[T], list[T]]:
        """Split a list with an entry for each table into those of replicated tables and those of sharded ones."""
        parts: tuple[list[T], list[T]] = [], []
        for table, entry in zip(self.tables, by_table, strict=True):
            parts[table.placement.is_sharded].append(entry)
        return parts

    def reset(
        self, seed: int, pretrained: Mapping[str, tuple[Array, Array]], trained_unknown: Collection[str] = ()
    ) -> None:
        """Give the tables and their slots their first values. Collective.

        `trained_unknown` names the tables whose unknown row an `unknown_rate` trains.
        """
        for number, table in enumerate(self.tables):
            vectors, trains_unknown = pretrained.get(table.name), table.name in trained_unknown
            initialize(table, [seed, number], vectors, self.comm, trains_unknown=trains_unknown)
            self._optimizer.reset(table.slots)

    def arrays(self) -> Arrays:
        weights = {weights_name(table.name): table.weights for table in self.tables}
        return weights | {slots_name(table.name): table.slots for table in self.tables}

    def stream_weights(self) -> Iterator[Array]:
        """Yield the weights of each whole table on rank 0, in blocks of consecutive rows. Collective."""
        for table in self.tables:
            yield from gather_weights(table, self.comm)

    def look_up(self, ids: Array) -> Array:
        """Return a batch's embeddings. If a table is sharded, every other rank must be here too, or wait in `comm`."""
        matrices = {table.name: table.weights for table in self._replicated}
        if not self._shards:
            return self._pooling.look_up(ids, matrices)
        numbered = ids.copy()
        fetched = self._router.fetch([distinct_rows(own, ids, numbered) for own in self._sharded_layouts])
        matrices |= {table.name: rows for table, rows in zip(self._shards, fetched, strict=True)}
        return self._pooling.look_up(numbered, matrices)

    def gradients(self, ids: Array, embedding_grads: Array) -> list[SparseGradient]:
        """Return this rank's sparse gradient of each table. The result is valid until the next call."""
        for table, accumulator in zip(self._pooling.tables, self._own, strict=True):
            accumulator.clear(table.most_rows(ids))
            for first, width, pooling, column in table.uses:
                accumulator.add(ids, first, width, pooling, embedding_grads, column)
        return [accumulator.result() for accumulator in self._own]

    def send_to_owners(self, gradients: list[SparseGradient]) -> list[SparseGradient]:
        """Replace each sharded table's gradient by all ranks' sum for this rank's local rows. Collective."""
        if not self._shards:
            return gradients
        owned = iter(self._router.send_gradients(self.split(gradients)[1]))
        return [
            next(owned) if table.placement.is_sharded else gradient
            for table, gradient in zip(self.tables, gradients, strict=True)
        ]

    def has_altered_rows(self, gradients: list[SparseGradient]) -> bool:
        """Return whether a row of a shard, of those that `send_to_owners` returned, has changed since its update."""
        return any(
            _checksums(table, own.rows).tobytes() != table.checksums.take(own.rows).tobytes()
            for table, own in zip(self._shards, self.split(gradients)[1], strict=True)
        )

    def read_weights(self, rows: list[Array]) -> Arrays:
        """Return a copy of the weights of some rows of each table, by its name. Collective, as `look_up` is."""
        replicated, sharded = self.split(rows)
        found = {
            table.name: table.weights[own] for table, own in zip(self._replicated, replicated, strict=True)
        }
        fetched = self._router.fetch(sharded) if sharded else []
        for table, own, matrix in zip(self._shards, sharded, fetched, strict=True):
            found[table.name] = matrix[1 : 1 + len(own)].copy()
        return {table.name: found[table.name] for table in self.tables}

    def merged(self, by_rank: list[list[SparseGradient]]) -> list[SparseGradient]:
        """Sum all ranks' gradients of the replicated tables, in rank order."""
        if len(by_rank) == 1:
            return by_rank[0]
        for table, accumulator, *gradients in zip(self._replicated, self._all_ranks, *by_rank, strict=True):
            accumulator.clear(min(len(table.weights), sum(len(own.rows) for own in gradients)))
            for own in gradients:
                accumulator.add(own.rows.reshape(-1, 1), 0, 1, kernels.SUM, own.sums, 0)
        return [accumulator.result() for accumulator in self._all_ranks]

    def update(self, replicated: list[SparseGradient], owned: list[SparseGradient]) -> int:
        """Apply the merged gradients of both kinds of table, and return how many values are not finite afterwards."""
        broken = 0
        for table, own in zip([*self._replicated, *self._shards], [*replicated, *owned], strict=True):
            table.touch(own.rows)
            broken += self._optimizer.update(table.weights, table.slots, own.sums, own.rows, decays=True)
            if table.updates_checksums:
                table.checksums.put(own.rows, _checksums(table, own.rows))
        return broken


def _checksums(table: Table, local_rows: Array) -> Array:
    words = table.weights.view(np.uint32), table.slots.view(np.uint32)
    return shard_kernels.row_checksums(*words, local_rows, checksum_factors(table.width))
