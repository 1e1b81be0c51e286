"""Makes the reference that a run leaves behind, in which no fault counts as usual."""

import math
from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.findings import calendar_columns, rows
from evenkeel.jobs.data.findings.reference import REMEMBERED_RUNS, ColumnReference, TableReference
from evenkeel.jobs.data.findings.statistics import LABEL_RATE, STATISTICS
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.unknown_ids import KnownIds
from evenkeel.jobs.data.findings.wording import Found
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS
from evenkeel.monitor.common.arrays import Array


def describe_columns(table: ProfiledTable, files: dict[str, Array]) -> dict[str, ColumnReference]:
    """Return some columns as references, each from the files of its own mask."""
    baselines = {name: table.baseline(table.pooled(name, own)) for name, own in files.items()}
    measured = table.measure(baselines, STATISTICS) if files else {}
    return {
        name: ColumnReference(
            profile=baselines[name].profile,
            by_file={key: series.only(own) for key, series in measured[name].items()},
            follows_files=calendar_columns.follows_files(table, name),
        )
        for name, own in files.items()
    }


def make_reference(
    table: ProfiledTable,
    inherited: TableReference | None,
    known: KnownIds,
    waived: Sequence[Found],
    unresolved: Sequence[Found],
) -> TableReference:
    """Describe the table as it is, and say what the next run compares with where a column had a finding.

    A column with an unresolved finding keeps the reference that it had, so the finding comes back until it is fixed
    or waived. After a waived change that lasts to the last file, the changed files are the usual ones.
    """
    before = inherited.columns if inherited else {}
    columns = describe_columns(table, dict.fromkeys(table.roles, table.all_files))
    replaced: dict[str, ColumnReference | None] = {}
    usual_files: dict[str, Array] = {}
    has_rows = table.rows > 0
    for found in waived:
        if found.kind not in ("row_count", "unknown_ids"):
            is_lasting = found.files[has_rows][-1] and found.kind != "outlier"
            usual = has_rows & (found.files if is_lasting else ~found.files)
            usual_files = dict.fromkeys(found.also_spoils, usual) | usual_files | {found.column: usual}
    for found in unresolved:
        if found.kind == "row_count":
            continue
        for name in found.spoiled_columns:
            if name in before:
                replaced[name] = before[name].model_copy(update={"is_older": True})
            elif found.kind != "unknown_ids":
                usual_files[name] = usual_files.get(name, has_rows) & ~found.files
                replaced[name] = None
    replaced |= describe_columns(table, {name: own for name, own in usual_files.items() if own.any()})

    labels = [name for name in columns if table.roles.get(name) == "label" and name in before]
    for label in labels:
        rate = LABEL_RATE.measure(before[label].profile, table.baseline(before[label].profile))[0]
        rates = [*before[label].earlier.get(LABEL_RATE.name, []), *([rate] if math.isfinite(rate) else [])]
        for column in (columns[label], replaced.get(label)):
            if column and not column.is_older:
                column.earlier = {LABEL_RATE.name: rates[1 - REMEMBERED_RUNS :]}
    sizes = list(inherited.sizes) if inherited else []
    old_rows = list(inherited.old_rows_by_run) if inherited else []
    if not sizes or all(found.column != WHOLE_ROWS for found in unresolved):
        sizes.append(rows.delivered_size(table, inherited))
        if inherited:
            shares = rows.measure_old_rows(table, inherited)[usual_files.get(WHOLE_ROWS, has_rows)]
            if np.isfinite(shares).any():
                old_rows.append(float(np.nanmax(shares)))
    return TableReference(
        paths=table.paths,
        rows=table.rows.tolist(),
        columns=columns,
        replaced=replaced,
        ids=known.references({found.column for found in unresolved}),
        sizes=sizes[-REMEMBERED_RUNS:],
        old_rows_by_run=old_rows[-REMEMBERED_RUNS:],
    )
