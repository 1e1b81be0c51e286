"""Columns that differ from file to file or from day to day by design: the hour, the weekday, times and counters.

Constant columns cannot be told from them. Comparing distributions would say nothing, so they have their own checks.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from evenkeel.jobs.data.findings.placeholders import LARGEST_CALENDAR_STEP
from evenkeel.jobs.data.findings.reference import ColumnReference
from evenkeel.jobs.data.findings.statistics import DRIFT, MAGNITUDE, VARIETY, Statistic
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found, describe_files, describe_numbers, format_number
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.monitor.common.arrays import Array

_EXAMINED_FILES, _MIN_ROWS = 24, 30
# In spans of the reference's values, and as a factor.
_FAR, _OTHER_UNIT = 10, 5


def follows_files(table: ProfiledTable, name: str) -> bool:
    """Return whether a column is constant in each file, only rises, or is far apart in consecutive files."""
    total = table.total.columns[name]
    if table.roles[name] in ("label", "rows") or not total.values:
        return False
    if table.roles[name] == "time" or (total.numbers and total.numbers.rises >= 0.98 * total.changes > 0):
        return True
    sizeable = np.flatnonzero(table.rows >= min(_MIN_ROWS, table.rows.max()))
    spread = sizeable[:: -(-len(sizeable) // _EXAMINED_FILES)].tolist()
    columns = [own for number in spread if (own := table.profile(number).columns.get(name)) and own.values]
    if all(own.variety == 0 for own in columns):
        return True
    distances = [one.distance(other) or 0 for one, other in pairwise(columns)]
    return len(distances) > 1 and float(np.quantile(distances, 0.4, method="lower")) > 0.6


def is_next_period(
    table: ProfiledTable, name: str, statistic: Statistic, files: Array, reference: ColumnReference
) -> bool:
    """Return whether the values have merely moved on, as the times of one day do in shuffled rows."""
    before = reference.profile.numbers
    if statistic is not DRIFT or not before or not (after := table.pooled(name, files).numbers):
        return False
    return _is_time_step(before.low, after.high) and before.low < before.high


def compare(
    table: ProfiledTable, name: str, reference: ColumnReference, there: str, is_aligned: bool
) -> Iterator[Found]:
    """Yield a change that no calendar explains: values far from the reference's, another unit, or a stuck value."""
    before, total = reference.profile.numbers, table.total.columns[name].numbers
    if not before or not total:
        return
    ranges = table.ranges[name]
    furthest = np.where(before.low - ranges[0] > ranges[1] - before.high, ranges[0], ranges[1])
    if before.low == before.high:
        files = np.array([own == own and not _is_calendar_step(before.low, own) for own in furthest.tolist()])
        if files.any() and (after := table.pooled(name, files).numbers):
            low, high = format_number(after.low), format_number(after.high)
            now = low if low == high else f"{low} to {high}"
            text = f"{format_number(before.low)} in every row {there}, {now} {describe_files(table, files)}"
            yield Found("constant", name, files, text)
        return
    reach = _FAR * (before.high - before.low)
    is_far = (ranges[0] > before.high + reach) | (ranges[1] < before.low - reach)
    files = is_far & np.array([not _is_calendar_step(before.high, own) for own in furthest.tolist()])
    if not files.any() and _is_other_unit(before, total):
        files = table.rows > 0
    if files.any() and (after := table.pooled(name, files).numbers):
        kind, text = describe_numbers(before, after, there, describe_files(table, files))
        yield Found(kind, name, files, text)
    elif is_aligned and (files := _stuck_files(ranges, reference)).any():
        value = format_number(ranges[0][files][0])
        yield Found(
            "constant",
            name,
            files,
            f"it differs by file {there}, and is {value} {describe_files(table, files)}",
        )


def _is_time_step(before: float, after: float) -> bool:
    return abs(after - before) < 0.01 * abs(before)


def _is_calendar_step(before: float, after: float) -> bool:
    """Weekdays, days, weeks, months and flags are small whole numbers, and their sines lie between -1 and 1."""
    is_whole = float(before).is_integer() and float(after).is_integer()
    is_small = is_whole and abs(after - before) <= LARGEST_CALENDAR_STEP
    return before == after or is_small or max(abs(before), abs(after)) <= 1 or _is_time_step(before, after)


def _is_other_unit(before: Numbers, after: Numbers) -> bool:
    if not (before.magnitude and after.magnitude and after.variance):
        return False
    size, spread = (
        math.log(after.magnitude / before.magnitude),
        math.log(after.variance / before.variance) / 2,
    )
    return size * spread > 0 and min(abs(size), abs(spread)) > math.log(_OTHER_UNIT)


def _stuck_files(ranges: Array, reference: ColumnReference) -> Array:
    """Return the longest stretch of files with one value, if it is much longer than any in the reference."""
    stuck = np.zeros(ranges.shape[1], bool)
    if (usual := reference.by_file.get(MAGNITUDE.name)) and VARIETY.name in reference.by_file:
        # A file of zeros has no magnitude.
        longest = _longest_run(np.nan_to_num(usual.values, nan=-np.inf))
        found = _longest_run(np.where(ranges[0] == ranges[1], ranges[0], np.nan))
        stuck[found] = len(found) >= 2 * len(longest) + 2
    return stuck


def _longest_run(values: Array) -> list[int]:
    runs = groupby(range(len(values)), lambda number: float(values[number]))
    return max((list(numbers) for _, numbers in runs), key=len)
