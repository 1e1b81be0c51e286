"""Runs every check on one table, and keeps for each fault the finding that describes it best."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from evenkeel.jobs.data.findings import outliers, rows
from evenkeel.jobs.data.findings.columns import Comparison, compare_files, compare_with_reference
from evenkeel.jobs.data.findings.misjoined_labels import blame_labels
from evenkeel.jobs.data.findings.outliers import Normalization
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.unknown_ids import KnownIds
from evenkeel.jobs.data.findings.wording import Found
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS
from evenkeel.monitor.journal.events import FindingKind

_PRECEDENCE: tuple[FindingKind, ...] = (
    "leak",
    "missing",
    "constant",
    "unknown_ids",
    "scale",
    "sorted",
    "label_rate",
    "distribution",
    "outlier",
    "duplicates",
    "row_count",
)


def check_table(
    table: ProfiledTable,
    comparison: Comparison | None,
    known: KnownIds,
    fitted: dict[str, Normalization],
    others: Iterable[Found] = (),
) -> list[Found]:
    """Check a table that is trained on, or a side table. `others` are findings that the caller has made in it."""
    reference = comparison.reference if comparison else None
    uncompared = [name for name in table.roles if not reference or name not in reference.columns]
    found = chain(
        outliers.find_outliers(table, reference, fitted),
        blame_labels(table, comparison, list(compare_with_reference(table, comparison)))
        if comparison
        else (),
        compare_files(table, uncompared) if uncompared else (),
        known.find(),
        rows.find_leaks(table, reference),
        () if reference and WHOLE_ROWS in reference.columns else rows.find_copied_rows(table),
        rows.find_row_count(table, comparison) if comparison else (),
        rows.find_stale_files(table, reference) if reference else (),
        others,
    )
    return [_with_flattening(table, own, fitted) for own in _best_descriptions(found)]


def check_sample(table: ProfiledTable, comparison: Comparison) -> list[Found]:
    """Check validation rows or a new input against the training rows."""
    found = chain(
        outliers.find_outliers(table, comparison.reference, {}),
        blame_labels(table, comparison, list(compare_with_reference(table, comparison))),
        KnownIds(table, comparison).find(),
    )
    return _best_descriptions(own for own in found if own.column != WHOLE_ROWS)


def _best_descriptions(found: Iterable[Found]) -> list[Found]:
    kept: list[Found] = []
    for own in sorted(found, key=lambda own: _PRECEDENCE.index(own.kind)):
        # A fault in a few files does not explain a change in many, which a waiver of the first must not let through.
        explained = np.any([earlier.files & own.files for earlier in kept if _explains(earlier, own)], axis=0)
        if 2 * explained.sum() < own.files.sum():
            kept.append(own)
    return kept


def _explains(earlier: Found, later: Found) -> bool:
    """Return whether the fault of one finding can cause another finding in the same files."""
    if later.kind == "duplicates" and earlier.kind in ("missing", "constant"):
        # Rows that have lost a column are more often equal.
        return True
    # Missing cells can change the mix of the remaining values, but they do not change the values themselves.
    is_apart = earlier.kind == "missing" and later.kind in ("constant", "scale", "unknown_ids", "outlier")
    return earlier.column == later.column and not is_apart


def _with_flattening(table: ProfiledTable, found: Found, fitted: dict[str, Normalization]) -> Found:
    """Add to a finding that its files have spoiled the column's normalisation, if they have."""
    others = ~found.files & (table.rows > 0)
    if found.column not in fitted or found.kind == "outlier" or not others.any():
        return found
    numbers = table.pooled(found.column, others).numbers
    flattening = outliers.describe_flattening(fitted[found.column], numbers.variance**0.5 if numbers else 0)
    return replace(found, text=found.text + flattening)
