"""A sample of a table's rows, whose cells can be read as each kind of column."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.cell_rules import CellRules
from evenkeel.jobs.data.cache.cell_types import UnreadableColumn
from evenkeel.jobs.data.cache.cells import ListTooLong, convert_column, convert_weighted_ids
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.monitor.common.arrays import Array

MAX_CLASSES = 30

_MAX_BAD_SHARE = 0.005
_MAX_SUMMED_WEIGHT = 10


@dataclass(frozen=True, eq=False)
class ColumnSample:
    name: str
    cells: pa.Array
    number_format: NumberFormat
    rules: CellRules = field(default_factory=CellRules)
    read_from: dict[str, str] = field(default_factory=dict)
    """The options of a feature that say where its cells are, if not in the column of its name."""
    is_number: bool = False
    """Whether the format says that the cells are measurements, whatever they look like."""

    def take(self, rows: Array) -> "ColumnSample":
        return replace(self, cells=self.cells.take(rows))

    def read_as(self, kind: Any, **options: Any) -> pa.Array | None:
        """Convert the cells as a run would, or return None if more than a few do not fit this kind."""
        column = Column(self.name, kind, **options)
        try:
            values, bad = convert_column({self.name: self.cells}, column, self.number_format, self.rules)
        except (pa.ArrowException, ListTooLong, UnreadableColumn):
            return None
        rows = np.unique(np.concatenate([np.empty(0), *(error.rows for error in bad)]))
        return values if len(rows) <= _MAX_BAD_SHARE * len(self.cells) else None

    def read_numbers(self, kind: str, **options: Any) -> Array | None:
        """Return each row's number, with NaN for a missing one, or None if the column holds no numbers."""
        values = self.read_as(kind, **options)
        if values is None or np.isnan(numbers := np.asarray(values.to_numpy())).all():
            return None
        return numbers

    @cached_property
    def numbers(self) -> Array | None:
        return self.read_numbers("number")

    @cached_property
    def weights(self) -> Array:
        """The weights of a map column, in the order of the ids that `read_as` gives."""
        raw, column = {self.name: self.cells}, Column(self.name, "ids")
        return np.asarray(convert_weighted_ids(raw, column, self.number_format, self.rules)[1].flatten())

    @property
    def has_small_weights(self) -> bool:
        """Whether embeddings can be summed by a map's weights without leaving their range."""
        return bool(np.abs(self.weights).max(initial=0) <= _MAX_SUMMED_WEIGHT)

    @cached_property
    def _read_ids(self) -> pa.DictionaryArray | None:
        return self.read_as("id")

    @property
    def reads_as_ids(self) -> bool:
        """Whether a run takes the cells for ids. It does not take lists, or floats such as `1.0e+00`."""
        return self._read_ids is not None

    @cached_property
    def _ids(self) -> pa.DictionaryArray | None:
        if self._read_ids is not None:
            return pc.dictionary_encode(self._read_ids.dictionary_decode())
        if self.numbers is None:
            return None
        return pc.dictionary_encode(pa.array(self.numbers, from_pandas=True).cast(pa.string()))

    @cached_property
    def codes(self) -> Array:
        """Each row's id as its position in `ids` plus one, and 0 for a missing id."""
        if self._ids is None:
            return np.zeros(len(self.cells), np.int64)
        return np.asarray(self._ids.indices.fill_null(-1).to_numpy(), np.int64) + 1

    @cached_property
    def ids(self) -> Counter[str]:
        """How often each value occurs. It is empty if the cells are not single values."""
        names = [] if self._ids is None else self._ids.dictionary.to_pylist()
        return Counter(dict(zip(names, np.bincount(self.codes)[1:].tolist(), strict=True)))

    @cached_property
    def is_whole(self) -> bool:
        return self.numbers is not None and not (self.numbers % 1 > 0).any()

    @cached_property
    def holds_classes(self) -> bool:
        """Whether the cells are a few names or whole numbers that recur."""
        is_few = 2 <= len(self.ids) <= min(MAX_CLASSES, len(self.cells) / 2)
        return is_few and (self.numbers is None or self.is_whole or len(self.ids) == 2)

    @cached_property
    def is_yes_or_no(self) -> bool:
        values = self.read_numbers("label") if len(self.ids) <= MAX_CLASSES else None
        return values is not None and any(set(values[~np.isnan(values)]) <= {no, 1} for no in (0, -1))


@dataclass(frozen=True)
class TableSample:
    columns: dict[str, ColumnSample]
    unusable: dict[str, str]
    """The columns that could not be sampled, each with the reason."""
    files: Array
    """The position of each sampled row's file among all files. The rows are in the table's order."""
    rows: int
    """The table's rows, estimated from the sampled files. Unless `is_counted`, there are more."""
    is_counted: bool
    """Whether each sampled file was read to its end."""
    partition_columns: frozenset[str] = frozenset()

    @property
    def size(self) -> int:
        return len(self.files)

    @property
    def is_whole(self) -> bool:
        return self.is_counted and self.size == self.rows
