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
MIN_REFERENCE_FILES = 3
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
        return not self.is_sample and len(paths) == len(table.paths) >= MIN_REFERENCE_FILES and not moved

    def place_of(self, column: ColumnReference) -> str:
        return "in the last run without this finding" if column.is_older else self.place


def compare_with_reference(table: ProfiledTable, comparison: Comparison) -> Iterator[Found]:
    """Yield every change against the reference, by column in the order of `STATISTICS`."""
    references = {
        name: own
        for name, own in comparison.reference.columns.items()
        if name in table.roles and _is_comparable(own.profile, table.total.columns[name])
    }
    baselines = {
        name: table.baseline(own.profile, is_sample=comparison.is_sample) for name, own in references.items()
    }
    measured = table.measure(baselines, STATISTICS)
    sizes = np.median(table.rows) + 1, np.median(comparison.reference.rows) + 1
    has_similar_files = max(sizes) < _SIMILAR_SIZE * min(sizes)
    for name, reference in references.items():
        there = comparison.place_of(reference)
        for statistic in STATISTICS:
            series = measured[name].get(statistic.name)
            if not series or (reference.follows_files and statistic not in _APPLY_TO_ANY_COLUMN):
                continue
            if statistic.grows_with_rows and not has_similar_files and statistic is not REPEATS:
                continue
            for direction in statistic.limits:
                test = _Test(table, name, statistic, direction, baselines[name], comparison)
                usual = reference.by_file.get(statistic.name)
                has_range = usual is not None and usual.is_measured.sum() >= MIN_REFERENCE_FILES
                files = ~table.all_files
                if usual and has_range and (has_similar_files or not statistic.grows_with_rows):
                    files = test.by_file(series, usual)
                elif comparison.is_sample:
                    files = test.by_file(series, None)
                elif len(table.files) > 1 and not calendar_columns.follows_files(table, name):
                    files = test.among_files(series)
                if not files.any() and not comparison.is_sample:
                    files = test.as_a_whole()
                if files.any() and not calendar_columns.is_next_period(
                    table, name, statistic, files, reference
                ):
                    yield describe_change(table, name, statistic, direction, files, reference.profile, there)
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
                    # Otherwise the next statistic could find the sound files odd beside these.
                    usual &= ~files
                    before = table.pooled(name, usual & series.is_measured)
                    yield describe_change(table, name, statistic, direction, files, before, _OTHER_FILES)


@dataclass(frozen=True)
class _Test:
    """One statistic of one column, in one direction. Each method returns a mask of the unusual files."""

    table: ProfiledTable
    name: str
    statistic: Statistic
    direction: int
    baseline: Baseline
    comparison: Comparison

    def by_file(self, series: Series, usual: Series | None) -> Array:
        """Compare each file with the reference's files: if those follow a rhythm, with the ones at its position."""
        pooled, error = self.statistic.measure(self.baseline.profile, self.baseline)
        edges: Array | float = furthest(
            [pooled, *(usual.edges(self.direction) if usual else ())], self.direction
        )
        if usual and usual.has_rhythm and self.comparison.is_aligned(self.table):
            edges = np.where(np.isnan(own := usual.edges(self.direction)), edges, own)
            error = 0
        errors = np.hypot(series.errors, np.nan_to_num(error))
        return self._find(Series(values=series.values, errors=errors), edges, pooled)

    def among_files(self, series: Series) -> Array:
        """A reference of few files shows no rhythm, so a file must stand apart from today's others too."""
        odd = find_odd_files(series, {self.direction: self.statistic.limits[self.direction]})
        return self.by_file(series.only(odd[1]), None) if odd else ~self.table.all_files

    def as_a_whole(self) -> Array:
        value, error = self.statistic.measure(self.table.total.columns[self.name], self.baseline)
        pooled, pooled_error = self.statistic.measure(self.baseline.profile, self.baseline)
        series = Series(values=np.array([value]), errors=np.hypot([error], pooled_error))
        return np.asarray((self.table.rows > 0) & self._find(series, pooled, pooled))

    def _find(self, series: Series, edges: Array | float, pooled: float) -> Array:
        """Widen the usual range by as much as earlier runs differed from the reference, such as weekends."""
        earlier = self.comparison.reference.columns[self.name].earlier.get(self.statistic.name, [])
        widening = np.nan_to_num(furthest([pooled, *earlier], self.direction) - pooled)
        return find_unusual(series, edges + widening, self.statistic.limits[self.direction])


def _is_comparable(before: ColumnProfile, now: ColumnProfile) -> bool:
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
