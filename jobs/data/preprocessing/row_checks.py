"""Which rows cannot be trained on, and why: what only shows once all files are known."""

import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.parts import MAX_LISTED_ERRORS, MAX_SET_ASIDE_SHARE, Part, RowError
from evenkeel.jobs.data.cache.tables import Table, Tables, weight_column
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder, RowCheck
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.features import MAX_LIST_WIDTH
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows


@dataclass(frozen=True)
class BadRows:
    rows: Array
    """The ordinals of the rows that are set aside."""
    count: int
    """Those, and the lines that are no row at all."""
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
    tables: Tables, rule: LabelEncoder, widths: dict[str, int], remaps: Remaps, *, is_training: bool = True
) -> dict[str, BadRows]:
    """In training, raises `InputError` if a table would lose more rows than is safe to pass over.

    Otherwise any share may be unusable, and every flaw is listed.
    """
    sides = [_vet_table(side, tables, rule, widths, [], is_training) for side in tables.side_tables]
    found = {side.name: vetting for side, vetting in zip(tables.side_tables, sides, strict=True)}
    for table in tables.labelled:
        joins = [(key, remaps.of(table, n), sides[n]) for n, key in enumerate(tables.keys)]
        found[table.name] = _vet_table(table, tables, rule, widths, joins, is_training)
    return found


def describe_row_errors(flaws: list[RowError], total: int) -> list[str]:
    places = [
        f"{f.file}, line {f.line}{f', column {f.column}:' if f.column else ''} {f.problem}" for f in flaws
    ]
    return list_rows(places, total)


def _vet_table(
    table: Table,
    tables: Tables,
    rule: LabelEncoder,
    widths: dict[str, int],
    joins: list[tuple[Column, list[Array], BadRows]],
    is_training: bool,
) -> BadRows:
    most_flaws = MAX_LISTED_ERRORS if is_training else sys.maxsize
    flaws = [flaw for file in table.files for flaw in file.row_errors][:most_flaws]
    set_aside = []
    for number, (part, span) in enumerate(table.spans()):
        is_bad = part.is_bad.copy()
        checks = _own_checks(table, part, tables, rule, widths)
        for history in table.histories.values() if is_training else ():
            checks.append((history.time, np.isnan(part.values(history.time)), "the time is missing"))
        for key, remap, side in joins:
            if len(side.rows):
                first = side.row_errors[0]
                problem = f"joins a row that is set aside, such as {first.file}, line {first.line}"
                checks.append((key, np.isin(remap[number][part.values(key)], side.rows), problem))
        for column, fails, problem in checks:
            lines = part.lines[fails & ~is_bad][: most_flaws - len(flaws)]
            flaws += [RowError(str(part.file.path), line, column.name, problem) for line in lines.tolist()]
            is_bad |= fails
        set_aside.append(span.start + np.flatnonzero(is_bad))
    flaws.sort(key=lambda flaw: (flaw.file, flaw.line))
    rows, malformed = np.concatenate(set_aside), sum(file.malformed_lines for file in table.files)
    count, total = len(rows) + malformed, table.rows + malformed
    if is_training and count > MAX_SET_ASIDE_SHARE * total:
        heading = f"{count:,} of {total:,} rows cannot be used, which is over {MAX_SET_ASIDE_SHARE:.0%}:"
        raise InputError(
            "\n".join([heading, *describe_row_errors(flaws, count), "Mend these rows, or the job file."])
        )
    return BadRows(rows, count, flaws)


def _own_checks(
    table: Table, part: Part, tables: Tables, rule: LabelEncoder, widths: dict[str, int]
) -> list[RowCheck]:
    checks, source = [], part.file.options
    if table is tables.train and tables.split and tables.split.kind == "time":
        checks.append((tables.split, np.isnan(part.values(tables.split)), "the time is missing"))
    if isinstance(source, Source) and (weight := weight_column(source)):
        checks.append((weight, ~(part.values(weight) >= 0), "the weight is missing or negative"))
    checks += rule.checks(part)
    for name, column in table.columns.items():
        if column.kind == "numbers":
            lengths = np.diff(part.offsets(column))
            checks.append(
                (column, (lengths > 0) & (lengths != widths[name]), f"is not {widths[name]} numbers long")
            )
    return checks
