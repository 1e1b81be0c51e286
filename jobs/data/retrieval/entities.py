"""A list of distinct users or items, with the row that each has its features from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.data.retrieval.stored import StoredEntities
from evenkeel.jobs.data.retrieval.tower_rows import StoredRows, TowerRows
from evenkeel.jobs.data.row_ids import NO_ID, DistinctIds, find_positions, read_ids, usable_keys
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.monitor.common.arrays import Array


@dataclass(frozen=True)
class Entities:
    """Each array has one value for each user or item."""

    ids: Array
    ages: Array
    """How many runs ago the user or item last appeared in a row."""
    is_trained: Array
    """Whether the user or item appears in a training row, of this run or an earlier one."""
    positives: Array
    """The number of this run's positive training rows in which the user or item appears."""
    parts: list[tuple[TowerRows, Array]]
    """Each source of features with the keys of its rows, in the order of `ids`."""

    @classmethod
    def of_rows(cls, rows: TowerRows, last: DistinctIds) -> "Entities":
        """Wrap what `find_last_rows` has found in rows that do not train, in the order of those rows."""
        order, size = np.argsort(last.keys), len(last.ids)
        zeros = np.zeros(size, np.uint16), np.zeros(size, bool), np.zeros(size, np.int64)
        return cls(last.ids[order], *zeros, [(rows, last.keys[order])])

    @classmethod
    def of_stored(cls, rows: StoredRows, stored: StoredEntities) -> "Entities":
        ids, ages, is_trained, positives = map(stored.column, ("id", "age", "is_trained", "positives"))
        return cls(ids, ages, is_trained, positives, [(rows, np.arange(len(stored)))])

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, mask: Array) -> "Entities":
        masks = np.split(mask, np.cumsum([len(keys) for _, keys in self.parts])[:-1])
        parts = [(rows, keys[own]) for (rows, keys), own in zip(self.parts, masks, strict=True)]
        return Entities(self.ids[mask], self.ages[mask], self.is_trained[mask], self.positives[mask], parts)

    def extended_by(self, others: "Entities") -> "Entities":
        """Append those of `others` that are new. An entity that is here already keeps its features and its age."""
        new = others.select(~np.isin(others.ids, self.ids))
        is_trained = self.is_trained | np.isin(self.ids, others.ids[others.is_trained])
        return Entities(
            np.append(self.ids, new.ids),
            np.append(self.ages, new.ages),
            np.append(is_trained, new.is_trained),
            np.append(self.positives, new.positives),
            [*self.parts, *new.parts],
        )

    def blocks(self, size: int, positions: range | None = None) -> Iterator[tuple[slice, TowerRows, Array]]:
        """Yield all entities, or those at `positions`, in blocks: their positions, their source and their keys."""
        positions, first = range(len(self)) if positions is None else positions, 0
        for rows, keys in self.parts:
            start, stop = max(positions.start, first), min(positions.stop, first + len(keys))
            for span in blocks(max(stop - start, 0), size):
                own = slice(start + span.start, start + span.stop)
                yield own, rows, keys[own.start - first : own.stop - first]
            first += len(keys)


def find_last_rows(
    rows: RowSet,
    layout: Layout,
    features: list[str],
    among: Array | None = None,
    without: Array | None = None,
) -> DistinctIds:
    """Return each item or user that `features` name, with its last usable row.

    `among` limits the search to some ids, and `without` ignores the rows with those keys. Both are sorted.
    """

    def read_blocks() -> Iterable[tuple[Array, Array]]:
        is_found = np.zeros(0 if among is None else len(among), bool)
        for keys in usable_keys(rows, layout, features):
            keys = keys if without is None else keys[find_positions(without, keys) < 0]
            ids = read_ids(rows, layout, features, keys)
            is_wanted = ids != NO_ID
            if among is not None:
                positions = find_positions(among, ids)
                is_wanted &= positions >= 0
                is_found[positions[is_wanted]] = True
            yield ids[is_wanted], keys[is_wanted]
            if among is not None and is_found.all():
                return

    return DistinctIds.collect(read_blocks())
