"""Checks of whole rows and of the label that need no statistic by file: counts, copies, order and leaks."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from evenkeel.jobs.data.findings.columns import Comparison
from evenkeel.jobs.data.findings.reference import TableReference
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found, describe_files, format_number, format_share
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted

_ROW_FACTOR, _FILE_ROW_FACTOR, _MIN_SMALL_FILES, _MIN_FILE_SHARE = 2.5, 4.0, 4, 0.75
_TINY_FILE_SHARE = 0.05
_MIN_DISTINCT_ROWS = 100
_LEAK_AUC, _MIN_LEAK_ROWS = 0.99, 100
_SORTED = 20
_STALE, _MAX_USUAL_OLD_ROWS, _MIN_COMPARED_ROWS = 0.95, 0.3, 20


def delivered_size(table: ProfiledTable, reference: TableReference | None) -> tuple[int, int]:
    """Return the numbers of rows and of files with rows, as if the user had excluded none of the usual files.

    The user knows that an excluded file is absent, so it is no finding. It may not have been read, and then
    its size is unknown, so the excluded files count as the parent's largest, up to the usual number of rows.
    """
    rows, files = int(table.rows.sum()), int(np.count_nonzero(table.rows))
    if not (files and reference and reference.sizes):
        return rows, files
    usual_rows, usual_files = reference.sizes[-1]
    excluded = max(0, min(table.excluded_files, usual_files - files))
    # The parent may have run without some files too.
    sizes = sorted([*reference.rows, usual_rows - sum(reference.rows)], reverse=True)
    return max(rows, min(rows + sum(sizes[:excluded]), usual_rows)), files + excluded


def find_row_count(table: ProfiledTable, comparison: Comparison) -> Iterator[Found]:
    """Compare the number of rows with the latest runs', and a stretch of files with the parent's same files."""
    reference, rows = comparison.reference, int(table.rows.sum())
    if not reference.sizes:
        return
    totals, file_counts = zip(*reference.sizes, strict=True)
    delivered_rows, delivered_files = delivered_size(table, reference)
    is_low, is_high = _ROW_FACTOR * delivered_rows < min(totals), rows > _ROW_FACTOR * max(totals)
    has_fixed_files = len(file_counts) > 1 and len(set(file_counts)) == 1
    if has_fixed_files and delivered_files <= _MIN_FILE_SHARE * file_counts[0]:
        is_low |= delivered_rows <= _MIN_FILE_SHARE * totals[-1]
    if comparison.is_aligned(table) and sum(reference.rows) == totals[-1]:
        ratios = table.rows / np.maximum(reference.rows, 1)
        # A tiny file of the parent does not say how many rows to expect.
        is_known = np.array(reference.rows) >= _TINY_FILE_SHARE * np.median(reference.rows)
        files = _longest_stretch(ratios > 2 if is_high else _FILE_ROW_FACTOR * ratios < 1, is_known)
        others = np.median(ratios[~files]) if not files.all() else np.nan
        if files.sum() >= _MIN_SMALL_FILES and 1 / 2 < others < 2:
            before, after = int(np.array(reference.rows)[files].sum()), int(table.rows[files].sum())
            text = f"{counted(after, 'row')} {describe_files(table, files)}, and {before:,} in the parent's same files"
            yield Found("row_count", WHOLE_ROWS, files, text)
            return
    if is_low or is_high:
        usual = f"{counted(totals[-1], 'row')} in {counted(file_counts[-1], 'file')} of the last usual run"
        now = f"{rows:,} in {counted(len(table.files), 'file')} {describe_files(table, table.all_files)}"
        text = f"{usual}, {now}: {format_number(float(f'{rows / totals[-1]:.2g}'))} times"
        yield Found("row_count", WHOLE_ROWS, table.all_files, text)


def find_copied_rows(table: ProfiledTable) -> Iterator[Found]:
    """Find a table in which every row comes twice or more. Rows that repeat by chance have all sorts of counts."""
    rows = table.total.columns[WHOLE_ROWS].hashes
    if rows and len(rows.counts) >= _MIN_DISTINCT_ROWS:
        copies = int(np.quantile(rows.counts, 0.05, method="lower"))
        if copies > 1 and np.mean(rows.counts % copies == 0) >= 0.95:
            times = "twice" if copies == 2 else f"{copies:,} times"
            files = table.rows > 0
            yield Found(
                "duplicates", WHOLE_ROWS, files, f"every row comes {times} {describe_files(table, files)}"
            )


def find_stale_files(table: ProfiledTable, reference: TableReference) -> Iterator[Found]:
    """Find files that deliver the parent's rows again, in a chain whose runs have always had new rows."""
    if not reference.old_rows_by_run or max(reference.old_rows_by_run) > _MAX_USUAL_OLD_ROWS:
        return
    shares = measure_old_rows(table, reference)
    if (files := shares > _STALE).any():
        text = (
            f"{format_share(float(shares[files].mean()))} of the rows {describe_files(table, files)} are the "
            f"parent's rows again, where up to {format_share(max(reference.old_rows_by_run))} is usual"
        )
        yield Found("duplicates", WHOLE_ROWS, files, text)


