"""What the retrieval metrics rank: the items that `recommend` would rank, and the seen items that it filters out."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np

from evenkeel.jobs.data.dataset import Dataset, ValidationSet
from evenkeel.jobs.data.retrieval.entities import Entities
from evenkeel.jobs.data.retrieval.log import InteractionLog
from evenkeel.jobs.data.retrieval.seen import SeenItems
from evenkeel.jobs.spec.models import DssmSpec, ModelSpec
from evenkeel.monitor.common.arrays import Array


class Candidates(Protocol):
    def items(self) -> Entities: ...

    def seen(self, validation: ValidationSet) -> SeenItems:
        """Return the items that each user of this set has seen, which are not ranked for that user."""


def ranked_items(spec: DssmSpec, items: Entities) -> Entities:
    """Return the items that are ranked.

    Of all new items, a log shows only those that someone chose. If they look alike to the model, ranking them would
    let it hit each of them by putting any new item first.
    """
    return items if spec.ranks_new_items else items.select(items.is_trained)


class TrainingCandidates:
    """The candidates of a run that is training. Nothing is read unless a metric asks."""

    def __init__(self, spec: ModelSpec, data: Dataset) -> None:
        self._spec, self._data = spec, data
        self.quarantined: Callable[[], Array] = lambda: np.empty(0, np.int64)
        """Returns the sorted keys of the rows that recovery has quarantined or excluded so far."""
        self._items: tuple[Array, Entities] | None = None
        self._seen: dict[bool, SeenItems] = {}

    def items(self) -> Entities:
        keys = self.quarantined()
        if not (self._items and np.array_equal(self._items[0], keys)):
            self._items = keys, ranked_items(self._log.spec, self._log.entities("item", keys))
        return self._items[1]

    def seen(self, validation: ValidationSet) -> SeenItems:
        # The held-out rows must not hide their own items.
        with_held_out = any(validation.rows is rows for rows in self._log.sets)
        if with_held_out not in self._seen:
            self._seen[with_held_out] = self._log.seen(with_held_out=with_held_out)
        return self._seen[with_held_out]

    @cached_property
    def _log(self) -> InteractionLog:
        assert isinstance(self._spec, DssmSpec)
        return InteractionLog.of(self._spec, self._data)
