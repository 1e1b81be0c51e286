"""Decides how a file's cells are read: which strings are missing, and in which order dates are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evenkeel.jobs.data.dates import DateFormat
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.parsing import MissingStrings
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.spec.data import Files


@dataclass(frozen=True)
class CellRules:
    """How one file writes the cells of a column, apart from its numbers."""

    missing: MissingStrings = field(default_factory=MissingStrings)
    dates: DateFormat = field(default_factory=DateFormat)
    is_legacy: bool = False
    """The source's `legacy_types`."""


@dataclass(frozen=True)
class ColumnOverrides:
    """What the other files of a table, or those that a run trained on, say about the columns of a file."""

    month_first: Sequence[str] = ()
    missing: Mapping[str, MissingStrings] = field(default_factory=dict)


def missing_strings(file: DataFile, options: Files, column: str, *, is_typed: bool) -> MissingStrings:
    """A partition has its own way to write a missing value, so its column counts as typed in any format."""
    if options.missing is not None:
        return MissingStrings(has_usual_words=False, listed=tuple(options.missing))
    is_typed = is_typed or has_column(file.partition, column)
    return MissingStrings(has_usual_words=options.legacy_types or not is_typed)


def cell_rules(
    file: DataFile, options: Files, column: str, overrides: ColumnOverrides, *, is_typed: bool
) -> CellRules:
    missing = overrides.missing.get(column) or missing_strings(file, options, column, is_typed=is_typed)
    month_first = None if options.legacy_types else column in overrides.month_first
    dates = DateFormat(options.date_format, month_first, options.legacy_types)
    return CellRules(missing, dates, options.legacy_types)