def measure_old_rows(table: ProfiledTable, reference: TableReference) -> Array:
    """Return the share of each file's rows that the reference has too.

    It is NaN for a file that is too small to tell, and for one of the reference's own, as in a sliding window.
    """
    shares, old_paths = np.full(len(table.files), np.nan), set(reference.paths)
    if (usual := reference.columns.get(WHOLE_ROWS)) and usual.profile.hashes:
        for number, path in enumerate(table.paths):
            column = None if path in old_paths else table.profile(number).columns.get(WHOLE_ROWS)
            if column and column.hashes:
                shared, compared = column.hashes.overlap(usual.profile.hashes)
                shares[number] = shared / compared if compared >= _MIN_COMPARED_ROWS else np.nan
    return shares


def find_shared_rows(validation: ProfiledTable, train: ProfiledTable) -> Iterator[Found]:
    """Find validation rows that are trained on too, far more than the training rows' own repeats explain."""
    own, trained = validation.total.columns[WHOLE_ROWS], train.total.columns[WHOLE_ROWS]
    if own.hashes and trained.hashes:
        shared, compared = own.hashes.overlap(trained.hashes)
        if shared >= 30 and shared / compared > 0.15 + 3 * trained.repeated_share:
            text = (
                f"{format_share(shared / compared)} of the rows {describe_files(validation, validation.all_files)} "
                "are training rows too, so their metrics are too optimistic"
            )
            yield Found("leak", WHOLE_ROWS, validation.all_files, text)


def find_leaks(table: ProfiledTable, reference: TableReference | None) -> Iterator[Found]:
    """Find features that predict the label almost perfectly, where the reference does not have them."""
    for name, role in table.roles.items():
        column, usual = table.total.columns[name], reference and reference.columns.get(name)
        if role != "feature" or column.label_auc_rows < _MIN_LEAK_ROWS or (column.label_auc or 0) < _LEAK_AUC:
            continue
        if not usual or usual.profile.label_auc is None:
            files = table.rows > 0
            text = f"alone it predicts the label with an AUC of {column.label_auc:.3f} {describe_files(table, files)}"
            yield Found("leak", name, files, text)


def find_sorted_labels(table: ProfiledTable, mixed_rows: int) -> Iterator[Found]:
    """For rows that train in order, find runs of one label that are longer than the `mixed_rows` of a step."""
    total = table.total.columns.get(table.label or "")
    if not table.label or not total or not total.ids:
        return
    labels = table.labels_by_file
    changes = sum(own.changes for own in labels if own)
    changes += sum(one.mode != other.mode for one, other in pairwise(own for own in labels if own))
    by_chance = total.ids.count * total.variety
    # The runs of a rare label are short however the rows are sorted, so those of the most frequent one count.
    mean_run = total.ids.mode_count / (changes // 2 + 1)
    if mean_run >= mixed_rows and by_chance >= _SORTED * (changes + 1):
        files = table.rows > 0
        text = (
            f"the rows are sorted by label {describe_files(table, files)}: it changes {counted(changes, 'time')} in "
            f"{counted(total.ids.count, 'row')}, and `data.order: files` trains in that order"
        )
        yield Found("sorted", table.label, files, text)


def _longest_stretch(mask: Array, is_known: Array) -> Array:
    """Return the mask's longest run of true values. Positions that are not known do not interrupt a run."""
    stretches = [
        list(own)
        for is_in, own in groupby(np.flatnonzero(is_known), lambda number: bool(mask[number]))
        if is_in
    ]
    longest = np.zeros(len(mask), bool)
    if stretch := max(stretches, key=len, default=[]):
        longest[stretch[0] : stretch[-1] + 1] = True
    return longest
