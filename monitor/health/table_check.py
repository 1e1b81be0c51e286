"""Finds the rows of embedding tables that hold bad values, and names them.

A sharded row has no copy on another rank to be compared with, so it is compared with the checksum of its last update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table, row_checksums
from evenkeel.monitor.health.faults import Fault


class _Damage(NamedTuple):
    is_nonfinite: bool
    place: str
    """The first such row, in words."""
    rows: int


def table_fault(tables: Sequence[Table], comm: Communicator) -> Fault | None:
    """Read every row, and return the fault if one is not finite or has changed since its update. Collective."""
    if not tables:
        return None
    by_rank = comm.all_gather_object([damage for table in tables for damage in _find_damage(table)])
    for is_nonfinite in (True, False):
        found = [
            (rank, own) for rank, all_own in enumerate(by_rank) for own in all_own if own[0] == is_nonfinite
        ]
        if not found:
            continue
        rank, first = found[0]
        others = sum(own.rows for own_rank, own in found if own_rank == rank) - 1
        place = f"{first.place}, and in {counted(others, 'other row')}" if others else first.place
        problem = "are not finite" if is_nonfinite else "changed between two updates"
        return Fault(
            kind="broken_weights",
            tensor="weights",
            what=f"holds values that {problem} in {place}",
            ranks=tuple(dict.fromkeys(rank for rank, _ in found)),
            detector=None if is_nonfinite else "drift",
        )
    return None


def _find_damage(table: Table) -> list[_Damage]:
    """Return the damage of each kind. The rows are marked as touched, so that a rollback restores them."""
    firsts: dict[bool, int] = {}
    counts = {True: 0, False: 0}
    for block in table.blocks():
        values = table.read(block)
        kinds = {}
        if not (is_finite := np.isfinite(values)).all():
            kinds[True] = ~is_finite.all(axis=1)
        if table.updates_checksums:
            kinds[False] = row_checksums(values) != table.checksums[block]
        for kind, is_damaged in kinds.items():
            if count := int(np.count_nonzero(is_damaged)):
                table.touched[block] |= is_damaged
                firsts.setdefault(kind, block.start + int(is_damaged.argmax()))
                counts[kind] += count
    return [
        _Damage(kind, _describe_row(table, local_row), counts[kind]) for kind, local_row in firsts.items()
    ]


def _describe_row(table: Table, local_row: int) -> str:
    row = int(table.placement.to_global(np.array(local_row)))
    name = table.id_of(row) if table.id_of else None
    return f"row {row} of the table {table.name}" + ("" if name is None else f" (id {name!r})")
