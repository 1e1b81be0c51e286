"""Finds an id that one file writes as `007` and another as `7`, as after a trip through a spreadsheet."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.jobs.data.parsing import strip_leading_zeros
from evenkeel.monitor.common.errors import InputError


def check_consistent(id_columns: Sequence[tuple[CachedFile, Column]]) -> None:
    """Raise `InputError` if files disagree on an id's leading zeros. A file with both forms shows that they differ."""
    if len(id_columns) < 2:
        return
    padded = [_find_padded_ids(file, column) for file, column in id_columns]
    if not any(map(len, padded)):
        return
    written = pc.unique(pa.chunked_array(padded))
    stripped = strip_leading_zeros(written)
    unpadded = [_find_ids(file, column, stripped) for file, column in id_columns]
    if any(len(padded_ids) and len(found) for padded_ids, found in zip(padded, unpadded, strict=True)):
        return
    for (file, column), found in zip(id_columns, unpadded, strict=True):
        if len(found):
            long = written[pc.index(stripped, found[0]).as_py()]
            other = next(f for (f, _), ids in zip(id_columns, padded, strict=True) if long in ids)
            raise InputError(
                f"{column.name} is {found[0]} in {file.path}, and {long} in {other.path}. "
                "Set data.leading_zeros to `ignore` if those are one id, or to `keep` if they are two."
            )


def _find_padded_ids(file: CachedFile, column: Column) -> pa.Array:
    found = []
    for part in file.parts():
        ids = part.dictionary(column)
        ids = ids.filter(pc.starts_with(ids, "0"))
        found.append(ids.filter(pc.match_substring_regex(ids, r"^0\d+$")))
    return pc.unique(pa.chunked_array(found, pa.string()))


def _find_ids(file: CachedFile, column: Column, sought: pa.Array) -> pa.Array:
    ids = pa.chunked_array([part.dictionary(column) for part in file.parts()], pa.string())
    return ids.filter(pc.is_in(ids, sought))
