"""Turns a rank's rows into the arrays of fixed shape that a step runs on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.models.messages import Messages
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator

NO_KEYS = np.empty(0, np.int64)
_BLOCK_ROWS = 1 << 14
_RowsOrBatch = TypeVar("_RowsOrBatch", Rows, "Batch")


@dataclass(frozen=True, slots=True)
class Batch:
    """Labels and weights cover the rank's own rows. The other arrays may go on with extra rows, such as negatives."""

    keys: Array
    ids: Array
    numbers: Array
    labels: Array
    weights: Array
    context: Array
    """Float32 columns that only the model's objective reads."""

    @classmethod
    def from_rows(cls, rows: Rows, context: Array | None = None) -> "Batch":
        context = np.empty((len(rows), 0), np.float32) if context is None else context
        return cls(rows.keys, rows.ids, rows.numbers, rows.labels, rows.weights, context)

    def __len__(self) -> int:
        return len(self.labels)

    def rows_are_alike(self, count: int) -> bool:
        """Return whether the first `count` rows have the same features and label."""
        return all((array[:count] == array[0]).all() for array in (self.labels, self.ids, self.numbers))


@dataclass(frozen=True, slots=True)
class SplitBatch(Batch):
    """One rank's part of a step whose work the ranks divide. Only a NumPy pass runs it, so its shape is not fixed."""

    messages: Messages | None


class Batcher:
    """Builds batches of `capacity` rows. A model whose rows depend on each other overrides these methods."""

    def __init__(self, data: Dataset, capacity: int) -> None:
        self.data, self.capacity = data, capacity

    def batch(self, step: int, rows: Rows, quarantined: Array) -> Batch:
        """Return a batch that needs no other rank. `quarantined` holds the sorted keys that it must not read."""
        return self.isolated_batch(step, rows, rows[:0], self.capacity)

    def split_batch(self, step: int, rows: Rows, quarantined: Array, comm: Communicator) -> SplitBatch | None:
        """Return a cheaper form of `batch`, if there is one. Summed over the ranks, its gradients are the same.

        It is collective, also for a rank without rows.
        """
        return None

    def isolated_batch(self, step: int, rows: Rows, healthy: Rows, size: int) -> Batch:
        """Return a batch for diagnosis, which reads nothing but the suspect `rows` and the `healthy` ones."""
        return self.make_batch(step, pad_rows(rows, size, healthy))

    def isolated_batches(self, step: int, rows: Rows, healthy: Rows) -> Iterator[Batch]:
        """Yield an isolated batch for each role that `rows` can have in a step, such as that of a negative."""
        yield self.isolated_batch(step, rows, healthy, self.capacity)

    def extra_rows(self, step: int, rows: Rows, quarantined: Array, rank: int) -> Rows:
        """Return the rows from outside the step that its batch reads, and that this rank must diagnose."""
        return rows[:0]

    def make_batch(self, step: int, rows: Rows) -> Batch:
        """Turn padded rows into a batch. A subclass can change their weights or add context."""
        return Batch.from_rows(rows)


def pad_rows(rows: Rows, size: int, filler: Rows | None = None) -> Rows:
    """Pad `rows` to `size` with zero-weight copies of `filler`, or else of the rows themselves."""
    if len(rows) == size:
        return rows
    filler = filler if filler is not None and len(filler) else rows
    padding = filler[np.arange(size - len(rows)) % len(filler)]
    padding.weights[:] = 0
    return concat_rows(rows, padding)


def concat_rows(*parts: Rows) -> Rows:
    return Rows(*(np.concatenate([getattr(part, field) for part in parts]) for field in Rows.__slots__))


def training_blocks(data: Dataset) -> Iterator[Rows]:
    """Yield each usable training row once, in blocks."""
    split = data.order.split
    for start in range(0, split.kept, _BLOCK_ROWS):
        keys = split.kept_rows(np.arange(start, min(start + _BLOCK_ROWS, split.kept)))
        yield data.train.read(keys).without(data.train.masked_keys)


def with_dummy_features(rows: _RowsOrBatch) -> _RowsOrBatch:
    """Return a copy to compile a model on. Every feature is one, since the model may divide by it."""
    return replace(rows, ids=np.ones_like(rows.ids), numbers=np.ones_like(rows.numbers))
