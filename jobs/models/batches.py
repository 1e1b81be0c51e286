"""From a rank's rows to the arrays of fixed shape that a step runs on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Rows
from evenkeel.monitor.common.arrays import Array

NO_KEYS = np.empty(0, np.int64)


@dataclass(frozen=True, slots=True)
class Batch:
    """Labels and weights are those of the rank's own rows. In the other arrays, rows that those need may follow."""

    keys: Array
    ids: Array
    numbers: Array
    labels: Array
    weights: Array
    context: Array
    """Float32 columns that only the model's objective knows."""

    @classmethod
    def of(cls, rows: Rows, context: Array | None = None) -> "Batch":
        context = np.empty((len(rows), 0), np.float32) if context is None else context
        return cls(rows.keys, rows.ids, rows.numbers, rows.labels, rows.weights, context)

    def __len__(self) -> int:
        return len(self.labels)

    def rows_are_alike(self, count: int) -> bool:
        """Whether the first `count` rows have the same features and label."""
        return all((own[:count] == own[0]).all() for own in (self.labels, self.ids, self.numbers))

    def harmless(self) -> "Batch":
        """Of the same shapes, to compile a model on."""
        return replace(self, ids=np.ones_like(self.ids), numbers=np.ones_like(self.numbers))


class Batcher:
    """For rows that do not depend on each other. `left_out` holds the sorted keys of quarantined rows."""

    def __init__(self, data: Dataset, capacity: int) -> None:
        self.data, self.capacity = data, capacity

    def batch(self, step: int, rows: Rows, left_out: Array) -> Batch:
        """A step as the run takes it."""
        return self.trial(step, rows, rows[:0], self.capacity)

    def trial(self, step: int, rows: Rows, beside: Rows, size: int) -> Batch:
        """For diagnosis: a batch that reads nothing but `rows` and the healthy rows `beside`."""
        return self.completed(step, padded(rows, size, beside))

    def trials(self, step: int, rows: Rows, beside: Rows) -> Iterator[Batch]:
        """Enough of those to show any harm that `rows` can do in a step."""
        yield self.trial(step, rows, beside, self.capacity)

    def borrowed(self, step: int, rows: Rows, left_out: Array, rank: int) -> Rows:
        """The rows from outside the step that its batch reads, and that this rank answers for."""
        return rows[:0]

    def completed(self, step: int, rows: Rows) -> Batch:
        return Batch.of(rows)


def padded(rows: Rows, capacity: int, beside: Rows | None = None) -> Rows:
    """Shapes are fixed, so a short batch is filled with copies at weight zero: of `beside`, or of itself."""
    if len(rows) == capacity:
        return rows
    filler = beside if beside is not None and len(beside) else rows
    filler = filler[np.arange(capacity - len(rows)) % len(filler)]
    filler.weights[:] = 0
    return chained(rows, filler)


def chained(*parts: Rows) -> Rows:
    return Rows(*(np.concatenate([getattr(part, field) for part in parts]) for field in Rows.__slots__))
