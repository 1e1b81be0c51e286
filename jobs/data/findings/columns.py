"""Compares each column's statistics with a reference, or from file to file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.findings import calendar_columns
from evenkeel.jobs.data.findings.reference import ColumnReference, TableReference
from evenkeel.jobs.data.findings.series import Series, find_odd_files, find_unusual, furthest
from evenkeel.jobs.data.findings.statistics import (
    DOWN,
    LABEL_AUC,
    LABEL_AUC_OF_IDS,
    MAGNITUDE,
    MISSING,
    REPEATS,
    STATISTICS,
    Baseline,
    Statistic,
)
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found, describe_change
from evenkeel.jobs.data.profiles.profile import ColumnProfile
from evenkeel.monitor.common.arrays import Array

# Fewer files do not show how much files usually differ.
_MIN_REFERENCE_FILES = 3
_SIMILAR_SIZE = 4
_APPLY_TO_ANY_COLUMN = (MISSING, LABEL_AUC, LABEL_AUC_OF_IDS)
_OTHER_FILES = "in the other files"


@dataclass(frozen=True)
class Comparison:
    """A reference, and how a table relates to it."""

    reference: TableReference
    place: str
    """Where the reference is, as in `in the parent`."""
    is_sample: bool = False
    """Whether the table may cover just a part of the reference's period, as validation rows and new inputs do."""

    def is_aligned(self, table: ProfiledTable) -> bool:
        """Return whether each file follows on from the reference's file at the same position, as hours do."""
        paths = self.reference.paths
        moved = set(paths) & {own for own, old in zip(table.paths, paths, strict=False) if own != old}
        return not self.is_sample and len(paths) == len(table.paths) >= _MIN_REFERENCE_FILES and not moved

    def place_of(self, column: ColumnReference) -> str:
        return "in the last run without this finding" if column.is_older else self.place


def compare_with_reference(table: ProfiledTable, comparison: Comparison) -> Iterator[Found]:
    """Yield every change against the reference. Of a column's changes, those that name their files come first."""
    references = {
        name: own
        for name, own in comparison.reference.columns.items()
        if name in table.roles and _is_read_alike(own.profile, table.total.columns[name])
    }
    baselines = {
        name: table.baseline(own.profile, is_sample=comparison.is_sample) for name, own in references.items()
    }
    measured = table.measure(baselines, STATISTICS)
    for name, reference in references.items():
        there = comparison.place_of(reference)
        tests = [
            _Test(table, name, statistic, direction, series, baselines[name], comparison)
            for statistic in STATISTICS
            if (series := measured[name].get(statistic.name))
            and (statistic in _APPLY_TO_ANY_COLUMN or not reference.follows_files)
            for direction in statistic.limits
        ]
        by_file = [test.describe(test.by_file()) for test in tests]
        yield from filter(None, by_file)
        # Some wrong files move the whole table too. Only a statistic that describes the fault better may then name
        # all files. Missing cells say nothing about the other cells' values.
        placed_kinds = {found.kind for found in by_file if found}
        for test, found in zip(tests, by_file, strict=True):
            if comparison.is_sample or (found and test.statistic is not MISSING):
                break
            if not found and (whole := test.describe(test.as_a_whole())) and whole.kind not in placed_kinds:
                yield whole
        if reference.follows_files:
            yield from calendar_columns.compare(table, name, reference, there, comparison.is_aligned(table))


def compare_files(table: ProfiledTable, names: list[str]) -> Iterator[Found]:
    """Yield the changes from file to file in some columns. Files are compared only with those of their own kind."""
    for group in table.similar_files:
        baselines = {name: table.baseline(own) for name, own in _first_typical(table, group, names).items()}
        measured = table.measure(baselines, STATISTICS)
        for name in baselines:
            follows_files, usual = calendar_columns.follows_files(table, name), group.copy()
            for statistic in STATISTICS:
                series = measured[name].get(statistic.name)
                if not series or (follows_files and statistic not in _APPLY_TO_ANY_COLUMN):
                    continue
                # A column that is fuller, or predicts less, in some files is the other files' finding.
                is_one_sided = statistic in _APPLY_TO_ANY_COLUMN
                limits = {
                    way: own for way, own in statistic.limits.items() if not (is_one_sided and way == DOWN)
                }
                if odd := find_odd_files(series.only(usual), limits):
                    direction, files = odd
                    before = table.pooled(name, usual & ~files & series.is_measured)
                    found = describe_change(table, name, statistic, direction, files, before, _OTHER_FILES)
                    if not _is_shift_near_zero(found, table.total.columns[name]):
                        # Otherwise the next statistic could find the sound files odd beside these.
                        usual &= ~files
                        yield found


