"""Samples rows across the files of a table, and reads the sampled cells as each kind of column."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.cell_types import UnreadableColumn
from evenkeel.jobs.data.cache.cells import (
    CellRules,
    Column,
    ListTooLong,
    convert_column,
    convert_weighted_ids,
)
from evenkeel.jobs.data.cache.headers import read_column_names
from evenkeel.jobs.data.cache.rows import read_chunks
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.parsing import MissingStrings, NumberFormat
from evenkeel.jobs.data.readers.chunk import normalize_name
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

MAX_CLASSES = 30

_FILES = 24
_KEPT_ROWS, _KEPT_BYTES = 200_000, 1 << 25
_READ_BYTES = 1 << 28
_MAX_BAD_SHARE = 0.005


@dataclass(frozen=True, eq=False)
class ColumnSample:
    name: str
    cells: pa.Array
    number_format: NumberFormat
    rules: CellRules = field(default_factory=CellRules)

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

    @property
    def size(self) -> int:
        return len(self.files)

    @property
    def is_whole(self) -> bool:
        return self.is_counted and self.size == self.rows


def choose_files(count: int) -> list[int]:
    """Return the positions of the files to sample. An even stride could meet the same hour of every day."""
    random = np.random.default_rng(0)
    return [int(random.choice(stretch)) for stretch in np.array_split(np.arange(count), min(count, _FILES))]


def take_sample(
    files: list[DataFile], options: Files, label: str | None, *, is_thorough: bool = False
) -> TableSample:
    """Draw rows at random from files spread over the table. If `is_thorough`, every row of every file may be drawn."""
    chosen = list(range(len(files))) if is_thorough else choose_files(len(files))
    count, cache, random = len(chosen), Cache(None), np.random.default_rng(0)
    headers = [read_column_names(cache, files[at], options, [label] if label else []) for at in chosen]
    # An empty part has no header.
    names, unusable = _shared_names({files[at]: own for at, own in zip(chosen, headers, strict=True) if own})
    if not names:
        raise InputError(f"{files[0]} has no column that can be read.")
    pieces: list[_Piece] = []
    rows, share, is_counted, decimal_comma, is_typed = 0, 1.0, True, False, True
    for at in chosen:
        bytes_read = 0
        for chunk in read_chunks(files[at], options, [Column(name, "verbatim") for name in names], {}):
            if not is_thorough and bytes_read > _READ_BYTES / count:
                is_counted = False
                break
            batch = pa.record_batch([chunk.columns[name] for name in names], names=names)
            rows, bytes_read = rows + len(batch), bytes_read + batch.nbytes
            decimal_comma, is_typed = decimal_comma or chunk.decimal_comma, is_typed and chunk.is_typed
            if len(batch):
                pieces.append(_Piece(at, batch, random.random(len(batch))).below(share))
                share = _thin(pieces, share)
    if not rows:
        raise InputError(f"{files[0]} has no rows.")
    columns, number_format = {}, NumberFormat(suggests_comma=decimal_comma)
    rules = CellRules(MissingStrings(has_usual_words=not is_typed))
    for name in names:
        try:
            cells = pa.concat_arrays(list(_same_type(pieces, name)))
            columns[name] = ColumnSample(name, cells, number_format, rules)
        except pa.ArrowException:
            unusable[name] = "its type differs between files"
    positions = np.concatenate([np.full(len(piece.batch), piece.file) for piece in pieces])
    return TableSample(columns, unusable, positions, round(rows * len(files) / count), is_counted)


@dataclass(frozen=True)
class _Piece:
    file: int
    batch: pa.RecordBatch
    draws: Array
    """A uniform number for each row. The sample is the rows whose number is below its share."""

    def below(self, share: float) -> "_Piece":
        is_kept = self.draws < share
        return self if is_kept.all() else _Piece(self.file, self.batch.filter(is_kept), self.draws[is_kept])


def _thin(pieces: list[_Piece], share: float) -> float:
    """Drop rows until the sample is within its limits, and return the share that is kept from now on."""
    rows, size = sum(len(piece.batch) for piece in pieces), sum(piece.batch.nbytes for piece in pieces)
    if (excess := max(rows / _KEPT_ROWS, min(size / _KEPT_BYTES, rows / 1000))) > 1:
        share /= excess
        pieces[:] = [piece.below(share) for piece in pieces]
    return share


def _same_type(pieces: list[_Piece], name: str) -> Iterator[pa.Array]:
    arrays = [piece.batch.column(name) for piece in pieces]
    arrays = [own.dictionary_decode() if pa.types.is_dictionary(own.type) else own for own in arrays]
    kinds = {array.type for array in arrays if array.null_count < len(array)} or {arrays[0].type}
    nested = [kind for kind in kinds if pa.types.is_nested(kind)]
    kind = kinds.pop() if len(kinds) == 1 else pa.list_(pa.string()) if nested else pa.string()
    for array in arrays:
        yield pa.nulls(len(array), kind) if array.null_count == len(array) else array.cast(kind)


def _shared_names(headers_by_file: dict[DataFile, list[str]]) -> tuple[list[str], dict[str, str]]:
    """Return the columns that every file has once, and the reason why each other one cannot be read."""
    files, headers = list(headers_by_file), list(headers_by_file.values())
    counts = [Counter(map(normalize_name, header)) for header in headers]
    for path, own in zip(files, counts, strict=True):
        if 2 * len(own.keys() & counts[0].keys()) < min(len(own), len(counts[0])):
            raise InputError(f"{files[0]} and {path} have different columns. Name the files of one table.")
    spellings = {normalize_name(name): name.strip() for header in headers[::-1] for name in header}
    names, unusable = [], {}
    for key in dict.fromkeys(key for own in counts for key in own):
        lacking = [path for path, own in zip(files, counts, strict=True) if key not in own]
        if not key:
            unusable[""] = "a column without a name"
        elif any(own[key] > 1 for own in counts):
            unusable[spellings[key]] = "several columns have this name"
        elif lacking:
            unusable[spellings[key]] = f"{len(lacking)} of {len(files)} sampled files lack it"
        else:
            names.append(spellings[key])
    return names, unusable
