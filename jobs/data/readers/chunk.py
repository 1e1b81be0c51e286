"""What every reader declares and yields, and how column names are matched."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import pyarrow as pa

from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.validation_errors import closest_match
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

MAX_LINES_ABOVE_HEADER = 20
_LISTED_COLUMNS = 20
_CHUNK_ROWS, _CHUNK_CELLS = 1 << 18, 1 << 23


@dataclass(frozen=True)
class FileFormat:
    """What a reader declares: its values of the job file's `format`, and how its files are recognised."""

    names: tuple[str, ...]
    suffixes: tuple[str, ...] = ()
    magic_bytes: tuple[bytes, ...] = ()
    is_text: bool = True
    is_typed: bool = False
    """Whether the format has a null of its own, so that a string such as `NA` is not a missing value."""


@dataclass(frozen=True)
class Chunk:
    lines: Array
    """The line on which each row begins. The file's first line, or first record, is 1."""
    columns: dict[str, pa.Array]
    malformed: dict[int, str] = field(default_factory=dict)
    """The lines that could not be parsed as a row, each with the reason."""
    decimal_comma: bool = False
    """Whether the file seems to write a half as `0,5`."""
    presence: dict[str, bool] = field(default_factory=dict)
    """For a file of a table, whether it has each of the columns. Readers leave this empty."""
    is_typed: bool = False
    """Whether the cells are of a typed format. A reader need not set it: it is copied from the `FileFormat`."""
    number_cells: dict[str, pa.Array] = field(default_factory=dict)
    """For each column of a workbook, which cells it stores as numbers. Their text has a decimal point."""

    def take(self, rows: pa.Array, lines: Array) -> "Chunk":
        """Return the given rows, which begin on `lines`. A null gives a row of missing cells."""
        columns, number_cells = (
            {name: cells.take(rows) for name, cells in own.items()}
            for own in (self.columns, self.number_cells)
        )
        return replace(self, lines=lines, columns=columns, number_cells=number_cells)


class UnreadableType(InputError):
    """A wanted column has a type that cannot be read. The other columns can be."""

    def __init__(self, place: str, column: str, problem: str, *, is_wide_vector: bool = False) -> None:
        super().__init__(f"{place}: column {column} {problem}")
        self.column, self.problem, self.is_wide_vector = column, problem, is_wide_vector

    def at(self, place: str) -> "UnreadableType":
        return UnreadableType(place, self.column, self.problem, is_wide_vector=self.is_wide_vector)


def rows_per_chunk(width: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(width, 1)))


@lru_cache(1 << 15)
def normalize_name(name: str) -> str:
    # A Parquet file or a workbook that was made from a CSV file may have its byte-order mark in the first name.
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split()).casefold()


def count_wanted_names(names: Sequence[str], wanted: Sequence[str]) -> int:
    return len(set(map(normalize_name, wanted)) & set(map(normalize_name, names)))


def has_column(header: Iterable[str], name: str) -> bool:
    return normalize_name(name) in map(normalize_name, header)


def are_same_names(first: Sequence[str], second: Sequence[str]) -> bool:
    return list(map(normalize_name, first)) == list(map(normalize_name, second))


def find_columns(wanted: Sequence[str], names: Sequence[str], path: Readable) -> dict[str, int]:
    """Return each wanted column's position. Case and padding are ignored, unless only they tell two columns apart."""
    positions = {}
    by_normalized_name: dict[str, list[int]] = {}
    for index, found in enumerate(names):
        by_normalized_name.setdefault(normalize_name(found), []).append(index)
    for name in wanted:
        matches = by_normalized_name.get(normalize_name(name), [])
        matches = [index for index in matches if names[index].strip() == name.strip()] or matches
        if len(matches) > 1:
            raise InputError(f"{path} has {len(matches)} columns named {name}. Rename all but one.")
        if not matches:
            raise InputError(f"{path} has no column {name}. {column_hint(name, names)}")
        positions[name] = matches[0]
    return positions


def struct_fields(name: str, names: Iterable[str]) -> list[str]:
    """Return the columns that are fields of a struct of this name, at any depth."""
    return [found for found in names if normalize_name(found).startswith(f"{normalize_name(name)}.")]


def describe_struct(fields: Sequence[str]) -> str:
    listed = ", ".join(field[:80] for field in fields[:_LISTED_COLUMNS])
    return f"It is a struct, so name its fields: {listed}{', ...' if len(fields) > _LISTED_COLUMNS else ''}."


def column_hint(name: str, names: Sequence[str], *, header: bool = True) -> str:
    if fields := struct_fields(name, names):
        return describe_struct(fields)
    if suggestion := closest_match(name, names):
        return f"Did you mean {suggestion}?"
    if not names:
        return "It is empty, or holds no record that can be read."
    listed = ", ".join(repr(found[:40]) for found in names[:_LISTED_COLUMNS])
    hint = f"The columns are {listed}{', ...' if len(names) > _LISTED_COLUMNS else ''}."
    return f"{hint} For a file without a header, name them with `columns`." if header else hint
