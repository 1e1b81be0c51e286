"""From each part's own dictionary to rows of a vocabulary or a side table."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.store import digest
from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.preprocessing.farmhash import fingerprint64
from evenkeel.jobs.data.preprocessing.id_sets import IdIndex
from evenkeel.monitor.common.arrays import Array

_LEAST_IDS_A_LOOK_UP = 1 << 17
_SCHEMA = pa.schema({"row": pa.int32()})


class Lookup(NamedTuple):
    rows: Callable[[pa.Array], Array]
    cost: int = 0
    """What each call costs beforehand, in ids. Small parts share a call."""


def vocabulary_lookup(known: pa.Array, first: int, absent: int) -> Lookup:
    """The id at position n maps to `first` + n, and any other to `absent`."""
    finder = IdIndex(known)

    def rows(ids: pa.Array) -> Array:
        found = finder.find(ids)
        return np.where(found < 0, absent, first + found)

    return Lookup(rows, finder.cost)


def hash_lookup(buckets: int, first: int, absent: int) -> Lookup:
    def rows(ids: pa.Array) -> Array:
        hashes = (fingerprint64(ids) % np.uint64(buckets)).astype(np.int32)
        return np.where(to_mask(ids.is_valid()), first + hashes, absent)

    return Lookup(rows)


class Remaps:
    """One memory-mapped file for each table and purpose, with one array for each part."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mapped: dict[tuple[str, str | int], list[Array]] = {}

    def write(self, table: Table, purpose: str | int, column: Column, look_up: Lookup) -> None:
        with (
            pa.OSFile(str(self._path(table, purpose)), "wb") as file,
            pa.ipc.new_file(file, _SCHEMA) as writer,
        ):
            for group in _grouped([part.dictionary(column) for part in table.parts], look_up.cost):
                rows = pa.array(look_up.rows(pa.concat_arrays(group)), pa.int32())
                for dictionary in group:
                    writer.write_batch(pa.record_batch([rows[: len(dictionary)]], schema=_SCHEMA))
                    rows = rows[len(dictionary) :]

    def of(self, table: Table, purpose: str | int) -> list[Array]:
        """`purpose` is a feature's name, or the number of a join."""
        if (table.name, purpose) not in self._mapped:
            with pa.memory_map(str(self._path(table, purpose))) as file:
                reader = pa.ipc.open_file(file)
                arrays = [reader.get_batch(n)[0].to_numpy() for n in range(reader.num_record_batches)]
            self._mapped[table.name, purpose] = arrays
        return self._mapped[table.name, purpose]

    def _path(self, table: Table, purpose: str | int) -> Path:
        return self._folder / f"remap-{digest([table.name, purpose])}.arrow"


def _grouped(dictionaries: list[pa.Array], least: int) -> Iterator[list[pa.Array]]:
    group, size = [], 0
    for dictionary in dictionaries:
        group.append(dictionary)
        size += len(dictionary)
        if size >= max(2 * least, _LEAST_IDS_A_LOOK_UP):
            yield group
            group, size = [], 0
    if group:
        yield group