@dataclass(frozen=True)
class _Test:
    """One statistic of one column, in one direction. `by_file` and `as_a_whole` give masks of unusual files."""

    table: ProfiledTable
    name: str
    statistic: Statistic
    direction: int
    series: Series
    baseline: Baseline
    comparison: Comparison

    def by_file(self) -> Array:
        usual = self.comparison.reference.columns[self.name].by_file.get(self.statistic.name)
        if self._is_comparable and usual and usual.is_measured.sum() >= _MIN_REFERENCE_FILES:
            return self._against_files(self.series, usual)
        if self._is_comparable and self.comparison.is_sample:
            return self._against_files(self.series, None)
        # A reference of few files shows no rhythm, so a file must stand apart from today's others too.
        odd = find_odd_files(self.series, {self.direction: self.statistic.limits[self.direction]})
        if not odd or self.comparison.is_sample or calendar_columns.follows_files(self.table, self.name):
            return ~self.table.all_files
        return (
            odd[1] if self.statistic.grows_with_rows else self._against_files(self.series.only(odd[1]), None)
        )

    def as_a_whole(self) -> Array:
        # The share of repeats is corrected for the number of rows.
        if not self._is_comparable and self.statistic is not REPEATS:
            return ~self.table.all_files
        value, error = self.statistic.measure(self.table.total.columns[self.name], self.baseline)
        pooled, pooled_error = self.statistic.measure(self.baseline.profile, self.baseline)
        series = Series(values=np.array([value]), errors=np.hypot([error], pooled_error))
        return np.asarray((self.table.rows > 0) & self._find(series, pooled, pooled))

    def describe(self, files: Array) -> Found | None:
        """Return the finding in some unusual files, or None if there are none or their change is ordinary."""
        table, name, statistic = self.table, self.name, self.statistic
        reference = self.comparison.reference.columns[name]
        if not files.any() or calendar_columns.is_next_period(table, name, statistic, files, reference):
            return None
        there = self.comparison.place_of(reference)
        found = describe_change(table, name, statistic, self.direction, files, reference.profile, there)
        return None if _is_shift_near_zero(found, reference.profile) else found

    @property
    def _is_comparable(self) -> bool:
        if not self.statistic.grows_with_rows:
            return True
        sizes = np.median(self.table.rows) + 1, np.median(self.comparison.reference.rows) + 1
        return bool(max(sizes) < _SIMILAR_SIZE * min(sizes))

    def _against_files(self, series: Series, usual: Series | None) -> Array:
        """Compare each file with the reference's files: if those follow a rhythm, with the ones at its position."""
        pooled, error = self.statistic.measure(self.baseline.profile, self.baseline)
        by_position = usual.edges(self.direction) if usual else np.empty(0)
        edges: Array | float = furthest(np.append(by_position, pooled), self.direction)
        if usual and usual.has_rhythm and self.comparison.is_aligned(self.table):
            edges, error = np.where(np.isnan(by_position), edges, by_position), 0
        errors = np.hypot(series.errors, np.nan_to_num(error))
        return self._find(Series(values=series.values, errors=errors), edges, pooled)

    def _find(self, series: Series, edges: Array | float, pooled: float) -> Array:
        """Widen the usual range by as much as earlier runs differed from the reference, such as weekends."""
        earlier = self.comparison.reference.columns[self.name].earlier.get(self.statistic.name, [])
        widening = np.nan_to_num(furthest([pooled, *earlier], self.direction) - pooled)
        return find_unusual(series, edges + widening, self.statistic.limits[self.direction])


def _is_shift_near_zero(found: Found, usual: ColumnProfile) -> bool:
    """Where values have both signs, as temperatures do, a small shift multiplies the size of those near zero.

    A change of size whose spread does not follow is then no finding, and the distance between distributions decides.
    """
    has_both_signs = usual.numbers is not None and usual.numbers.low < 0 < usual.numbers.high
    return found.statistic is MAGNITUDE and found.kind != "scale" and has_both_signs


def _is_read_alike(before: ColumnProfile, now: ColumnProfile) -> bool:
    """A job may have changed whether it reads a column as numbers or as ids."""
    return not (before.values and now.values) or type(before.values) is type(now.values)


def _first_typical(table: ProfiledTable, group: Array, names: list[str]) -> Mapping[str, ColumnProfile]:
    """For each column, return the one of the first three sizeable files that is nearest to the other two."""
    numbers = np.flatnonzero(group & (2 * table.rows >= np.median(table.rows[group])))[:3].tolist()
    profiles = [table.profile(number).columns for number in numbers]
    typical = {}
    for name in names:
        if own := [columns[name] for columns in profiles if name in columns]:
            distances = [sum(_distance(one, other) for other in own) for one in own]
            typical[name] = own[int(np.argmin(distances))]
    return typical


def _distance(one: ColumnProfile, other: ColumnProfile) -> float:
    distance = one.distance(other)
    return 1.0 if distance is None else distance
