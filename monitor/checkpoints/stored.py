"""Reads a checkpoint of any format in one process, and of its tables only the rows that are asked for."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.distributed.table import slots_name, weights_name


class StoredCheckpoint:
    """A job's checkpoint, opened for reading. Any method may raise `DamagedCheckpoint`.

    What has been returned stays readable if the run prunes the checkpoint.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        manifest = checkpoint_format.read_manifest(folder)
        self.notes: Notes = manifest["notes"]
        self.shapes: dict[str, list[int]] = manifest["shapes"]
        """The shape of every array. A table has all of its rows here."""
        self.digest = str(manifest["checksums"])
        self._tables: dict[str, StoredTable] = {}
        prefix = weights_name("")
        self.table_names = [name.removeprefix(prefix) for name in self.shapes if name.startswith(prefix)]

    def dense(self, prefix: str = "") -> Arrays:
        """Return the arrays that are no tables and whose names have the prefix, memory-mapped."""
        tables = {own(name) for name in self.table_names for own in (weights_name, slots_name)}
        return self._mapped(name for name in self.shapes if name.startswith(prefix) and name not in tables)

    def table(self, name: str) -> "StoredTable":
        if name not in self._tables:
            self._tables[name] = StoredTable(*self._mapped([weights_name(name), slots_name(name)]).values())
        return self._tables[name]

    def is_in_shards(self, table: str) -> bool:
        return False

    def _mapped(self, names: Iterable[str]) -> Arrays:
        return {name: checkpoint_format.read_mapped(self._folder, name)[name] for name in names}


class StoredTable:
    """A table in a checkpoint. Rows may be asked for in any order, and more than once."""

    def __init__(self, weights: Array, slots: Array) -> None:
        self._weights, self._slots = weights, slots
        self.rows, self.dim = weights.shape

    def weights(self, rows: Array) -> Array:
        """Return the weights of the rows, in the shape (rows, dim)."""
        return self._weights.take(rows, 0)

    def read(self, rows: Array) -> Array:
        """Return the weights and slots of the rows, as `Table.write` takes them."""
        return np.concatenate([array.take(rows, 0) for array in (self._weights, *self._slots)], axis=1)
