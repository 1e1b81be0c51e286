"""Finds the rows that cannot be trained on, by the checks that need all files to be read first."""

import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import MAX_INVALID_SHARE, MAX_LISTED_ERRORS, Part, RowError
from evenkeel.jobs.data.cache.tables import Table, Tables, weight_column
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, LabelEncoder, RowCheck
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.task_labels import TaskLabels
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.features import MAX_LIST_WIDTH
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows

_MIN_CLASS_ROWS = 5


@dataclass(frozen=True)
class BadRows:
    rows: Array
    """The sorted keys of the quarantined rows."""
    count: int
    """The number of those rows, plus the lines that could not be parsed as a row."""
    row_errors: list[RowError]


def most_common_length(table: Table, column: Column) -> int:
    lengths: Counter[int] = Counter()
    for part in table.parts:
        lengths.update(dict(enumerate(np.bincount(np.diff(part.offsets(column))).tolist())))
    del lengths[0]
    length = max(sorted(lengths), key=lengths.__getitem__, default=1)
    if length > MAX_LIST_WIDTH:
        raise InputError(
            f"{table.files[0].path}: column {column.name} has {length:,} numbers a row, "
            f"and the limit is {MAX_LIST_WIDTH:,}."
        )
    return length


def check_rows(
    tables: Tables,
    encoder: LabelEncoder,
    tasks: TaskLabels,
    widths: dict[str, int],
    remaps: Remaps,
    *,
    is_training: bool = True,
) -> dict[str, BadRows]:
    """Return the bad rows of each table.

    In training, this raises `InputError` if a table loses too many rows. Otherwise there is no limit, and every bad
    row is listed.
    """
    sides = [
        _check_table(side, tables, encoder, tasks, widths, [], is_training) for side in tables.side_tables
    ]
    found = {side.name: bad_rows for side, bad_rows in zip(tables.side_tables, sides, strict=True)}
    for table in tables.labelled:
        joins = [(key, remaps.of(table, n), sides[n]) for n, key in enumerate(tables.keys)]
        found[table.name] = _check_table(table, tables, encoder, tasks, widths, joins, is_training)
    return found


def refuse_lost_class(table: Table, encoder: LabelEncoder, bad: BadRows, *, needs_negatives: bool) -> None:
    """Raise `InputError` if all rows of a class are quarantined. The limit of 1% would miss that for a rare class."""
    if not bad.count or not encoder.column:
        return
    usable, lost = np.zeros(len(encoder.classes), np.int64), Counter[str]()
    for part, span in table.spans():
        rows = bad.rows[slice(*np.searchsorted(bad.rows, [span.start, span.stop]))] - span.start
        labels = np.delete(encoder.encode(part), rows).astype(np.int64)
        usable += np.bincount(labels[labels != NO_LABEL], minlength=len(usable))
        if encoder.names and part.has(encoder.column):
            lost.update(part.stored(encoder.column).take(rows).drop_null().to_pylist())
    absent = [name for name, rows in zip(encoder.classes, usable.tolist(), strict=True) if not rows]
    if encoder.names:
        # A name that only bad rows have may be a repeated header, or a cell of a broken line.
        unseen = [
            name for name, rows in lost.items() if rows >= _MIN_CLASS_ROWS and name not in encoder.names
        ]
        absent = [name for name in absent if lost[name]]
        absent += [name for name in unseen if not has_column([name], encoder.column.name)]
    elif not needs_negatives and usable[1]:
        absent = []
    if absent:
        heading = f"No usable training row is of the class {absent[0]}. These rows cannot be used:"
        lines = describe_row_errors(bad.row_errors, bad.count)
        raise InputError("\n".join([heading, *lines, "Fix these rows, or the job file."]))


def describe_row_errors(errors: list[RowError], total: int) -> list[str]:
    return list_rows([error.describe() for error in errors], total)


def _check_table(
    table: Table,
    tables: Tables,
    encoder: LabelEncoder,
    tasks: TaskLabels,
    widths: dict[str, int],
    joins: list[tuple[Column, list[Array], BadRows]],
    is_training: bool,
) -> BadRows:
    max_errors = MAX_LISTED_ERRORS if is_training else sys.maxsize
    errors = [error for file in table.files for error in file.row_errors][:max_errors]
    quarantined = []
    for number, (part, span) in enumerate(table.spans()):
        is_bad = part.is_bad.copy()
        checks = _check_part(table, part, tables, encoder, widths) + tasks.checks(part)
        for history in table.histories.values() if is_training else ():
            checks.append((history.time, np.isnan(part.values(history.time)), "the time is missing"))
        for key, remap, side in joins:
            if len(side.rows):
                first = side.row_errors[0]
                problem = (
                    f"joins a quarantined row of its side table, such as {first.file}, line {first.line}"
                )
                checks.append((key, np.isin(remap[number][part.values(key)], side.rows), problem))
        for column, fails, problem in checks:
            lines = part.lines[fails & ~is_bad][: max_errors - len(errors)]
            errors += [RowError(str(part.file.path), line, column.name, problem) for line in lines.tolist()]
            is_bad |= fails
        quarantined.append(span.start + np.flatnonzero(is_bad))
    errors = sorted(
        (_with_task(error, tasks) for error in errors), key=lambda error: (error.file, error.line)
    )
    rows, malformed = np.concatenate(quarantined), sum(file.malformed_lines for file in table.files)
    count, total = len(rows) + malformed, table.rows + malformed
    if is_training and count > MAX_INVALID_SHARE * total:
        heading = f"{count:,} of {total:,} rows cannot be used, which is over {MAX_INVALID_SHARE:.0%}:"
        raise InputError(
            "\n".join([heading, *describe_row_errors(errors, count), "Fix these rows, or the job file."])
        )
    return BadRows(rows, count, errors)


def _with_task(error: RowError, tasks: TaskLabels) -> RowError:
    names = tasks.of_column(error.column)
    return error._replace(problem=f"{error.problem} (the task {' and '.join(names)})") if names else error


def _check_part(
    table: Table, part: Part, tables: Tables, encoder: LabelEncoder, widths: dict[str, int]
) -> list[RowCheck]:
    checks, source = [], part.file.options
    for time in (tables.split, tables.recency) if table is tables.train else ():
        if time and time.kind == "time":
            checks.append((time, np.isnan(part.values(time)), "the time is missing"))
    if isinstance(source, Source) and (weight := weight_column(source)):
        checks.append((weight, ~(part.values(weight) >= 0), "the weight is missing or negative"))
    checks += encoder.checks(part)
    for name, column in table.columns.items():
        if column.kind == "numbers":
            lengths = np.diff(part.offsets(column))
            is_wrong = (lengths > 0) & (lengths != widths[name])
            checks.append((column, is_wrong, f"is not {widths[name]} numbers long"))
    return checks
