"""The items that each user has seen: distinct pairs of ids, sorted on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.scratch import ArrayWriter, blocks
from evenkeel.jobs.data.cache.store import map_columns, write_columns
from evenkeel.jobs.data.row_ids import find_positions
from evenkeel.monitor.common.arrays import Array

_USERS, _ITEMS = "catalogue-seen-users.arrow", "catalogue-seen-items.arrow"
_PAIRS_PER_SORT = 1 << 21
_PAIR = np.dtype([("user", "<u8"), ("item", "<u8"), ("age", "<u2")])


class Pairs(NamedTuple):
    users: Array
    items: Array
    ages: Array
    """How many runs ago the pair last appeared in a row."""


class SeenItems:
    def __init__(self, folder: Path) -> None:
        self._users, self._ends = (column.to_numpy() for column in map_columns(folder / _USERS).columns)
        self._items, self._ages = (column.to_numpy() for column in map_columns(folder / _ITEMS).columns)

    def __len__(self) -> int:
        return len(self._items)

    def of(self, users: Array) -> tuple[Array, Array]:
        """Return all pairs of these users, in their order: the user's position in `users`, and the item's id."""
        found = find_positions(self._users, users)
        starts, ends = np.zeros((2, len(users)), np.int64)
        starts[found > 0], ends[found >= 0] = self._ends[found[found > 0] - 1], self._ends[found[found >= 0]]
        counts = ends - starts
        owners = np.repeat(np.arange(len(users)), counts)
        return owners, self._items[np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]]

    def blocks(self) -> Iterator[Pairs]:
        for span in blocks(len(self)):
            owners = np.searchsorted(self._ends, np.arange(span.start, span.stop), "right")
            yield Pairs(self._users[owners], self._items[span], self._ages[span])


def write_seen(folder: Path, pairs: Iterable[Pairs], at_most: int) -> None:
    """Store each distinct pair with its least age. `at_most` bounds the number of pairs. Memory stays flat."""
    users, ends = ArrayWriter(folder, np.uint64), ArrayWriter(folder, np.int64)
    items, ages = ArrayWriter(folder, np.uint64), ArrayWriter(folder, np.uint16)
    for path in _partition_by_user(folder, pairs, 1 + at_most // _PAIRS_PER_SORT):
        own = _distinct(np.fromfile(path, _PAIR))
        path.unlink()
        distinct, counts = np.unique(own["user"], return_counts=True)
        users.append(distinct)
        ends.append(items.size + np.cumsum(counts))
        items.append(own["item"])
        ages.append(own["age"])
    write_columns(folder / _USERS, {"user": pa.array(users.finish()), "end": pa.array(ends.finish())})
    write_columns(folder / _ITEMS, {"item": pa.array(items.finish()), "age": pa.array(ages.finish())})


def _partition_by_user(folder: Path, pairs: Iterable[Pairs], count: int) -> list[Path]:
    """Write the pairs to files of rising user ids. Ids are hashes, so the files come out about equally large."""
    paths = [folder / f"unsorted-{number}" for number in range(count)]
    bounds = np.array([(number << 64) // count for number in range(1, count)], np.uint64)
    for block in pairs:
        own = np.empty(len(block.users), _PAIR)
        own["user"], own["item"], own["age"] = block
        own = _distinct(own)
        for path, piece in zip(paths, np.split(own, np.searchsorted(own["user"], bounds)), strict=True):
            if len(piece):
                with path.open("ab") as file:
                    file.write(piece.tobytes())
    return list(filter(Path.exists, paths))


def _distinct(pairs: Array) -> Array:
    pairs = pairs[np.lexsort((pairs["age"], pairs["item"], pairs["user"]))]
    is_first = np.ones(len(pairs), bool)
    is_first[1:] = (pairs["user"][1:] != pairs["user"][:-1]) | (pairs["item"][1:] != pairs["item"][:-1])
    return pairs[is_first]
