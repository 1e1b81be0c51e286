"""Which embedding tables are sharded, and whether a job's tables fit in its hosts' memory."""

import socket
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evenkeel.jobs.cgroups import memory_limit
from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.train import EmbeddingOptimizerSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, format_bytes
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.placement import Placement

# Each row has a checksum, a flag that says whether it has changed, and the step of the last save that found it so.
_BOOKKEEPING_BYTES = 9
# What a rank takes beside its tables: TensorFlow and the batches, and a share of the tables for rows that a save or an
# experiment has copied.
_RANK_BYTES, _TABLE_HEADROOM = 10**9, 0.25
# Below this, sharding saves too little memory to be worth its messages.
_SMALL_TABLE_BYTES = 64 * 10**6


class HostMemory(NamedTuple):
    name: str
    ranks: int
    limit: int

    @classmethod
    def here(cls, ranks: int) -> "HostMemory":
        return cls(socket.gethostname(), ranks, memory_limit())


def gather_hosts(comm: Communicator) -> list[HostMemory]:
    """Return each host of the job, with the lowest limit that one of its ranks has. Collective."""
    by_rank = comm.all_gather_object(HostMemory.here(1))
    return [
        HostMemory(name, ranks, min(own.limit for own in by_rank if own.name == name))
        for name, ranks in Counter(own.name for own in by_rank).items()
    ]


@dataclass(frozen=True)
class _TableSize:
    rows: int
    dim: int
    row_bytes: int

    def bytes_a_rank(self, owners: int) -> int:
        """Return the memory that the table takes in rank 0, whose share is the largest."""
        return Placement.sharded(self.rows, self.dim, 0, owners).local_size * (
            self.row_bytes + _BOOKKEEPING_BYTES
        )


class TablePlan:
    """The placement of a job's tables on a number of ranks. Equal arguments give an equal plan."""

    def __init__(self, layout: Layout, job: Job, ranks: int, hosts: Sequence[HostMemory]) -> None:
        train, self._is_incremental = job.train, job.checkpoint.incremental
        self._mode, self._ranks, self._hosts = train.tables, ranks, hosts
        self._sizes = {
            f.table: _TableSize(f.vocabulary_size or 0, f.dim, train.table_optimizer.row_bytes(f.dim))
            for f in layout.features.values()
            if f.table and f.dim
        }
        self.sharded: list[str] = list(self._sizes) if self._mode == "sharded" else []
        """The names of the tables to shard."""
        # On one rank too, since a sharded table has no second copy.
        if self._mode == "auto" and self._tight_host(()):
            whole = {name: size.bytes_a_rank(1) for name, size in self._sizes.items()}
            for name in sorted(whole, key=lambda name: -whole[name]):
                # Many small tables can be too much together.
                rest = sum(size for other, size in whole.items() if other not in self.sharded)
                if whole[name] >= _SMALL_TABLE_BYTES or (
                    rest >= _SMALL_TABLE_BYTES and self._tight_host(self.sharded)
                ):
                    self.sharded.append(name)

    def describe_choice(self) -> str | None:
        """Say which tables `auto` shards and why, if it shards any."""
        host = self._tight_host(())
        if self._mode != "auto" or not self.sharded or host is None:
            return None
        tables = (
            f"table {self.sharded[0]} is"
            if len(self.sharded) == 1
            else f"tables {', '.join(self.sharded)} are"
        )
        return (
            f"The embedding {tables} sharded over {counted(self._ranks, 'rank')} (train.tables: auto). With "
            f"replicated tables, {counted(host.ranks, 'rank')} would need up to "
            f"{format_bytes(host.ranks * self._peak_bytes(()))} on {host.name}, which has {format_bytes(host.limit)}."
        )

    def describe_memory(self) -> str:
        """Say how much memory a rank needs."""
        state = sum(size.rows * size.row_bytes for size in self._sizes.values())
        spread = (
            f", with {', '.join(self.sharded)} sharded over {counted(self._ranks, 'rank')}"
            if self.sharded
            else ""
        )
        return (
            f"up to {format_bytes(self._peak_bytes(self.sharded))} a rank, "
            f"for {format_bytes(state)} of embeddings and optimizer slots{spread}, layers aside"
        )

    def find_shortage(self) -> tuple[str, str] | None:
        """If the tables alone exceed the memory of a host, return the problem and its fix."""
        tables = self._bytes_a_rank(self.sharded)
        host = next((own for own in self._hosts if own.ranks * sum(tables.values()) > own.limit), None)
        if host is None:
            return None
        largest = max(tables, key=tables.__getitem__)
        has_copy = largest not in self.sharded and not self._is_incremental
        first = "Set `train.tables: sharded`" if self._mode == "replicated" else "Shard them over more hosts"
        size = self._sizes[largest]
        options = "fewer ids or fewer dimensions"
        if size.row_bytes > EmbeddingOptimizerSpec(kind="rowwise_adagrad").row_bytes(size.dim):
            options = "fewer ids, fewer dimensions, or `train.embedding_optimizer: rowwise_adagrad`"
        return (
            f"The embedding tables need {format_bytes(host.ranks * sum(tables.values()))} for "
            f"{counted(host.ranks, 'rank')} on {host.name}, which has {format_bytes(host.limit)}. The largest is "
            f"{largest}, {'sharded' if largest in self.sharded else 'replicated'}: {format_bytes(tables[largest])} "
            f"a rank, with the optimizer's slots{' and the copy for checkpoints' if has_copy else ''}.",
            f"{first}, or make the tables smaller: {options}.",
        )

    def check_fits(self) -> None:
        if found := self.find_shortage():
            raise InputError("\n".join(found))

    def _bytes_a_rank(self, sharded: Collection[str]) -> dict[str, int]:
        """A replicated table has a second copy, which checkpoints are written from, unless they are incremental."""
        copies = 1 if self._is_incremental else 2
        return {
            name: size.bytes_a_rank(self._ranks) if name in sharded else copies * size.bytes_a_rank(1)
            for name, size in self._sizes.items()
        }

    def _peak_bytes(self, sharded: Collection[str]) -> float:
        held = sum(
            size.bytes_a_rank(self._ranks if name in sharded else 1) for name, size in self._sizes.items()
        )
        return _RANK_BYTES + sum(self._bytes_a_rank(sharded).values()) + _TABLE_HEADROOM * held

    def _tight_host(self, sharded: Collection[str]) -> HostMemory | None:
        """Return the first host on which the ranks may run out of memory with these tables sharded."""
        return next((own for own in self._hosts if own.ranks * self._peak_bytes(sharded) > own.limit), None)
