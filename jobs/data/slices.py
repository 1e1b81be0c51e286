"""Divides a validation set's rows into the slices of `data.slices`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.tables import slice_column
from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import UNKNOWN_ROW, Layout, Rows
from evenkeel.jobs.data.parsing import canonicalize_ids
from evenkeel.jobs.data.row_ids import read_column
from evenkeel.jobs.spec.data import Slice
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import EMPTY_CELL, printable

_OTHER = "(other)"
_SAMPLED_ROWS, _MAX_CHARACTERS = 1 << 18, 100


class Slices:
    """The values of a column are chosen from a fixed sample of the whole set, so all ranks have the same slices."""

    def __init__(self, specs: Sequence[Slice], layout: Layout, validation: ValidationSet) -> None:
        self._layout, self._rows = layout, validation.rows
        self._unseen = list(dict.fromkeys(own.unseen for own in specs if own.unseen))
        self._values: dict[str, list[str]] = {}
        self.names = [f"{state}_{name}" for name in self._unseen for state in ("seen", "unseen")]
        self.absent: list[str] = []
        """The columns that the set's files lack."""
        max_values = {own.column: own.max_values for own in specs if own.column}
        sampled = min(validation.size, _SAMPLED_ROWS) if max_values else 0
        positions = np.unique(np.linspace(0, validation.size - 1, sampled).round().astype(np.int64))
        for column, most in max_values.items():
            cells = self._read(column, validation.keys(positions))
            if cells is None:
                self.absent.append(column)
                continue
            counts = Counter(cells.to_pylist())
            self._values[column] = sorted(counts, key=lambda value: (-counts[value], value))[:most]
            has_others = len(counts) > most or len(positions) < validation.size
            self.names += [f"{column}={value}" for value in self._values[column]]
            self.names += [f"{column}={_OTHER}"] if has_others else []

    def masks(self, rows: Rows) -> dict[str, Array]:
        """Return which of the rows belong to each slice."""
        masks: dict[str, Array] = {}
        for name in self._unseen:
            is_unseen = rows.cells(self._layout, name)[:, 0] == UNKNOWN_ROW
            masks |= {f"seen_{name}": ~is_unseen, f"unseen_{name}": is_unseen}
        for column, values in self._values.items():
            numbers = pc.index_in(self._read(column, rows.keys), pa.array(values)).fill_null(-1).to_numpy()
            masks[f"{column}={_OTHER}"] = numbers < 0
            masks |= {f"{column}={value}": numbers == number for number, value in enumerate(values)}
        return masks

    def _read(self, name: str, keys: Array) -> pa.Array | None:
        """Return the cells as canonical ids, so that `7` in one file and `7.0` in another are one slice."""
        column = slice_column(name)
        for table, table_rows in self._rows.joined_rows(keys):
            if table.parts[0].has(column):
                cells = read_column(table, column, table_rows).fill_null("").dictionary_encode()
                names = canonicalize_ids(cells.dictionary, strip_zeros=False, has_usual_words=False)[0]
                shown = [_shorten(own) if own else EMPTY_CELL for own in names.to_pylist()]
                return pa.array(shown, pa.string()).take(cells.indices)
        return None


def _shorten(value: str) -> str:
    return printable(" ".join(value.split()))[:_MAX_CHARACTERS]
