"""Checks the rows of a table: that they are finite, and that only updates have changed them.

A sharded row has no copy on another rank to be compared with, so it is compared with its checksum.
"""

from dataclasses import dataclass

import numpy as np
import xxhash

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.distributed.table import Table, row_checksums


@dataclass(frozen=True)
class TableRows:
    """A copy of some of a rank's rows, with the checksum of each, where it is known."""

    local_rows: Array
    values: Array
    checksums: Array
    is_known: Array

    @classmethod
    def of(cls, table: Table, local_rows: Array) -> "TableRows":
        return cls(local_rows, table.read(local_rows), *table.known_checksums(local_rows))


class TableCheck:
    """What one rank has found in the rows that it was given."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.nonfinite: list[Array] = []
        """The local rows that hold NaN or infinity."""
        self.altered: list[Array] = []
        """The local rows that do not match their checksums."""
        self._digest = xxhash.xxh3_128()

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, rows: TableRows) -> Array:
        """Check more rows, and return the checksums of their present values."""
        checksums, is_finite = row_checksums(rows.values), np.isfinite(rows.values)
        if not is_finite.all():
            self.nonfinite.append(rows.local_rows[~is_finite.all(axis=1)])
        if len(altered := rows.local_rows[rows.is_known & (checksums != rows.checksums)]):
            self.altered.append(altered)
        self._digest.update(checksums.data)
        return checksums

    def describe(self, local_rows: list[Array]) -> str:
        """Name the table and the first of the rows, and count the others."""
        row = int(self.table.placement.to_global(np.array(min(own.min() for own in local_rows))))
        name, others = self.table.id_of(row), sum(map(len, local_rows)) - 1
        place = f"row {row} of the table {self.table.name}" + ("" if name is None else f" (id {name!r})")
        return f"{place}, and in {counted(others, 'other row')}" if others else place


def check_table(table: Table) -> TableCheck:
    """Check all of this rank's rows."""
    check = TableCheck(table)
    for block in table.blocks():
        check.add(
            TableRows(np.arange(block.start, block.stop), table.read(block), *table.known_checksums(block))
        )
    return check
