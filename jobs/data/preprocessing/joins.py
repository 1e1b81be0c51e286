"""Joins rows to their side tables, and counts the rows that have no match."""

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.data.preprocessing.id_sets import IdIndex
from evenkeel.jobs.data.preprocessing.remaps import Remaps, vocabulary_lookup
from evenkeel.jobs.data.preprocessing.statistics import RowCounts
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted

NO_MATCH = -1


def write_joins(tables: Tables, remaps: Remaps) -> list[str]:
    """Write the side table row of each key, and return remarks on duplicate keys."""
    remarks = []
    for number, (side, key) in enumerate(zip(tables.side_tables, tables.keys, strict=True)):
        ids = pa.concat_arrays([part.dictionary(key).take(part.values(key)) for part in side.parts])
        index = IdIndex(ids)
        firsts = index.find(ids)
        repeated = np.flatnonzero((firsts != np.arange(len(ids))) & np.asarray(ids.is_valid()))
        if len(repeated):
            part, row = side.find(int(repeated[0]))
            remarks.append(
                f"{side.parts[part].place(row)}: {key.name} {ids[repeated[0]]} has a row already. "
                f"Only the first row of a key is joined, which ignores {counted(len(repeated), 'row')}."
            )
        for table in tables.labelled:
            remaps.write(table, number, key, vocabulary_lookup(index, 0, NO_MATCH))
    return remarks


def count_joined_rows(
    tables: Tables, number: int, remaps: Remaps, row_counts: RowCounts
) -> tuple[Array, list[str]]:
    """Return how many training rows join each row of a side table, and a remark on those that join none."""
    side, key = tables.side_tables[number], tables.keys[number]
    counts, first = np.zeros(side.rows + 1, np.int64), ""
    for (part, used), remap in zip(row_counts(), remaps.of(tables.train, number), strict=True):
        side_rows = remap[part.values(key)]
        np.add.at(counts, side_rows[used > 0], 1)
        if counts[NO_MATCH] and not first:
            row = int(np.argmax((side_rows == NO_MATCH) & (used > 0)))
            first = f"{key.name} {part.cell(key, row) or '(empty)'} in {part.place(row)}"
    if not counts[:NO_MATCH].any():
        raise InputError(
            f"No {key.name} of the training rows has a row in {side.files[0].path}. The first is {first}."
        )
    remark = f"{side.files[0].path} has no row for {counted(int(counts[NO_MATCH]), 'training row')}, such as {first}."
    return counts[:NO_MATCH], [remark] if first else []
