"""Maps each part's own dictionary of ids to rows of an embedding table or a side table."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.store import digest
from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.farmhash import fingerprint64
from evenkeel.jobs.data.preprocessing.id_sets import IdIndex
from evenkeel.monitor.common.arrays import Array

# Small parts are looked up together, to spread the fixed cost of a call.
_MIN_IDS_PER_LOOKUP = 1 << 17
_SCHEMA = pa.schema({"row": pa.int32()})


# Gives the row of each id.
Lookup = Callable[[pa.Array], Array]


def vocabulary_lookup(index: IdIndex, first: int, absent: int) -> Lookup:
    """Return a lookup that maps the id at position n to `first` + n, and any other id to `absent`."""

    def rows(ids: pa.Array) -> Array:
        found = index.find(ids)
        return np.where(found < 0, absent, first + found)

    return rows


def hash_lookup(buckets: int, first: int, absent: int) -> Lookup:
    def rows(ids: pa.Array) -> Array:
        hashes = (fingerprint64(ids) % np.uint64(buckets)).astype(np.int32)
        return np.where(to_mask(ids.is_valid()), first + hashes, absent)

    return rows


class Remaps:
    """One memory-mapped file for each table and purpose, with one array for each part."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mapped: dict[tuple[str, str | int], list[Array]] = {}

    def write(self, table: Table, purpose: str | int, column: Column, lookup: Lookup) -> None:
        path = str(self._path(table, purpose))
        with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
            for group in _batch_dictionaries([part.dictionary(column) for part in table.parts]):
                rows = pa.array(lookup(pa.concat_arrays(group)), pa.int32())
                for dictionary in group:
                    writer.write_batch(pa.record_batch([rows[: len(dictionary)]], schema=_SCHEMA))
                    rows = rows[len(dictionary) :]

    def of(self, table: Table, purpose: str | int) -> list[Array]:
        """Return the mapping of each part. `purpose` is a feature's name, or the number of a join."""
        if (table.name, purpose) not in self._mapped:
            with pa.memory_map(str(self._path(table, purpose))) as file:
                reader = pa.ipc.open_file(file)
                arrays = [reader.get_batch(n)[0].to_numpy() for n in range(reader.num_record_batches)]
            self._mapped[table.name, purpose] = arrays
        return self._mapped[table.name, purpose]

    def _path(self, table: Table, purpose: str | int) -> Path:
        return self._folder / f"remap-{digest([table.name, purpose])}.arrow"


def _batch_dictionaries(dictionaries: list[pa.Array]) -> Iterator[list[pa.Array]]:
    group, size = [], 0
    for dictionary in dictionaries:
        group.append(dictionary)
        size += len(dictionary)
        if size >= _MIN_IDS_PER_LOOKUP:
            yield group
            group, size = [], 0
    if group:
        yield group
