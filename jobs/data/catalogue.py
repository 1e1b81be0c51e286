"""The distinct items of a log, and each user's negative rows. Rows with the same item features are one item."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache.store import map_columns, write_columns
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.monitor.common.arrays import Array

_BLOCK_ROWS = 1 << 14
_COLUMNS = "columns.arrow"


class Cells(Protocol):
    @property
    def ids(self) -> Array: ...

    @property
    def numbers(self) -> Array: ...


def identities(rows: Cells, layout: Layout, names: Sequence[str]) -> Array:
    """A 64-bit hash of these features of each row."""
    hashes = np.zeros(len(rows.ids), np.uint64)
    for name in names:
        cells = (rows.ids if layout.features[name].has_ids else rows.numbers)[:, layout.columns[name]]
        # Adding zero makes -0.0 and 0.0 alike.
        bits = (cells + 0).view(np.uint32).astype(np.uint64)
        hashes += bits @ _multipliers(name, bits.shape[1])
    return hashes


@cache
def _multipliers(name: str, width: int) -> Array:
    return hash_integers(np.arange(width), xxhash.xxh32_intdigest(name.encode())) | np.uint64(1)


def blocks_of(rows: RowSet, size: int, keys: Callable[[Array], Array] = lambda keys: keys) -> Iterator[Rows]:
    """The usable ones among `size` rows, whose keys follow from their positions."""
    for start in range(0, size, _BLOCK_ROWS):
        yield rows.read(keys(np.arange(start, min(start + _BLOCK_ROWS, size)))).without(rows.set_aside)


@dataclass(frozen=True)
class Catalogue:
    """Sorted by identity. Memory grows with the items, and not with the rows."""

    identities: Array
    keys: Array
    """The first row that holds each."""
    counts: Array
    """How many rows count for each."""

    @classmethod
    def of(cls, data: Dataset, names: Sequence[str]) -> "Catalogue":
        """Of the training files. Rows that are held out bring their items, but count for none."""

        def columns() -> dict[str, Array]:
            split, held = data.order.split, data.validation.get("validation")
            found = cls.among(blocks_of(data.train, split.kept, split.kept_rows), data.layout, names)
            if held and "validation" not in data.tables.sets:
                more = cls.among(blocks_of(held.rows, held.size, held.keys), data.layout, names)
                found = cls._merged([found, cls(more.identities, more.keys, 0 * more.counts)])
            return {"identities": found.identities, "keys": found.keys, "counts": found.counts}

        return cls(**_cached(data, ["catalogue", *names], columns))

    @classmethod
    def among(cls, blocks: Iterator[Rows], layout: Layout, names: Sequence[str]) -> "Catalogue":
        parts = [cls(np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int64))]
        for rows in blocks:
            parts.append(cls(identities(rows, layout, names), rows.keys, np.ones(len(rows), np.int64)))
            if (len(parts) - 1) * _BLOCK_ROWS > len(parts[0].keys):
                parts = [cls._merged(parts)]
        return cls._merged(parts)

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    def counts_of(self, items: Array) -> Array:
        positions = np.minimum(np.searchsorted(self.identities, items), len(self.keys) - 1)
        return np.where(self.identities[positions] == items, self.counts[positions], 0)

    @classmethod
    def _merged(cls, parts: list["Catalogue"]) -> "Catalogue":
        every = np.concatenate([part.identities for part in parts])
        distinct, firsts, positions = np.unique(every, return_index=True, return_inverse=True)
        counts = np.bincount(positions, np.concatenate([part.counts for part in parts])).astype(np.int64)
        return cls(distinct, np.concatenate([part.keys for part in parts])[firsts], counts)


@dataclass(frozen=True)
class NegativeRows:
    """The training rows whose label is 0, sorted by user. Listing them takes 40 bytes for each, once."""

    users: Array
    keys: Array

    @classmethod
    def of(cls, data: Dataset, names: Sequence[str]) -> "NegativeRows":
        def columns() -> dict[str, Array]:
            split, users, keys = data.order.split, [], []
            for rows in blocks_of(data.train, split.kept, split.kept_rows):
                negative = rows[rows.labels == 0]
                users.append(identities(negative, data.layout, names))
                keys.append(negative.keys)
            order = np.argsort(np.concatenate(users), kind="stable")
            return {"users": np.concatenate(users)[order], "keys": np.concatenate(keys)[order]}

        return cls(**_cached(data, ["negative rows", *names], columns))

    def spans(self, users: Array) -> tuple[Array, Array]:
        """Where each user's rows begin, and how many there are."""
        first = np.searchsorted(self.users, users)
        return first, np.searchsorted(self.users, users, side="right") - first


def _cached(data: Dataset, key: list[str], columns: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    def write(folder: Path) -> dict[str, Any]:
        write_columns(folder / _COLUMNS, {name: pa.array(values) for name, values in columns().items()})
        return {}

    batch = map_columns(data.derived(key, write) / _COLUMNS)
    return {name: batch[name].to_numpy() for name in batch.schema.names}
