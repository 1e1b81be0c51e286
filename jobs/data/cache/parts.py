"""A file in the cache: memory-mapped parts, which depend on no vocabulary and no other file."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache.cell_rules import missing_strings
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.store import map_columns
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.parsing import MissingStrings
from evenkeel.jobs.data.profiles.profile import Profile
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array

MAX_LISTED_ERRORS = 1000
MAX_INVALID_SHARE = 0.01
LINE_COLUMN, IS_BAD_COLUMN = "line", "is bad"
PROFILE_FILE = "profile.json"

Examples = dict[str, dict[str, tuple[int, str]]]
"""For each column and each way to write its values, the line and the cell of an example."""


class RowError(NamedTuple):
    """Where a quarantined row is, and why it cannot be used."""

    file: str
    line: int
    column: str | None
    problem: str

    def describe(self, *, with_file: bool = True) -> str:
        place = f"{self.file}, line {self.line}" if with_file else f"line {self.line}"
        return f"{place}, column {self.column}: {self.problem}" if self.column else f"{place} {self.problem}"


class Part:
    """Consecutive rows of one file, memory-mapped from the cache."""

    def __init__(self, path: Path, rows: int, file: "CachedFile") -> None:
        self.rows = rows
        self.file = file
        self.path = path
        self._arrays: dict[Column, tuple[Array | None, Array]] = {}

    @cached_property
    def _batch(self) -> pa.RecordBatch:
        return map_columns(self.path)

    @property
    def lines(self) -> Array:
        return np.asarray(self._batch[LINE_COLUMN])

    @property
    def is_bad(self) -> Array:
        return np.asarray(self._batch[IS_BAD_COLUMN])

    def has(self, column: Column) -> bool:
        return column in self._arrays or self._batch.schema.get_field_index(column.key) >= 0

    def place(self, row: int) -> str:
        return f"{self.file.path}, line {self.lines[row]}"

    def values(self, column: Column) -> Array:
        """Return the numbers, or the positions in the column's dictionary. The items of lists are concatenated."""
        return self._views(column)[1]

    def offsets(self, column: Column) -> Array:
        """Return where each row's list begins in `values`, and where the last one ends."""
        offsets = self._views(column)[0]
        assert offsets is not None
        return offsets

    def dictionary(self, column: Column) -> pa.Array:
        stored = self._batch[column.key]
        return (stored.values if column.kind == "ids" else stored).dictionary

    def stored(self, column: Column) -> pa.Array:
        return self._batch[column.key]

    def cell(self, column: Column, row: int) -> Any:
        return self._batch[column.key][row].as_py()

    def _views(self, column: Column) -> tuple[Array | None, Array]:
        if column not in self._arrays:
            stored, offsets = self._batch[column.key], None
            if column.kind in ("ids", "numbers", "weights"):
                stored, offsets = stored.values, stored.offsets.to_numpy()
            values = stored.indices if column.kind in ("id", "ids") else stored
            self._arrays[column] = offsets, values.to_numpy()
        return self._arrays[column]


@dataclass
class CachedFile:
    path: DataFile
    options: Files
    folder: Path
    index: dict[str, Any]

    @property
    def fingerprint(self) -> str:
        return str(self.index["fingerprint"])

    @property
    def rows(self) -> int:
        return sum(self.index["rows"])

    @property
    def presence(self) -> dict[str, bool]:
        """For a file of a table, whether it has each of the columns that were read from it."""
        return dict(self.index.get("presence", {}))

    @property
    def malformed_lines(self) -> int:
        return int(self.index["malformed"])

    @property
    def row_errors(self) -> list[RowError]:
        """The file's first bad rows, up to the limit that it was stored with."""
        return [RowError(str(self.path), *row_error) for row_error in self.index["flaws"]]

    def missing_strings(self, column: Column) -> MissingStrings:
        return missing_strings(
            self.path, self.options, column.name, is_typed=self.index.get("is_typed", False)
        )

    @property
    def binary_columns(self) -> list[str]:
        return list(self.index.get("binary", ()))

    @property
    def date_examples(self) -> Examples:
        """For each column of times, the line and the cell of the first date of each class of `classify_order`."""
        return dict(self.index.get("dates", {}))

    @property
    def mark_examples(self) -> Examples:
        """What `find_mark_examples` has found in the file's chunks."""
        examples: Examples = self.index.get("marks", {})
        return examples

    def parts(self) -> list[Part]:
        return [Part(self.folder / f"{n}.arrow", rows, self) for n, rows in enumerate(self.index["rows"])]

    def profile(self) -> Profile:
        """Load the file's profile. A run's copy of a side table has none, and gives an empty one."""
        path = self.folder / PROFILE_FILE
        return Profile.model_validate_json(path.read_bytes()) if path.exists() else Profile()


def content_of(fingerprint: str) -> str:
    """Return the part of a file's fingerprint that `hash_file` gives."""
    return fingerprint.partition(":")[0]


def hash_file(path: Path | DataFile) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
