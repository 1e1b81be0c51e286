"""Finds the items with the highest dot products, by an exact search of them all."""

from typing import NamedTuple, Protocol

import numpy as np

from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.metrics.ranking_kernels import keep_best
from evenkeel.monitor.common.arrays import Array

NO_ITEM = -1
# A block of scores of this size stays in the processor's cache.
_USERS_AT_ONCE, _ITEMS_AT_ONCE = 256, 1024


class Excluded(NamedTuple):
    """Pairs of a user's and an item's position, sorted by user."""

    users: Array
    items: Array

    def of(self, users: Array) -> "Excluded":
        """Return the pairs of these sorted users, with each user renumbered by its position in `users`."""
        is_kept = np.isin(self.users, users)
        return Excluded(np.searchsorted(users, self.users[is_kept]), self.items[is_kept])


NONE_EXCLUDED = Excluded(np.empty(0, np.int64), np.empty(0, np.int64))


class Search(Protocol):
    def top_k(self, users: Array, k: int, excluded: Excluded = NONE_EXCLUDED) -> tuple[Array, Array]:
        """Return each user's best items and their scores, highest first. `NO_ITEM` fills a row that has too few.

        `k` is at most the number of items. In a tie the earlier item comes first.
        """


class ExactSearch:
    def __init__(self, vectors: Array) -> None:
        self._vectors = vectors

    def top_k(self, users: Array, k: int, excluded: Excluded = NONE_EXCLUDED) -> tuple[Array, Array]:
        positions, scores = np.full((len(users), k), NO_ITEM), np.full((len(users), k), -np.inf, np.float32)
        for span in blocks(len(users), _USERS_AT_ONCE):
            own = slice(*np.searchsorted(excluded.users, [span.start, span.stop]))
            by_item = np.argsort(excluded.items[own])
            owners, hidden = excluded.users[own][by_item] - span.start, excluded.items[own][by_item]
            for items in blocks(len(self._vectors), _ITEMS_AT_ONCE * _USERS_AT_ONCE // len(users[span])):
                block = users[span] @ self._vectors[items].T
                pairs = slice(*np.searchsorted(hidden, [items.start, items.stop]))
                block[owners[pairs], hidden[pairs] - items.start] = -np.inf
                keep_best(block, items.start, scores[span], positions[span])
        return sort_best(positions, scores)


def sort_best(positions: Array, scores: Array) -> tuple[Array, Array]:
    order = np.lexsort((positions, -scores))
    return np.take_along_axis(positions, order, 1), np.take_along_axis(scores, order, 1)
